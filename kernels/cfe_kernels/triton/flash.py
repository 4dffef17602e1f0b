"""Long segments, through PyTorch's copy of FlashAttention 2.

It gets the layout's checked offsets. It never writes the tail, so a small kernel does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.triton import tiles

_MOST_SEGMENTS = 65_535  # it puts them on the grid's second axis
_WIDEST_HEAD = 192  # past this, some cards lack its backward pass
_BLOCK, _PROGRAMS = 2048, 128


def is_available(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.backends.cuda.is_flash_attention_available()


def suits(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether FlashAttention can take the call, and its wide tiles would be mostly full."""
    choice, segments = tiles.card(q.device).tiles, call.layout[0].shape[1] - 2
    rows = min(len(q), len(k))
    longest = min(call.longest_q, call.longest_k, rows)
    return (
        0 < segments <= _MOST_SEGMENTS
        and (longest > choice.flash_longest or min(longest, rows // segments) > choice.flash_mean)
        and q.dtype.itemsize == 2
        and q.shape[2] <= _WIDEST_HEAD
        and all(map(_is_aligned, (q, k, v)))
        and is_available(q)
    )


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and not any(n % 8 for n in (x.shape[2], x.storage_offset(), *x.stride()[:2]))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["edge"])
def _fill(
    x: tl.tensor, edge: tl.tensor, fill: tl.tensor, size: int, ROW: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first = tl.load(edge).to(tl.int64) * ROW + tl.program_id(0) * BLOCK
    for start in range(first, size, tl.num_programs(0) * BLOCK):
        index = start + tl.arange(0, BLOCK)
        tl.store(x + index, tl.load(fill).to(x.dtype.element_ty), mask=index < size)


def _with_tail(x: Tensor, offsets: Tensor, fill: Tensor) -> Tensor:
    x = x.contiguous()
    with torch.cuda.device_of(x):
        _fill[(_PROGRAMS,)](x, offsets[-1], fill, x.numel(), x[0].numel(), _BLOCK)
    return x


def _settings(call: AttentionCall, q: Tensor, k: Tensor) -> tuple[int, int, float, bool]:
    return min(call.longest_q, len(q)), min(call.longest_k, len(k)), call.p, call.causal


def forward(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (offsets_q, offsets_k), fill = call.layout[0][:, :-1], call.layout[1]
    out, lse, draws, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, offsets_q, offsets_k, *_settings(call, q, k), False, scale=call.scale
    )
    draws = draws.view(torch.int64) if call.p else call.no_draws()
    return _with_tail(out, offsets_q, fill), torch.stack([lse, lse]), draws


def backward(
    call: AttentionCall,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    out: Tensor,
    stats: Tensor,
    draws: Tensor,
) -> list[Tensor]:
    (offsets_q, offsets_k), fill = call.layout[0][:, :-1], call.layout[1]
    arguments = d_out, q, k, v, out, stats[0], offsets_q, offsets_k, *_settings(call, q, k)
    state = (draws if call.p else draws.new_empty(2)).view(torch.uint64)
    gradients = torch.ops.aten._flash_attention_backward(*arguments, state, state[0], scale=call.scale)
    filled = [_with_tail(*x, fill) for x in zip(gradients, (offsets_q, offsets_k, offsets_k), strict=True)]
    apart = len(call.projections) - 1
    return filled if apart == 2 else [*filled[:apart], torch.cat(filled[apart:], 1)]
