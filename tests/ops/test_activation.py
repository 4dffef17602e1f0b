import pytest
import torch
import torch.nn.functional as F

from cfe_core.ops.activation import activated_linear
from tests import oracle
from tests.oracle import assert_accurate, each_dtype, randn

each_kind = pytest.mark.parametrize("kind", ["relu", "gelu", "silu"])


def problem(dtype, rows=150):
    # Halves and an odd quarter: exact in every type, and never at ReLU's kink.
    x, weight = (randn(n, 24, dtype=dtype).round().clamp(-1, 1) for n in (rows, 136))
    return [x / 2, weight, randn(136, dtype=dtype).round() + 0.25]


@each_dtype
@each_kind
@pytest.mark.parametrize("p", [0.0, 0.25])
def test_it_equals_the_formula_with_one_dropout_mask_both_ways(dtype, kind, p):
    def ours(*inputs):
        torch.manual_seed(2)
        return activated_linear(*inputs, kind, p)

    x, weight, bias = inputs = problem(dtype)
    kept = ours(x * 0, weight, torch.ones_like(bias)) != 0
    assert kept.float().mean().item() == pytest.approx(1 - p, abs=0.014)  # 4.5 standard deviations
    assert_accurate(ours, lambda *inputs: getattr(F, kind)(F.linear(*inputs)) * kept / (1 - p), inputs)


@each_kind
def test_under_autocast_float32_weights_get_float32_gradients(kind):
    assert_accurate(
        lambda *inputs: activated_linear(*inputs, kind, 0.0),
        lambda *inputs: getattr(F, kind)(F.linear(*inputs)),
        problem(torch.float32),
        autocast=torch.bfloat16,
    )


def test_no_rows():
    results = oracle.differentiate(lambda *x: activated_linear(*x, "gelu", 0.1), problem(torch.float32, 0))
    assert results[0].shape == (0, 136)
    assert not any(result.any() for result in results)
