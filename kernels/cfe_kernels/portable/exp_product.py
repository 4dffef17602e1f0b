"""The head's product and its exponential, in half the passes of the row kernel."""

import math

import torch
from torch import Tensor

from cfe_kernels.portable.loss import LOG2_E, effective_bias, set_columns, softmax_rows
from cfe_kernels.portable.memory import blocks, on_host

# From about e⁷⁰ on, hidden/Z underflows and the weight's gradient suffers.
LARGEST_SUM = math.exp(40)


def has_exp_product(weight: Tensor) -> bool:
    """Whether `exp_product` replaces the product and `softmax_rows`. float16 lacks the range."""
    return weight.dtype in (torch.bfloat16, torch.float32) and on_host(weight)


def exp_product(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    t: Tensor,
    smoothing: float,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fills `out`, a `logits_workspace`, and returns each row's NLL and unit.

    With z = hidden·weightᵀ + bias, t from `target_logits`, s = Σ exp(z − t) without the target, Z = 1 + s:

        out = exp(z − t), then out[target] = ε·Z − s,   nll = log1p(s),   unit = 1/Z

    so that unit·out = softmax(z) − (1 − ε)·onehot(target). A row whose target is so hopeless that s
    passes `LARGEST_SUM` is redone by the row kernel, with unit = 1. The CPU has dropped skipped rows.
    """
    torch.mm(hidden, weight.T, out=out)
    set_columns(out, target, torch.tensor(-math.inf))
    bias, shift, s = effective_bias(bias, t.dtype), (t * -LOG2_E)[:, None], torch.empty_like(t)
    for rows in blocks(out):
        block = out[rows]
        z = block.float()  # in float32 that is the block itself, and nothing is copied
        if bias is not None:
            z += bias
        torch.sum(torch.add(shift[rows], z, alpha=LOG2_E, out=z).exp2_(), 1, out=s[rows])
        block.copy_(z)
    set_columns(out, target, smoothing * (1 + s) - s)
    nll, unit = s.log1p(), 1 / (1 + s)

    if len(redo := (~(s <= LARGEST_SUM)).nonzero()[:, 0]):
        z, ones = hidden[redo] @ weight.T, t.new_ones(len(redo))
        nll[redo] = softmax_rows(z, target[redo], 0.0, bias=bias, target_logit=t[redo], scale=ones, out=z)
        set_columns(z, target[redo], smoothing + torch.expm1(-nll[redo]))
        out[redo], unit[redo] = z, ones
    return nll, unit
