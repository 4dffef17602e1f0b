"""The loss's row kernel."""

import math

import torch
from torch import Tensor

from cfe_kernels.portable.memory import blocks, large_empty, on_host
from cfe_kernels.precision import wide

# The C library reuses blocks of up to this size. A larger one is mapped and zeroed anew in every call.
_WORKSPACE_BYTES = 32_000 << 10
# With fewer rows in a chunk, re-reading the weight gradient would rival the products.
_FEWEST_ROWS = 512
LOG2_E = math.log2(math.e)


def chunk_rows(vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    """The most rows whose logits are held at once."""
    return max(_WORKSPACE_BYTES // (vocabulary * dtype.itemsize), _FEWEST_ROWS)


def logits_workspace(rows: int, vocabulary: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Room for [rows, vocabulary] logits, laid out as this back end's kernels like it."""
    return large_empty((rows, vocabulary), dtype, device)


def effective_bias(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """None for the bias of zeros that most translation models carry."""
    return None if bias is None or (on_host(bias) and not bias.any()) else bias.to(dtype)


def set_columns(matrix: Tensor, columns: Tensor, values: Tensor) -> None:
    """One element of each row. `scatter_` would copy all of a 16-bit matrix to float32."""
    matrix[torch.arange(len(matrix), device=matrix.device), columns] = values.to(matrix.dtype)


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
    bias = effective_bias(bias, dtype)
    if target_logit is None:
        t = logits.gather(1, column).to(dtype) + (0 if bias is None else bias[column])
        t.masked_fill_(bad[:, None], math.nan)
    else:
        t = target_logit[:, None]

    m, s, shifted_sum = t.new_empty(3, *t.shape)
    as_given = logits.dtype == dtype and bias is None and target_logit is None
    if out is not None:
        assert scale is not None
        scale = scale.to(dtype)[:, None]
        floor = scale * (-smoothing / vocabulary)
    for rows in blocks(logits):
        given, at = logits[rows], column[rows]
        z = out[rows] if out is not None and out.dtype == dtype else t.new_empty(given.shape)
        if not as_given:
            given = z.copy_(given) if bias is None else z.copy_(given).add_(bias)
            z.scatter_(1, at, t[rows])
        torch.sub(given, torch.amax(given, 1, keepdim=True, out=m[rows]), out=z)
        if smoothing:
            torch.sum(z, 1, keepdim=True, out=shifted_sum[rows])
        z.mul_(LOG2_E).exp2_()  # on some CPUs exp is three times slower than both of these
        if out is None or scale is None:
            torch.sum(z.scatter_(1, at, 0), 1, keepdim=True, out=s[rows])
            continue
        total = z.gather(1, at).add_(torch.sum(z.scatter_(1, at, 0), 1, keepdim=True, out=s[rows]))
        z *= scale[rows] / total
        if smoothing:
            z += floor[rows]
        if out.dtype != dtype:
            out[rows] = z

    gap = t - m
    loss = torch.log1p(s + torch.expm1(gap)) - gap
    if smoothing:
        loss += smoothing * (gap - shifted_sum / vocabulary)
    if out is not None and scale is not None:
        at_target = scale * (smoothing - s / (s + gap.exp())) + floor
        set_columns(out, column[:, 0], at_target[:, 0])
        if on_host(out):
            out.index_fill_(0, skipped.nonzero()[:, 0], 0)
        else:
            out.masked_fill_(skipped[:, None], 0)
    return loss[:, 0].masked_fill(skipped, 0)  # no view, which autograd would forbid a caller to change
