"""Long segments, through PyTorch's copy of FlashAttention 2.

It gets the layout's checked offsets. It never writes the tail, so a small kernel does.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels import checked_layout
from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.triton import tiles

_WIDEST_HEAD = 192  # past this, some cards lack its backward pass
_BLOCK, _PROGRAMS = 2048, 128


def is_available(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.backends.cuda.is_flash_attention_available()


def suits(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether FlashAttention can take the call, and its wide tiles would be mostly full."""
    choice = tiles.for_card(q.device)
    return (
        checked_layout.is_for_a_library(call, choice.flash_mean, choice.flash_longest)
        and q.dtype.itemsize == 2
        and call.scale > 0
        and call.p < 1
        and q.shape[2] <= _WIDEST_HEAD
        and all(map(_is_aligned, (q, k, v)))
        and is_available(q)
    )


def _is_aligned(x: Tensor) -> bool:
    return x.stride(2) == 1 and not any(n % 8 for n in (x.shape[2], x.storage_offset(), *x.stride()[:2]))


@triton.jit(do_not_specialize=["size"], do_not_specialize_on_alignment=["edge"])
def _fill(
    x: tl.tensor, edge: tl.tensor, fill: tl.tensor, size: tl.int64, ROW: tl.constexpr, BLOCK: tl.constexpr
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


def forward(call: AttentionCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    (offsets_q, offsets_k), fill = checked_layout.offsets(call), call.layout[1]
    out, lse, draws, *_ = torch.ops.aten._flash_attention_forward(
        q, k, v, offsets_q, offsets_k, *call.longest(), call.p, call.causal, False, scale=call.scale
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
    (offsets_q, offsets_k), fill = checked_layout.offsets(call), call.layout[1]
    arguments = d_out, q, k, v, out, stats[0], offsets_q, offsets_k, *call.longest(), call.p, call.causal
    state = (draws if call.p else draws.new_empty(2)).view(torch.uint64)
    gradients = torch.ops.aten._flash_attention_backward(*arguments, state, state[0], scale=call.scale)
    filled = [_with_tail(*x, fill) for x in zip(gradients, (offsets_q, offsets_k, offsets_k), strict=True)]
    return call.join(filled)
