"""The head's product with the exponential in its epilogue: the logits never reach memory.

With z = hidden·weightᵀ + bias and t = z[target]:

    out = exp(z − t), then out[target] = ε·Z − s,   s = Σ exp(z − t) without the target,  Z = 1 + s
    nll = log1p(s),   unit = 1/Z,   so that   unit·out = softmax(z) − (1 − ε)·onehot(target)

hidden: [rows, width]; weight: [V, width]; out: [rows, V]; target, nll, unit, t: [rows].

A row whose target is hopeless would overflow. The product flags it, a second launch writes its plain
logits (and exits at once where no row is flagged), and the row kernel finishes it with unit = 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels.portable.exp_product import LARGEST_SUM
from cfe_kernels.portable.loss import LOG2_E
from cfe_kernels.triton import tiles
from cfe_kernels.triton.loss import log1p, row_block, softmax_row
from cfe_kernels.workspace import padded

_LARGEST_SUM, _LOG2_E = tl.constexpr(LARGEST_SUM), tl.constexpr(LOG2_E)


def has_exp_product(weight: Tensor) -> bool:
    return weight.dtype == torch.bfloat16 and weight.shape[1] <= tiles.for_card(weight.device).widest_epilogue


@triton.jit(do_not_specialize=["rows"])
def _product(
    hidden: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    out: tl.tensor,
    partial_sums: tl.tensor,
    redo: tl.tensor,
    rows: int,
    REDO: tl.constexpr,
    V: tl.constexpr,
    SPAN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Rows vary fastest between programs: a tile of the weight is read once, and hidden stays in L2.
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wanted = row < rows
    if REDO:
        flags = tl.load(redo + row, mask=wanted, other=0)
        if tl.max(flags) == 0:
            return
        wanted = flags != 0

    # Edge tiles re-read the last row or column, which keeps masks out of the loop.
    safe_row, safe_column = tl.minimum(row, rows - 1), tl.minimum(column, V - 1)
    k = tl.arange(0, DEPTH)
    h = hidden + safe_row.to(tl.int64)[:, None] * WIDTH + k[None, :]
    w = weight + safe_column.to(tl.int64)[None, :] * WIDTH + k[:, None]
    z = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        if WIDTH % DEPTH == 0:
            z = tl.dot(tl.load(h + start), tl.load(w + start), z)
        else:
            inside = start + k < WIDTH
            a = tl.load(h + start, mask=inside[None, :], other=0.0)
            z = tl.dot(a, tl.load(w + start, mask=inside[:, None], other=0.0), z)
    if bias is not None:
        z += tl.load(bias + safe_column).to(tl.float32)[None, :]

    if not REDO:
        target = tl.load(targets + safe_row).to(tl.int32)
        t = tl.where(
            target < 0, float("inf"), tl.load(target_logits + safe_row)
        )  # a skipped row is all zeros
        z = tl.exp2(z * _LOG2_E - (t * _LOG2_E)[:, None])
        z = tl.where(column[None, :] == target[:, None], 0.0, z)
        if V % COLUMNS != 0:
            z = tl.where(column[None, :] < V, z, 0.0)
        sums = tl.sum(z, 1)
        tl.store(partial_sums + row * tl.num_programs(1) + tl.program_id(1), sums, mask=wanted)
        # Programs that race here all write the same value. NaN is flagged too.
        tl.store(redo + row, 1, mask=wanted & (target >= 0) & ~(sums <= _LARGEST_SUM))
    places = out + row.to(tl.int64)[:, None] * SPAN + column[None, :]
    tl.store(places, z.to(out.dtype.element_ty), mask=wanted[:, None] & (column[None, :] < SPAN))


@triton.jit
def _finish(
    out: tl.tensor,
    targets: tl.tensor,
    target_logits: tl.tensor,
    partial_sums: tl.tensor,
    redo: tl.tensor,
    nlls: tl.tensor,
    units: tl.tensor,
    smoothing: float,
    V: tl.constexpr,
    SPAN: tl.constexpr,
    PARTS: tl.constexpr,
    PARTS_BLOCK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target = tl.load(targets + row).to(tl.int32)
    out += row * SPAN
    if tl.load(redo + row) != 0:
        t = tl.load(target_logits + row)
        tl.store(nlls + row, softmax_row(out, None, out, target, t, 1.0, smoothing, False, V, SPAN, BLOCK))
        tl.store(units + row, 1.0)
    else:
        part = tl.arange(0, PARTS_BLOCK)
        s = tl.sum(tl.load(partial_sums + row * PARTS + part, mask=part < PARTS, other=0.0))
        tl.store(out + target, smoothing * (1.0 + s) - s, mask=target >= 0)
        tl.store(nlls + row, log1p(s))
        tl.store(units + row, 1.0 / (1.0 + s))


def exp_product(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    t: Tensor,
    smoothing: float,
    out: Tensor,
) -> tuple[Tensor, Tensor]:
    (rows, width), vocabulary, device = hidden.shape, len(weight), hidden.device
    choice = tiles.for_card(device)
    tile_rows, tile_columns, depth = choice.product
    parts = triton.cdiv(vocabulary, tile_columns)
    nll, unit = torch.empty_like(t), torch.empty_like(t)
    partial_sums = torch.empty(rows, parts, dtype=torch.float32, device=device)
    redo = torch.zeros(rows, dtype=torch.int32, device=device)
    with torch.cuda.device_of(out):
        for again in (False, True):
            _product[(triton.cdiv(rows, tile_rows), parts)](
                *(hidden, weight, bias, target, t, out, partial_sums, redo, rows),
                REDO=again,
                V=vocabulary,
                SPAN=padded(vocabulary),
                WIDTH=width,
                ROWS=tile_rows,
                COLUMNS=tile_columns,
                DEPTH=depth,
                num_warps=choice.product_warps,
                num_stages=choice.product_stages,
            )
        _finish[(rows,)](
            *(out, target, t, partial_sums, redo, nll, unit, smoothing),
            V=vocabulary,
            SPAN=padded(vocabulary),
            PARTS=parts,
            PARTS_BLOCK=triton.next_power_of_2(parts),
            BLOCK=min(row_block(vocabulary, device), 1024),
            num_warps=2,
        )
    return nll, unit
