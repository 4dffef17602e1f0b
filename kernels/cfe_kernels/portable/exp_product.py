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

    so that unit·out = softmax(z) − (1 − ε)·onehot(target). Once a target is so hopeless that s passes
    `LARGEST_SUM`, the row kernel takes over, with unit = 1. The CPU has dropped skipped rows.
    """
    torch.mm(hidden, weight.T, out=out)
    set_columns(out, target, t.new_tensor(-math.inf))
    bias, shift, s = effective_bias(bias, t.dtype), (t * -LOG2_E)[:, None], torch.zeros_like(t)
    rest = None
    for rows in blocks(out):
        block = out[rows]
        z = block.float()  # in float32 that is the block itself, and nothing is copied
        if bias is not None:
            z += bias
        sums = torch.sum(torch.add(shift[rows], z, alpha=LOG2_E, out=z).exp2_(), 1, out=s[rows])
        if not float(sums.max()) <= LARGEST_SUM:
            # Such rows come in crowds, and to go on would spoil more logits, at a fourth product's cost.
            torch.mm(hidden[rows], weight.T, out=block)
            rest = slice(rows.start, None)
            break
        block.copy_(z)
    set_columns(out, target, smoothing * (1 + s) - s)
    nll, unit = s.log1p(), 1 / (1 + s)

    if rest is not None:
        z, ones = out[rest], unit[rest].fill_(1)
        nll[rest] = softmax_rows(z, target[rest], 0.0, bias=bias, target_logit=t[rest], scale=ones, out=z)
        set_columns(z, target[rest], smoothing + torch.expm1(-nll[rest]))
    return nll, unit
