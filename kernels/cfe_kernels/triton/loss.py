"""The loss's row kernel: one program a row, which it reads twice, the second time from the cache.

With z = logits + bias, t = z[target], m = max(z), s = Σ exp(z − m) without the target:

    loss = (m − t) + log1p(s + expm1(t − m)) + ε·mean(t − z)
    out  = scale·(softmax(z) − (1 − ε)·onehot(target) − ε/V)

logits, out: [rows, V]; target, scale, loss: [rows]; bias: [V].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels.triton import tiles
from cfe_kernels.workspace import padded


@triton.jit
def _target_logits(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    out: tl.tensor,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row)
    column = tl.minimum(tl.maximum(target, 0), V - 1)
    k = tl.arange(0, BLOCK)
    h = tl.load(hidden + row * WIDTH + k, mask=k < WIDTH, other=0.0).to(tl.float32)
    w = tl.load(weight + column * WIDTH + k, mask=k < WIDTH, other=0.0).to(tl.float32)
    t = tl.sum(h * w)
    if bias is not None:
        t += tl.load(bias + column).to(tl.float32)
    tl.store(out + row, tl.where(target < V, t, float("nan")))


def target_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    out = hidden.new_empty(len(hidden), dtype=torch.float32)
    block = triton.next_power_of_2(weight.shape[1])
    with torch.cuda.device_of(hidden):
        _target_logits[(len(out),)](
            hidden, weight, bias, target, out, *weight.shape, block, num_warps=min(max(block // 512, 1), 8)
        )
    return out


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The quotient undoes the rounding of 1 + x.
    u = 1.0 + x
    return tl.where(u == 1.0, x, tl.log(u) * (x / (u - 1.0)))


@triton.jit
def _load_logits(
    logits: tl.tensor, bias: tl.tensor, columns: tl.tensor, V: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    z = tl.load(logits + columns, mask=columns < SPAN, other=0.0).to(tl.float32)
    if bias is not None:
        z += tl.load(bias + columns, mask=columns < V, other=0.0).to(tl.float32)
    return tl.where(columns < V, z, float("-inf"))


@triton.jit
def softmax_row(
    logits: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    target: tl.tensor,
    t: tl.tensor,
    scale: tl.tensor,
    smoothing: tl.tensor,
    UNIFORM: tl.constexpr,
    V: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """One row, of which SPAN ≥ V columns may be touched. UNIFORM adds the terms ε·mean(t − z) and ε/V."""
    m = tl.maximum(t, -3.0e38)  # finite, or a block of −inf logits would give NaN
    sums = tl.zeros([BLOCK], tl.float32)
    gaps = tl.zeros([BLOCK], tl.float32)
    for start in range(0, V, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        z = tl.where(columns == target, t, _load_logits(logits, bias, columns, V, SPAN))
        highest = tl.maximum(m, tl.max(z))
        sums = sums * tl.exp(m - highest) + tl.where(columns == target, 0.0, tl.exp(z - highest))
        m = highest
        if UNIFORM:
            gaps += tl.where(columns < V, t - z, 0.0)
    s = tl.sum(sums)
    total = s + tl.exp(t - m)
    loss = tl.where(m == t, log1p(s), (m - t) + tl.log(total))
    floor = 0.0
    if UNIFORM:
        loss += smoothing * tl.sum(gaps) / V
        floor = smoothing / V
    if out is not None:
        inverse = 1.0 / total
        for start in range(0, V, BLOCK):
            columns = start + tl.arange(0, BLOCK)
            p = tl.exp(_load_logits(logits, bias, columns, V, SPAN) - m) * inverse
            gradient = tl.where(columns == target, smoothing - s * inverse, p) - floor
            tl.store(out + columns, scale * gradient, mask=columns < SPAN)
    return loss


@triton.jit
def _softmax_rows(
    logits: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    targets: tl.tensor,
    target_logit: tl.tensor,
    scales: tl.tensor,
    losses: tl.tensor,
    logits_stride: int,
    out_stride: int,
    smoothing: float,
    UNIFORM: tl.constexpr,
    V: tl.constexpr,
    SPAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # rows × vocabulary can pass 2³¹
    target = tl.load(targets + row).to(tl.int32)
    scale = 1.0
    if out is not None:
        out += row * out_stride
        scale = tl.load(scales + row)
    if target >= 0:
        logits += row * logits_stride
        if target_logit is not None:
            t = tl.load(target_logit + row)
        else:
            t = tl.load(logits + target, mask=target < V, other=float("nan")).to(tl.float32)
            if bias is not None:
                t += tl.load(bias + target, mask=target < V, other=0.0).to(tl.float32)
        tl.store(
            losses + row, softmax_row(logits, bias, out, target, t, scale, smoothing, UNIFORM, V, SPAN, BLOCK)
        )
    else:
        tl.store(losses + row, 0.0)
        if out is not None:
            for start in range(0, V, BLOCK):
                columns = start + tl.arange(0, BLOCK)
                tl.store(out + columns, tl.zeros([BLOCK], tl.float32), mask=columns < SPAN)


def row_block(vocabulary: int, device: torch.device) -> int:
    return min(tiles.for_card(device).row_block, triton.next_power_of_2(vocabulary))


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
    rows, vocabulary = logits.shape
    loss = torch.empty(rows, dtype=torch.float32, device=logits.device)
    span = padded(vocabulary) if out is logits else vocabulary  # only a workspace is overwritten
    if logits.stride(1) != 1:
        logits = logits.contiguous()
    with torch.cuda.device_of(logits):
        _softmax_rows[(rows,)](
            logits,
            bias,
            out,
            target,
            target_logit,
            scale,
            loss,
            logits.stride(0),
            0 if out is None else out.stride(0),
            smoothing,
            UNIFORM=smoothing > 0,
            V=vocabulary,
            SPAN=span,
            BLOCK=row_block(vocabulary, logits.device),
            num_warps=tiles.for_card(logits.device).row_warps,
        )
    return loss
