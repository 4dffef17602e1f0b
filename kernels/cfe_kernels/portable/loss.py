"""The loss's row kernel."""

import math

import torch
from torch import Tensor

from cfe_kernels.portable.memory import allocate, blocks, on_host, wide

_WORKSPACE_BYTES = 128 << 20
# With fewer rows in a chunk, re-reading the weight gradient would rival the products.
_FEWEST_ROWS = 1024
_LOG2_E = math.log2(math.e)


def chunk_rows(vocabulary: int, dtype: torch.dtype) -> int:
    """The most rows whose logits are held at once."""
    return max(_WORKSPACE_BYTES // (vocabulary * dtype.itemsize), _FEWEST_ROWS)


def logits_workspace(rows: int, vocabulary: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for [rows, vocabulary] logits, laid out as this back end's kernels like it."""
    return allocate((rows, vocabulary), dtype, device)


def has_exp_product(width: int, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `exp_product` should replace the product and `softmax_rows`. A library has no epilogue."""
    return False


def target_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    """Each row's logit at its target, in float32 or wider. In bfloat16, one of 20 would be 6% off in p.

    A target of V or more gives NaN, and a negative one anything.
    """
    column, dtype = target.clamp(0, len(weight) - 1), wide(hidden.dtype)
    t = weight.index_select(0, column).to(dtype).mul_(hidden).sum(1)
    return (t if bias is None else t + bias[column].to(dtype)).masked_fill_(target >= len(weight), math.nan)


def softmax_rows(
    logits: Tensor,
    target: Tensor,
    smoothing: float,
    *,
    bias: Tensor | None = None,
    target_logit: Tensor | None = None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Each row's smoothed NLL and, given `scale` and `out`, its gradient.

    With z = logits + bias, t = z[target] (or `target_logit`, which then replaces it), m = max(z),
    and s = Σ exp(z − m) without the target:

        loss = (m − t) + log1p(s + expm1(t − m)) + ε·mean(t − z)
        out  = scale·(softmax(z) − (1 − ε)·onehot(target) − ε/V)

    Leaving the target out of s keeps both exact when its probability is close to 1.

    logits, out: [rows, V], and may be one tensor; bias: [V]; the rest: [rows]. A negative
    target skips its row, which gives zeros; a target of V or more gives NaN.
    """
    vocabulary, dtype = logits.shape[1], wide(logits.dtype)
    skipped, bad = target < 0, target >= vocabulary
    column = target.clamp(0, vocabulary - 1)[:, None]
    if bias is not None:
        # Most translation models carry a bias of zeros.
        bias = None if on_host(bias) and not bias.any() else bias.to(dtype)
    if target_logit is None:
        t = logits.gather(1, column).to(dtype) + (0 if bias is None else bias[column])
        t.masked_fill_(bad[:, None], math.nan)
    else:
        t = target_logit[:, None]

    m, s, shifted_sum = torch.zeros_like(t), torch.zeros_like(t), torch.zeros_like(t)
    if out is not None:
        assert scale is not None
        scale = scale.to(dtype)[:, None]
        floor = scale * (-smoothing / vocabulary)
    for rows in blocks(logits):
        z = out[rows] if out is logits and logits.dtype == dtype else logits[rows].to(dtype, copy=True)
        if bias is not None:
            z += bias
        z.scatter_(1, column[rows], t[rows])
        z -= torch.amax(z, 1, keepdim=True, out=m[rows])
        if smoothing:
            torch.sum(z, 1, keepdim=True, out=shifted_sum[rows])
        z.mul_(_LOG2_E).exp2_()  # on some CPUs exp is three times slower than both of these
        target_share = z.gather(1, column[rows])
        total = torch.sum(z.scatter_(1, column[rows], 0), 1, keepdim=True, out=s[rows]) + target_share
        if out is not None and scale is not None:
            z *= scale[rows] / total
            if smoothing:
                z += floor[rows]
            out[rows] = z

    gap = t - m
    loss = torch.log1p(s + torch.expm1(gap)) - gap
    if smoothing:
        loss += smoothing * (gap - shifted_sum / vocabulary)
    if out is not None and scale is not None:
        at_target = scale * (smoothing - s / (s + gap.exp())) + floor
        out.scatter_(1, column, at_target.to(out.dtype))
        if on_host(out):
            out.index_fill_(0, skipped.nonzero()[:, 0], 0)
        else:
            out.masked_fill_(skipped[:, None], 0)
    return loss[:, 0].masked_fill_(skipped, 0)
