"""Long segments, through PyTorch's memory-efficient attention, which runs on Pascal.

It gets the layout's checked offsets, and packed float32. It never writes the tail, and is not relied on for a
segment in which a query has no key or a key no query: our kernel follows it, and does those alone.
"""

import torch
from torch import Tensor

from cfe_kernels import checked_layout
from cfe_kernels.attention_call import AttentionCall

# Derived, not measured: from here on its 64-wide tiles are mostly full.
_MEAN, _LONGEST = 128, 512
_MOST_PADDING = 64  # its buffers give each segment the longest's rows: at most this many times ours
_ALIGNMENT = 32  # of its statistics
_NO_MASK, _CAUSAL_FROM_BOTTOM_RIGHT = 0, 2


def is_available(tensor: Tensor) -> bool:
    return tensor.is_cuda


def suits(call: AttentionCall) -> bool:
    """Dropout stays with our kernel, whose masks follow from the call's seed."""
    q = call.projections[0]
    return (
        not call.p
        and call.scale > 0  # it masks before it scales
        and checked_layout.is_for_a_library(call, _MEAN, _LONGEST)
        and checked_layout.segments(call) * call.longest()[0] <= _MOST_PADDING * len(q)
        and is_available(q)
    )


def _batch_of_one(call: AttentionCall) -> list[Tensor]:
    """q, k and v, each with all the heads."""
    return [
        (x if x.shape[1] == call.heads else x.repeat_interleave(call.heads // x.shape[1], 1))[None]
        for x in call.split(call.projections)
    ]


def _mask(call: AttentionCall) -> int:
    return _CAUSAL_FROM_BOTTOM_RIGHT if call.causal else _NO_MASK


def forward(call: AttentionCall) -> tuple[Tensor, Tensor]:
    """The output, and each row's log-sum-exp in the shape of our kernel's statistics."""
    (q, k, v), (offsets_q, offsets_k) = _batch_of_one(call), checked_layout.offsets(call)
    out, lse, *_ = torch.ops.aten._efficient_attention_forward(
        q, k, v, None, offsets_q, offsets_k, *call.longest(), 0.0, _mask(call), True, scale=call.scale
    )
    # lse is [segments, heads, places]. The rows of the tail read any of it.
    rows = torch.arange(q.shape[1], dtype=torch.int32, device=q.device)
    segment = torch.searchsorted(offsets_q[1:], rows, right=True).clamp_(max=len(lse) - 1)
    by_row = lse[segment, :, (rows - offsets_q[segment]).clamp_(max=lse.shape[2] - 1)].T
    return out[0], torch.stack([by_row, by_row]).contiguous()


def backward(call: AttentionCall, d_out: Tensor, out: Tensor, stats: Tensor) -> list[Tensor]:
    (q, k, v), (offsets_q, offsets_k) = _batch_of_one(call), checked_layout.offsets(call)
    places = torch.arange(-(-call.longest()[0] // _ALIGNMENT) * _ALIGNMENT, device=q.device)
    rows = offsets_q[:-1, None] + places
    # As its forward pass leaves them: infinite past the segment's end, so that those rows weigh nothing.
    lse = stats[0][:, rows.clamp(max=len(out) - 1)].masked_fill_(rows >= offsets_q[1:, None], torch.inf)
    unused = torch.empty((), dtype=torch.int64)  # the generator's state
    d_q, d_k, d_v, _ = torch.ops.aten._efficient_attention_backward(
        *(d_out[None], q, k, v, None, out[None], offsets_q, offsets_k, *call.longest()),
        *(lse.transpose(0, 1).contiguous(), 0.0, unused, unused, _mask(call), False),
        scale=call.scale,
    )
    key_heads = call.split(call.projections)[1].shape[1]
    if key_heads < call.heads:
        d_k, d_v = (x.unflatten(2, (key_heads, -1)).sum(3) for x in (d_k, d_v))
    return call.join([d_q[0], d_k[0], d_v[0]])
