"""The CPU's short cuts through the kernel behind SDPA, where that beats the back end's batched products.

The kernel has no dropout, masks before it scales, and aligns a causal mask top-left. So it serves only
calls without dropout, with a positive scale and, if causal, with as many keys as queries in each segment.
"""

import operator
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from cfe_core.ops.checks import refuse_double_backward
from cfe_kernels.attention_call import split_heads
from cfe_kernels.portable.attention import fit_for_sdpa
from cfe_kernels.portable.attention_layout import TILE, Layout, with_spare_row, write_rows

Lengths = tuple[list[int], list[int]]  # of each segment's queries, and of its keys

# Segments whose calls cost less than a layout does. In a 16-bit type the kernel's backward pass sets up
# three library products for each head and each 32 queries, so there are fewer.
_FEW, _FEW_IN_16_BITS = 24, 3
_WIDEST_VECTOR = 16

_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def lengths_of(
    offsets: tuple[Tensor, Tensor], rows: tuple[int, int], longest: tuple[int, int], causal: bool
) -> Lengths | None:
    """None if the kernel cannot take some segment, or if the offsets are bad, which the layout reports."""
    sides = []
    for edges, most_rows, most in zip(map(Tensor.tolist, offsets), rows, longest, strict=True):
        lengths = list(map(operator.sub, edges[1:], edges))
        if edges[0] != 0 or not 0 < edges[-1] <= most_rows or min(lengths) <= 0 or max(lengths) > most:
            return None
        sides.append(lengths)
    return None if causal and sides[0] != sides[1] else (sides[0], sides[1])


def fastest_way(lengths: Lengths, projections: Sequence[Tensor]) -> Literal["in place", "gathered"] | None:
    """None for many sentences in a 16-bit type, where batched products are several times faster."""
    (queries, keys), is_wide = lengths, projections[0].itemsize > 2
    covered = sum(queries) == projections[0].shape[0] and sum(keys) == projections[-1].shape[0]
    few = len(queries) <= (_FEW if is_wide else _FEW_IN_16_BITS)
    if covered and (few or min(queries + keys) > TILE or (is_wide and _are_equal(lengths))):
        return "in place"
    return "gathered" if is_wide else None


def _are_equal(lengths: Lengths) -> bool:
    return len(set(lengths[0])) == len(set(lengths[1])) == 1


def _nan_guard(k: Tensor) -> Tensor | None:
    """A mask that hides nothing. With none and under a vector of keys, the kernel turns NaN into zeros."""
    return k.new_zeros(1, 1) if k.shape[2] < _WIDEST_VECTOR else None


def in_place(
    projections: Sequence[Tensor], heads: int, lengths: Lengths, causal: bool, scale: float
) -> Tensor:
    """For segments that cover all rows: as one batch if they are equal, and else in turn."""
    qkv = list(map(fit_for_sdpa, split_heads(projections, heads)))

    def attend(*batch: Tensor) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in batch)
        return _forward(q, k, v, 0.0, causal, attn_mask=_nan_guard(k), scale=scale)[0].transpose(1, 2)

    if _are_equal(lengths):
        return attend(*(x.view(len(lengths[0]), -1, *x.shape[1:]) for x in qkv)).flatten(0, 1).contiguous()
    pieces = (
        x.unsqueeze(0).split_with_sizes(own, 1) for x, own in zip(qkv, (*lengths, lengths[1]), strict=True)
    )
    return torch.cat(list(map(attend, *pieces)), 1).squeeze(0)


def _gather(x: Tensor, rows: Tensor) -> Tensor:
    """[segments, heads, slots, head_dim], for rows [segments, 1, slots]."""
    return x.index_select(0, rows.view(-1)).view(rows.shape[0], -1, *x.shape[1:]).transpose(1, 2)


def _scatter(room: Tensor, rows: Tensor, batch: Tensor) -> None:
    write_rows(room, rows.view(-1), batch.transpose(1, 2).flatten(0, 1))


class Gathered(torch.autograd.Function):
    """A call for each of the layout's buckets. It keeps those in place of the projections, to gather once."""

    @staticmethod
    def forward(
        ctx: Any, parts: list[Tensor], heads: int, causal: bool, scale: float, *joined: Tensor
    ) -> Tensor:
        layout, (q, k, v) = Layout(*parts), split_heads(joined, heads)
        out, buckets, kept = with_spare_row(q, q.shape), list(layout.buckets()), []
        for bucket in buckets:
            batch = _gather(q, bucket.reads), _gather(k, bucket.key_reads), _gather(v, bucket.key_reads)
            if causal or bucket.first:  # no real query sees padding
                mask = _nan_guard(batch[1])
            else:
                mask = torch.where(bucket.key_writes < k.shape[0], 0, -torch.inf).to(q.dtype).unsqueeze(1)
            mixed, lse = _forward(*batch, 0.0, causal, attn_mask=mask, scale=scale)
            _scatter(out, bucket.writes, mixed)
            if any(ctx.needs_input_grad):
                kept += [*batch, mixed, lse, mask]
        ctx.save_for_backward(*kept)
        ctx.settings = layout, buckets, heads, causal, scale, [x.shape for x in joined]
        return layout.finish([out], [out])[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (layout, buckets, heads, causal, scale, shapes), kept = ctx.settings, ctx.saved_tensors
        gradients = [with_spare_row(d_out, shape) for shape in shapes]
        d_qkv = split_heads(gradients, heads)
        for number, bucket in enumerate(buckets):
            *results, mask = kept[6 * number : 6 * number + 6]
            upstream = _gather(d_out, bucket.reads)
            padding = (bucket.visible.view(-1) == 0).nonzero().view(-1)
            upstream.transpose(1, 2).flatten(0, 1).index_fill_(0, padding, 0)
            parts = _backward(upstream, *results, 0.0, causal, attn_mask=mask, scale=scale)
            for room, rows, part in zip(d_qkv, (bucket.writes, *[bucket.key_writes] * 2), parts, strict=True):
                _scatter(room, rows, part)
        return None, None, None, None, *layout.finish(gradients, d_qkv)
