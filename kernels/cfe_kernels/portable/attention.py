"""Variable-length attention as batched products over segments of similar length.

    out = dropout(softmax(scale·q·kᵀ))·v   within each segment

q: [rows, heads, head_dim]; k, v: [key rows, a divisor of heads, head_dim]. Segments are gathered into
padded buckets, where each place is a *slot*. Scores and softmax are in float32 or wider. The backward
pass recomputes the probabilities, a tile of queries at a time, so memory is linear in a segment's length.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfe_kernels.portable.dropout import Masks, keep_scale
from cfe_kernels.precision import wide

_STEP = 16  # sentences share a bucket when their lengths round up to one multiple of this
_TILE = 128  # queries whose scores are held at once
_BUCKET_SCORES = 1 << 16  # for each head and tile; larger buckets are split


class Layout(NamedTuple):
    buckets: Tensor  # [buckets, 3] on the CPU: segments, query slots of each, key slots of each
    q_rows: Tensor  # the row that each query slot reads
    k_rows: Tensor
    visible: Tensor  # how many keys each query slot sees; 0 for padding
    q_slots: Tensor  # the slot of each query row; one past the last for a row that gives zeros
    k_slots: Tensor


def attention_layout(
    offsets_q: Tensor, offsets_k: Tensor, rows_q: int, rows_k: int, causal: bool, device: torch.device
) -> list[Tensor]:
    """All that follows from the offsets, which must be valid and on the CPU."""
    q_edges, k_edges = offsets_q.long().numpy(), offsets_k.long().numpy()
    q_len, k_len = np.diff(q_edges), np.diff(k_edges)
    if causal:
        q_len = np.minimum(q_len, k_len)  # the mask aligns bottom-right: earlier queries have no key
    q_start, k_start = q_edges[1:] - q_len, k_edges[:-1]

    buckets = []
    nothing: np.ndarray = np.empty(0, np.int64)
    q_rows, k_rows, visible, k_real = [nothing], [nothing], [nothing], [nothing]
    for members in _bucket_members(q_len, k_len):
        lq, lk = q_len[members, None], k_len[members, None]
        i, j = np.arange(lq.max()), np.arange(lk.max())
        buckets.append((len(members), len(i), len(j)))
        # Padding repeats the segment's own last row, so a NaN never crosses to another segment.
        q_rows.append(q_start[members, None] + np.minimum(i, lq - 1))
        k_rows.append(k_start[members, None] + np.minimum(j, lk - 1))
        visible.append((i < lq) * (i + 1 + lk - lq if causal else lk))
        k_real.append(j < lk)
    q_row, k_row, seen, real = (np.concatenate(x, axis=None) for x in (q_rows, k_rows, visible, k_real))
    indices = q_row, k_row, seen, _slots(q_row, seen, rows_q), _slots(k_row, real, rows_k)
    return [torch.tensor(buckets), *(torch.from_numpy(x).to(device, non_blocking=True) for x in indices)]


def _bucket_members(q_len: np.ndarray, k_len: np.ndarray) -> Iterator[np.ndarray]:
    longer = np.maximum(q_len, k_len)
    # Long segments go by the half octaves of both lengths, which may be very unequal.
    q_size, k_size = (np.ceil(2 * np.log2(np.maximum(x, 1))) for x in (q_len, k_len))
    kind = np.where(longer <= _TILE, -longer // _STEP, q_size * 128 + k_size)
    live = (q_len > 0) & (k_len > 0)
    for value in np.unique(kind[live]):
        members = np.flatnonzero(live & (kind == value))
        scores = len(members) * min(q_len[members].max(), _TILE) * k_len[members].max()
        yield from np.array_split(members, min(-(-scores // _BUCKET_SCORES), len(members)))


def _slots(rows: np.ndarray, real: np.ndarray, count: int) -> np.ndarray:
    slots, used = np.full(count, len(rows)), np.flatnonzero(real)
    slots[rows[used]] = used
    return slots


class _Bucket:
    """Segments of similar length, as dense [segments·heads, slots, head_dim] tensors."""

    def __init__(self, layout: Layout, segments: int, queries: slice, keys: slice, heads: int) -> None:
        self.segments, self.queries, self.keys, self.heads = segments, queries, keys, heads
        self.q_rows, self.k_rows = layout.q_rows[queries], layout.k_rows[keys]
        self.visible = layout.visible[queries].view(segments, 1, -1, 1)

    def gather(self, x: Tensor, rows: Tensor) -> Tensor:
        dense = x.index_select(0, rows).unflatten(0, (self.segments, -1)).transpose(1, 2)
        if x.shape[1] != self.heads:
            dense = dense.repeat_interleave(self.heads // x.shape[1], 1)
        dtype = x.dtype if x.dtype == torch.bfloat16 else wide(x.dtype)
        return dense.to(dtype, memory_format=torch.contiguous_format).flatten(0, 1)

    def scatter(self, dense: Tensor, slots: Tensor) -> None:
        heads = slots.shape[1]
        if heads != self.heads:
            dense = dense.unflatten(0, (-1, self.heads // heads)).sum(1)
        slots.unflatten(0, (self.segments, -1)).copy_(dense.unflatten(0, (-1, heads)).transpose(1, 2))

    def probabilities(self, q: Tensor, k: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
        q, k = q.to(wide(q.dtype)), k.to(wide(k.dtype))
        columns = torch.arange(k.shape[1], device=k.device)
        for start in range(0, q.shape[1], _TILE):
            tile = slice(start, start + _TILE)
            # A finite mask, so that a padding query, which sees nothing, gives no NaN.
            mask = (columns >= self.visible[:, :, tile]).to(q.dtype).mul_(torch.finfo(q.dtype).min)
            scores = torch.bmm(q[:, tile], k.mT)
            by_head = scores.unflatten(0, (self.segments, -1))
            torch.add(mask, by_head, alpha=scale, out=by_head)
            yield tile, scores.softmax(-1)


def _buckets(layout: Layout, heads: int) -> Iterator[_Bucket]:
    queries = keys = slice(0, 0)
    for segments, q_slots, k_slots in layout.buckets.tolist():
        queries = slice(queries.stop, queries.stop + segments * q_slots)
        keys = slice(keys.stop, keys.stop + segments * k_slots)
        yield _Bucket(layout, segments, queries, keys, heads)


def _slot_buffer(like: Tensor, rows: Tensor) -> Tensor:
    buffer = like.new_empty((len(rows) + 1, *like.shape[1:]))
    buffer[-1] = 0
    return buffer


def _join(tiles: list[Tensor]) -> Tensor:
    return tiles[0] if len(tiles) == 1 else torch.cat(tiles, 1)


def _add(total: Tensor | None, part: Tensor) -> Tensor:
    return part if total is None else total.to(wide(part.dtype)).add_(part)


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, tensors: list[Tensor], scale: float, p: float, seed: Tensor | None
) -> Tensor:
    """The attention's output, shaped like q. `tensors` comes from `attention_layout`."""
    layout = Layout(*tensors)
    masks = None if seed is None else Masks(seed, p, q.device)
    out = _slot_buffer(q, layout.q_rows)
    for bucket in _buckets(layout, q.shape[1]):
        keys, values = bucket.gather(k, bucket.k_rows), bucket.gather(v, bucket.k_rows)
        tiles = []
        for _, weights in bucket.probabilities(bucket.gather(q, bucket.q_rows), keys, scale):
            if masks:
                weights.mul_(masks.draw(weights.shape)).mul_(keep_scale(p))
            tiles.append(torch.bmm(weights.to(values.dtype), values))
        bucket.scatter(_join(tiles), out[bucket.queries])
    return out.index_select(0, layout.q_slots)


def attention_backward(
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tensors: list[Tensor],
    scale: float,
    p: float,
    seed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v."""
    layout = Layout(*tensors)
    masks = None if seed is None else Masks(seed, p, q.device)
    d_q, d_k, d_v = _slot_buffer(q, layout.q_rows), *(_slot_buffer(x, layout.k_rows) for x in (k, v))
    for bucket in _buckets(layout, q.shape[1]):
        queries, upstream = bucket.gather(q, bucket.q_rows), bucket.gather(d_out, bucket.q_rows)
        keys, values = bucket.gather(k, bucket.k_rows), bucket.gather(v, bucket.k_rows)
        upstream.unflatten(0, (bucket.segments, -1)).mul_(bucket.visible.clamp(max=1).to(keys.dtype))
        d_queries, d_keys, d_values = [], None, None
        for tile, probabilities in bucket.probabilities(queries, keys, scale):
            weights, d_weights = (
                probabilities,
                torch.bmm(upstream[:, tile], values.mT).to(probabilities.dtype),
            )
            if masks:
                noise = masks.draw(weights.shape).to(weights.dtype).mul_(keep_scale(p))
                weights, d_weights = weights * noise, d_weights.mul_(noise)
            d_scores = torch._softmax_backward_data(d_weights, probabilities, -1, weights.dtype).mul_(scale)
            weights, d_scores = weights.to(keys.dtype), d_scores.to(keys.dtype)
            d_values = _add(d_values, torch.bmm(weights.mT, upstream[:, tile]))
            d_keys = _add(d_keys, torch.bmm(d_scores.mT, queries[:, tile]))
            d_queries.append(torch.bmm(d_scores, keys))
        assert d_keys is not None and d_values is not None
        bucket.scatter(_join(d_queries), d_q[bucket.queries])
        bucket.scatter(d_keys, d_k[bucket.keys])
        bucket.scatter(d_values, d_v[bucket.keys])
    return (
        d_q.index_select(0, layout.q_slots),
        d_k.index_select(0, layout.k_slots),
        d_v.index_select(0, layout.k_slots),
    )
