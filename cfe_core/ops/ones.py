"""The all-ones shortcut."""

import torch
from torch import Tensor

from cfe_core.ops.checks import check_tensor
from cfe_kernels.precision import wide


def ones_cross_attention(
    v_weight: Tensor, v_bias: Tensor | None, out_weight: Tensor, out_bias: Tensor | None
) -> Tensor:
    """What cross-attention over an all-ones encoder output gives for every query: [width].

    All values are equal, so any weighted mean of them is that value, and the sublayer is the constant
    `out_weight @ (v_weight @ 1 + v_bias) + out_bias`, whatever the source's length. With attention
    dropout it is the expectation. The result has the weights' type, under autocast too.
    """
    check_tensor("v_weight", v_weight)
    check_tensor("out_weight", out_weight, device=v_weight.device)
    if v_weight.dim() != 2 or out_weight.shape[1:] != v_weight.shape[:1]:
        raise ValueError(
            "v_weight must be [inner, encoder width] and out_weight [width, inner]; "
            f"got {list(v_weight.shape)} and {list(out_weight.shape)}"
        )
    dtype = torch.promote_types(v_weight.dtype, out_weight.dtype)
    value = v_weight.sum(1, dtype=wide(dtype))
    if v_bias is not None:
        check_tensor("v_bias", v_bias, value.shape, value.device)
        value = value + v_bias
    constant = (out_weight * value).sum(1)
    if out_bias is not None:
        check_tensor("out_bias", out_bias, constant.shape, value.device)
        constant = constant + out_bias
    return constant.to(dtype)
