"""An activation and dropout in one pass and, on the way back, the gradient of the bias before them.

    out = dropout(f(x)),   d_x = dropout(f′(x)·d_out),   d_bias = Σ d_x over the rows

x, out: [rows, WIDTH].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels import cards
from cfe_kernels.portable.dropout import drop_threshold, keep_scale
from cfe_kernels.triton.dropout import keep_mask

_ROWS, _COLUMNS = 16, 128


@triton.jit
def _value_and_slope(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    if KIND == "relu":
        value, slope = tl.where(x <= 0, 0.0, x), tl.where(x <= 0, 0.0, 1.0)  # NaN stays NaN
    elif KIND == "gelu":
        below = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
        value, slope = x * below, below + x * tl.exp(-0.5 * x * x) * 0.3989422804014327
    elif KIND == "silu":
        gate = tl.sigmoid(x)
        value, slope = x * gate, gate * (1 + x * (1 - gate))
    else:
        value, slope = x, tl.full(x.shape, 1.0, tl.float32)
    return value, slope


@triton.jit(do_not_specialize=["rows", "threshold"])
def _activate(
    x: tl.tensor,
    d_out: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    seed: tl.tensor,
    rows: int,
    threshold: int,
    scale: float,
    KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first = tl.program_id(0) * COLUMNS
    column = first + tl.arange(0, COLUMNS)
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for tile in range(tl.program_id(1), tl.cdiv(rows, ROWS), tl.num_programs(1)):
        row = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)
        index, inside = row[:, None] * WIDTH + column, (row < rows)[:, None] & (column < WIDTH)
        result, slope = _value_and_slope(tl.load(x + index, mask=inside, other=0.0).to(tl.float32), KIND)
        if d_out is not None:
            result = slope * tl.load(d_out + index, mask=inside, other=0.0).to(tl.float32)
        if seed is not None:
            result = tl.where(keep_mask(seed, row, first, threshold, COLUMNS), result * scale, 0.0)
        tl.store(out + index, result, mask=inside)
        sums += result
    if d_out is not None:
        tl.store(partial_sums + tl.program_id(1) * WIDTH + column, tl.sum(sums, 0), mask=column < WIDTH)


def _launch(
    d_out: Tensor | None, x: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    (rows, width), out = x.shape, torch.empty_like(x)
    across = triton.cdiv(width, _COLUMNS)
    # Eight programs fill a multiprocessor. Each sums its own rows in a fixed order, without atomics.
    down = min(triton.cdiv(rows, _ROWS), triton.cdiv(8 * cards.profile(x.device).multiprocessors, across))
    partial_sums = x.new_empty(0 if d_out is None else down, width, dtype=torch.float32)
    with torch.cuda.device_of(x):
        _activate[(across, down)](
            *(x, d_out, out, partial_sums, seed, rows, drop_threshold(p), keep_scale(p)),
            *(kind, width, _ROWS, _COLUMNS),
            num_warps=8,
        )
    return out, partial_sums


def activate(x: Tensor, kind: str, p: float, seed: Tensor | None) -> Tensor:
    return _launch(None, x, kind, p, seed)[0]


def activate_backward(
    d_out: Tensor, x: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    d_x, partial_sums = _launch(d_out, x, kind, p, seed)
    return d_x, partial_sums.sum(0)
