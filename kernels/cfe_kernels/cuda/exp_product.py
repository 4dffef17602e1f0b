"""`exp_product` from cuBLAS and the row kernel: without tensor cores, our own product would only lose."""

import torch
from torch import Tensor

from cfe_kernels.cuda.loss import softmax_rows
from cfe_kernels.portable.loss import set_columns
from cfe_kernels.portable.product import product


def has_exp_product(weight: Tensor) -> bool:
    """For accuracy alone: in this form the head restores what bfloat16 rounds off the target's entry."""
    return weight.dtype == torch.bfloat16


def exp_product(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    t: Tensor,
    smoothing: float,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    product(hidden, weight.T, out)
    unit = torch.ones_like(t)
    nll = softmax_rows(out, target, 0.0, bias=bias, target_logit=t, scale=unit, out=out)
    if smoothing:
        at_target = (smoothing + torch.expm1(-nll)) * (target >= 0)
        set_columns(out, target.clamp(0, len(weight) - 1), at_target)
    return nll, unit
