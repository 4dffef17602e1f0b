import pytest
import torch
import torch.nn.functional as F

import cfe_core as cfe
from tests.oracle import assert_accurate, each_dtype, randn


@each_dtype
def test_the_constant_is_the_projected_value_of_ones(dtype):
    assert_accurate(
        cfe.ones_cross_attention,
        lambda v, v_bias, out, out_bias: F.linear(F.linear(v.new_ones(24), v, v_bias), out, out_bias),
        [randn(*shape, dtype=dtype) for shape in ((64, 24), (64,), (48, 64), (48,))],
    )


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("source_length", [1, 9])
def test_it_is_what_attention_gives_over_ones_for_any_query(bias, source_length):
    attention = torch.nn.MultiheadAttention(16, 4, bias=bias, dtype=torch.float64)
    for parameter in attention.parameters():
        torch.nn.init.normal_(parameter)
    ones = torch.ones(source_length, 16, dtype=torch.float64)
    expected, _ = attention(torch.randn(5, 16, dtype=torch.float64), ones, ones)
    value = attention.in_proj_weight[32:], attention.in_proj_bias[32:] if bias else None
    constant = cfe.ones_cross_attention(*value, attention.out_proj.weight, attention.out_proj.bias)
    torch.testing.assert_close(constant.expand(5, -1), expected)


def test_weights_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"got \[4, 6\] and \[4, 6\]"):
        cfe.ones_cross_attention(torch.zeros(4, 6), None, torch.zeros(4, 6), None)
