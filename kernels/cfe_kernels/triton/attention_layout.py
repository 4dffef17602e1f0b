"""Checks the offsets, and writes the layout that `cfe_kernels.checked_layout` describes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels import checked_layout

_BLOCK = 1024


@triton.jit
def _is_bad(offsets: tl.tensor, count: int, rows: int, longest: int, BLOCK: tl.constexpr) -> tl.tensor:
    wrong = tl.zeros([BLOCK], tl.int1)
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        inside = index < count
        edge = tl.load(offsets + index, mask=inside, other=0).to(tl.int64)
        length = edge - tl.load(offsets + index - 1, mask=inside & (index > 0), other=0).to(tl.int64)
        wrong |= (edge < 0) | (edge > rows) | (length < 0) | (length > tl.where(index > 0, longest, 0))
    return tl.max(wrong.to(tl.int32)) != 0


@triton.jit(do_not_specialize=["count", "rows_q", "rows_k", "longest_q", "longest_k"])
def _layout(
    offsets_q: tl.tensor,
    offsets_k: tl.tensor,
    edges: tl.tensor,
    fill: tl.tensor,
    count: int,
    rows_q: int,
    rows_k: int,
    longest_q: int,
    longest_k: int,
    BLOCK: tl.constexpr,
) -> None:
    bad = _is_bad(offsets_q, count, rows_q, longest_q, BLOCK)
    bad |= _is_bad(offsets_k, count, rows_k, longest_k, BLOCK)
    tl.store(fill, tl.where(bad, float("nan"), 0.0))
    for start in range(0, count, BLOCK):
        index = start + tl.arange(0, BLOCK)
        inside = index < count
        tl.store(edges + index, tl.load(offsets_q + index, mask=inside & ~bad, other=0), mask=inside)
        keys = tl.load(offsets_k + index, mask=inside & ~bad, other=0)
        tl.store(edges + count + 1 + index, keys, mask=inside)
    tl.store(edges + count, rows_q)
    tl.store(edges + 2 * count + 1, rows_k)


def attention_layout(
    offsets: tuple[Tensor, Tensor],
    rows: tuple[int, int],
    longest: tuple[int, int],
    causal: bool,
    device: torch.device,
) -> list[Tensor]:
    offsets_q, offsets_k = (x.to(device, non_blocking=True).contiguous() for x in offsets)
    edges, fill = checked_layout.allocate(offsets_q)
    bounds = map(min, longest, rows)  # which fit the kernel's 32 bits, however loose the caller's are
    with torch.cuda.device_of(edges):
        _layout[(1,)](offsets_q, offsets_k, edges, fill, len(offsets_q), *rows, *bounds, _BLOCK)
    return [edges, fill]
