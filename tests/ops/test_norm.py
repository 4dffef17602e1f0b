import types

import pytest
import torch
import torch.nn.functional as F

import cfe_core as cfe
from cfe_core.ops.dropout import dropout
from cfe_core.ops.norm import close_sublayer
from tests import oracle
from tests.oracle import DEVICE, assert_accurate, each_dtype, randn


def plain(x, residual, weight, bias, constant=None, noise=1.0):
    """The norm and the sum, stacked."""
    if constant is not None:
        x = torch.cat([x, constant.to(x.dtype).expand(len(residual) - len(x), *x.shape[1:])])
    total = residual + (x * noise).to(x.dtype)
    return torch.stack([F.layer_norm(total, weight.shape, weight, bias, 1e-3), total])


def ours(x, residual, weight, bias, constant=None, **options):
    options |= {"constant": constant, "eps": 1e-3, "return_sum": True}
    return torch.stack(cfe.residual_layer_norm(x, residual, weight, bias, **options))


def problem(dtype, x_rows, rows, *shape):
    vectors = (randn(shape[-1], dtype=dtype) for _ in range(3))
    return [randn(x_rows, *shape, dtype=dtype), randn(rows, *shape, dtype=dtype) + 3, *vectors]


@each_dtype
@pytest.mark.parametrize(
    "sizes", [(37, 37, 100), (21, 45, 256), (0, 70, 24), (2, 5, 3, 40), (3, 7, 2500)], ids=str
)
def test_the_norm_and_the_sum_equal_the_formula(dtype, sizes):
    assert_accurate(ours, plain, problem(dtype, *sizes))


@each_dtype
def test_by_default_only_the_norm_comes_back(dtype):
    assert_accurate(
        lambda *inputs: cfe.residual_layer_norm(*inputs, eps=1e-3),
        lambda *inputs: plain(*inputs)[0],
        problem(dtype, 30, 30, 72)[:4],
    )


def test_a_float32_residual_stays_float32_beside_a_bfloat16_update():
    x, *others = problem(torch.float32, 30, 30, 72)[:4]
    assert_accurate(ours, plain, [x.bfloat16(), *others])


def test_strided_inputs_and_no_affine_part():
    assert_accurate(
        lambda x, residual: cfe.residual_layer_norm(x.T, residual[:, ::2], None, None),
        lambda x, residual: F.layer_norm(x.T + residual[:, ::2], (48,)),
        [randn(48, 20), randn(20, 96)],
    )


def test_no_rows():
    results = oracle.differentiate(ours, problem(torch.float32, 0, 0, 8))
    assert results[0].shape == (2, 0, 8)
    assert not any(result.any() for result in results)


def seeded(function):
    def run(*inputs):
        torch.manual_seed(5)
        return function(*inputs)

    return run


@each_dtype
def test_dropout_is_the_same_forward_and_backward(dtype):
    x, residual, weight, bias, constant = inputs = problem(dtype, 20, 50, 96)
    dropped = seeded(lambda *inputs: ours(*inputs, dropout_p=0.25))
    kept = (
        dropped(torch.ones_like(x), torch.zeros_like(residual), weight, bias, torch.ones_like(constant))[1]
        != 0
    )
    assert_accurate(dropped, lambda *inputs: plain(*inputs, noise=kept.double() / 0.75), inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("pre_norm", "operand_rows"), [(False, 45), (False, 21), (True, 21), (True, 0)])
def test_closing_a_sublayer_gives_the_next_residual_and_operand(dtype, pre_norm, operand_rows):
    x, *others = problem(torch.float32, 21, 45, 72)
    ones = [torch.ones_like(x), torch.zeros_like(others[0]), *others[1:3], torch.ones(72, device=DEVICE)]
    noise = seeded(lambda: ours(*ones, dropout_p=0.25))()[1].ne(0).double() / 0.75

    @seeded
    def fused(x, residual, weight, bias, constant, x_bias):
        norm = types.SimpleNamespace(weight=weight, bias=bias, eps=1e-3)
        hidden, operand = close_sublayer(x, residual, x_bias, constant, norm, 0.25, pre_norm, operand_rows)
        assert (hidden.dtype, operand.dtype) == (residual.dtype, x.dtype)
        return torch.cat([hidden, operand])

    def formula(x, residual, weight, bias, constant, x_bias):
        out, total = plain(x + x_bias, residual, weight, bias, constant, noise)
        return torch.cat([total if pre_norm else out, out[:operand_rows].to(x.dtype)])

    assert_accurate(fused, formula, [x.to(dtype), *others, randn(72)])


def through_the_norm(ones, p):
    return ours(ones[:50], torch.zeros_like(ones), ones[0], ones[0], ones[0], dropout_p=p)[1]


@pytest.mark.parametrize("drop", [dropout, through_the_norm])
def test_dropout_draws_independently_at_its_rate(drop):
    ones = torch.ones(100, 512, device=DEVICE)
    first, second = drop(ones, 0.1), drop(ones, 0.1)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9])
    assert torch.equal(seeded(drop)(ones, 0.1), seeded(drop)(ones, 0.1))
    assert not drop(ones, 1.0).any()
    zero = (first == 0).float()
    assert zero.mean().item() == pytest.approx(0.1, abs=0.006)  # 4.5 standard deviations, as below
    for other in (second == 0, *(zero.flatten().roll(n).view_as(zero) for n in (1, 2, 8, 512, 2048, 25600))):
        assert (zero * other).mean().item() == pytest.approx(0.01, abs=0.002)


def test_plain_dropout_drops_the_gradient_where_it_dropped_the_value():
    x = randn(40, 30).T
    out, gradient = oracle.differentiate(lambda x: dropout(x, 0.5), [x], torch.ones(()).expand(30, 40))
    assert torch.equal(gradient * x, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"constant": None}, r"without a constant for the missing rows\) must have shape \[5, 8\]"),
        ({"x": torch.zeros(6, 8)}, "or have fewer rows"),
        ({"weight": torch.zeros(7)}, r"weight must have shape \[8\]"),
        ({"dropout_p": -0.1}, "dropout_p must be between 0 and 1"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    names = ("x", "residual", "weight", "bias", "constant")
    good = {name: x.cpu() for name, x in zip(names, problem(torch.float32, 3, 5, 8), strict=True)}
    with pytest.raises(ValueError, match=message):
        cfe.residual_layer_norm(**good | change)
