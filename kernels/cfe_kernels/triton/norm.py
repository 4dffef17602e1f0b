"""Bias, dropout, residual and LayerNorm in one kernel, with a constant for the rows that x lacks.

    total = residual + dropout([x + x_bias; constant, ...]),   x̂ = (total − mean)/σ,   out = x̂·weight + bias

    u = d_out + d_operand,   g = u·weight,   d_residual = (g − mean(g) − x̂·mean(g·x̂))/σ + d_total
    [d_x; rows that sum to d_constant] = dropout(d_residual),   d_x_bias = Σ d_x
    d_weight = Σ u·x̂,   d_bias = Σ u

x: [x_rows, width]; residual, total, out: [rows, width]; operand, out's first rows in x's type:
[operand_rows, width]; the vectors: [width].
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels import cards
from cfe_kernels.norm_results import norm_results
from cfe_kernels.portable.dropout import drop_threshold, keep_scale
from cfe_kernels.triton import tiles
from cfe_kernels.triton.dropout import keep_mask


@triton.jit(do_not_specialize=["rows", "x_rows", "operand_rows", "threshold"])
def _forward(
    x: tl.tensor,
    residual: tl.tensor,
    x_bias: tl.tensor,
    constant: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    out: tl.tensor,
    operand: tl.tensor,
    totals: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    keeps: tl.tensor,
    rows: int,
    x_rows: int,
    operand_rows: int,
    threshold: int,
    scale: float,
    eps: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.arange(0, BLOCK)[None, :]
    index = row[:, None] * WIDTH + column
    in_row = column < WIDTH
    inside, in_x = (row < rows)[:, None] & in_row, (row < x_rows)[:, None] & in_row

    update = tl.load(x + index, mask=in_x, other=0.0).to(tl.float32)
    if x_bias is not None:
        update += tl.load(x_bias + column, mask=in_row, other=0.0).to(tl.float32)
    if constant is not None:
        update = tl.where(in_x, update, tl.load(constant + column, mask=in_row, other=0.0).to(tl.float32))
    if seed is not None:
        keep = keep_mask(seed, row, 0, threshold, BLOCK)
        tl.store(keeps + index, keep.to(tl.uint8), mask=inside)
        update = tl.where(keep, update * scale, 0.0)
    total = tl.load(residual + index, mask=inside, other=0.0).to(tl.float32) + update
    tl.store(totals + index, total, mask=inside)

    mean = tl.sum(total, 1) / WIDTH
    centred = tl.where(in_row, total - mean[:, None], 0.0)
    rstd = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + eps)
    tl.store(means + row, mean, mask=row < rows)
    tl.store(rstds + row, rstd, mask=row < rows)
    gain = tl.load(weight + column, mask=in_row).to(tl.float32)
    shift = tl.load(bias + column, mask=in_row).to(tl.float32)
    normed = centred * rstd[:, None] * gain + shift
    if out is not None:
        tl.store(out + index, normed, mask=inside)
    if operand is not None:
        tl.store(operand + index, normed, mask=(row < operand_rows)[:, None] & in_row)


@triton.jit(do_not_specialize=["rows", "x_rows", "operand_rows"])
def _backward(
    d_out: tl.tensor,
    d_operand: tl.tensor,
    d_total: tl.tensor,
    totals: tl.tensor,
    means: tl.tensor,
    rstds: tl.tensor,
    keeps: tl.tensor,
    weight: tl.tensor,
    d_x: tl.tensor,
    d_residual: tl.tensor,
    partial_sums: tl.tensor,
    rows: int,
    x_rows: int,
    operand_rows: int,
    scale: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # Each program sums its own tiles in a fixed order: no atomics, and the same bits on every run.
    column = tl.arange(0, BLOCK)[None, :]
    in_row = column < WIDTH
    gain = tl.load(weight + column, mask=in_row, other=0.0).to(tl.float32)
    d_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    d_bias = tl.zeros([ROWS, BLOCK], tl.float32)
    d_x_bias = tl.zeros([ROWS, BLOCK], tl.float32)
    d_constant = tl.zeros([ROWS, BLOCK], tl.float32)
    for tile in range(tl.program_id(0), tl.cdiv(rows, ROWS), tl.num_programs(0)):
        row = (tile * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        index = row * WIDTH + column
        inside, in_x = (row < rows) & in_row, (row < x_rows) & in_row
        mean = tl.load(means + row, mask=row < rows, other=0.0)
        rstd = tl.load(rstds + row, mask=row < rows, other=0.0)
        normed = (tl.load(totals + index, mask=inside, other=0.0).to(tl.float32) - mean) * rstd
        upstream = tl.zeros([ROWS, BLOCK], tl.float32)
        if d_out is not None:
            upstream += tl.load(d_out + index, mask=inside, other=0.0).to(tl.float32)
        if d_operand is not None:
            upstream += tl.load(d_operand + index, mask=(row < operand_rows) & in_row, other=0.0).to(
                tl.float32
            )
        d_weight += upstream * normed
        d_bias += upstream

        g = upstream * gain
        along_mean = tl.sum(g, 1, keep_dims=True) / WIDTH
        along_normed = tl.sum(g * normed, 1, keep_dims=True) / WIDTH
        d_sum = (g - along_mean - normed * along_normed) * rstd
        if d_total is not None:
            d_sum += tl.load(d_total + index, mask=inside, other=0.0).to(tl.float32)
        tl.store(d_residual + index, d_sum, mask=inside)
        if keeps is not None:
            d_sum = tl.where(tl.load(keeps + index, mask=inside, other=0) != 0, d_sum * scale, 0.0)
        tl.store(d_x + index, d_sum, mask=in_x)
        d_x_bias += tl.where(in_x, d_sum, 0.0)
        d_constant += tl.where(in_x, 0.0, d_sum)

    sums = partial_sums + tl.program_id(0) * 4 * WIDTH + column
    for number in tl.static_range(4):
        summed = tl.sum((d_x_bias, d_constant, d_weight, d_bias)[number], 0, keep_dims=True)
        tl.store(sums + number * WIDTH, summed, mask=in_row)


def _tile(width: int, device: torch.device) -> dict[str, int]:
    block = max(triton.next_power_of_2(width), 8)
    rows = max(tiles.for_card(device).norm_elements // block, 1)
    # Eight elements a thread: one Philox call, and one 16-byte access of a 16-bit type.
    return {"WIDTH": width, "ROWS": rows, "BLOCK": block, "num_warps": min(rows * block // 256, 16)}


def norm_forward(
    x: Tensor,
    residual: Tensor,
    x_bias: Tensor | None,
    constant: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    p: float,
    seed: Tensor | None,
    eps: float,
    want_out: bool,
    operand_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows, width = residual.shape
    out, operand, total, mean, rstd, keep = norm_results(x, residual, seed, want_out, operand_rows)
    tile = _tile(width, x.device)
    with torch.cuda.device_of(x):
        _forward[(triton.cdiv(rows, tile["ROWS"]),)](
            *(x, residual, x_bias, constant, weight, bias, seed),
            *(out if want_out else None, operand if operand_rows else None, total, mean, rstd, keep),
            *(rows, len(x), operand_rows, drop_threshold(p), keep_scale(p), eps),
            **tile,
        )
    return out, operand, total, mean, rstd, keep


def norm_backward(
    d_out: Tensor | None,
    d_operand: Tensor | None,
    d_total: Tensor | None,
    total: Tensor,
    mean: Tensor,
    rstd: Tensor,
    keep: Tensor,
    weight: Tensor,
    p: float,
    d_x: Tensor,
) -> tuple[Tensor, Tensor]:
    rows, width = total.shape
    tile = _tile(width, total.device)
    programs = min(triton.cdiv(rows, tile["ROWS"]), 2 * cards.profile(total.device).multiprocessors)
    d_residual, partial_sums = torch.empty_like(total), mean.new_empty(programs, 4, width)
    with torch.cuda.device_of(total):
        _backward[(programs,)](
            *(d_out, d_operand, d_total, total, mean, rstd, keep if p else None, weight),
            *(d_x, d_residual, partial_sums, rows, len(d_x), 0 if d_operand is None else len(d_operand)),
            keep_scale(p),
            **tile,
        )
    return d_residual, partial_sums.sum(0)
