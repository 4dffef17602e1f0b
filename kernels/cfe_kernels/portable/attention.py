"""Variable-length attention as batched products over segments of similar length.

    out = dropout(softmax(scale·q·kᵀ))·v   within each segment

q: [rows, heads, head_dim]; k, v: [key rows, a divisor of heads, head_dim]. Scores and softmax are in float32
or wider. The backward pass recomputes the probabilities, a tile of queries at a time, so memory is linear in
a segment's length. On the CPU, a long segment without dropout goes to the kernel behind SDPA.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.portable import attention_sdpa
from cfe_kernels.portable.attention_layout import TILE, Layout
from cfe_kernels.portable.dropout import Masks, keep_scale
from cfe_kernels.portable.memory import on_host
from cfe_kernels.precision import wide


class _Vectors:
    """[rows, heads, head_dim] as a list of vectors, of which one pass moves a bucket's.

    Given rows [segments, 1, slots], a bucket is [segments·key heads, group·slots, head_dim]: the heads that
    share keys count as more queries.
    """

    def __init__(self, x: Tensor, key_heads: int) -> None:
        rows, heads, width = x.shape
        if x.stride(2) != 1 or x.stride(0) % width or x.stride(1) % width:
            x = x.clone(memory_format=torch.contiguous_format)
        self._row_step, head_step = x.stride(0) // width, x.stride(1) // width
        count = (rows - 1) * self._row_step + (heads - 1) * head_step + 1 if rows else 0
        self._vectors = x.as_strided((count, width), (width, 1))
        self._heads = torch.arange(heads, device=x.device).mul_(head_step).unsqueeze(1)
        self._key_heads, self._width = key_heads, width

    def _index(self, rows: Tensor) -> Tensor:
        return torch.add(self._heads, rows, alpha=self._row_step).view(-1)

    def read(self, rows: Tensor) -> Tensor:
        """In the products' type."""
        dense = self._vectors.index_select(0, self._index(rows))
        dense = dense.view(rows.shape[0] * self._key_heads, -1, self._width)
        return dense.float() if dense.dtype == torch.float16 else dense

    def write(self, rows: Tensor, dense: Tensor) -> None:
        vectors, dense = self._vectors, dense.view(-1, self._width).to(self._vectors.dtype)
        if dense.is_cpu and self._width * dense.itemsize % 16 == 0:
            # `index_copy_` moves one element at a time, so it gets the widest.
            vectors, dense = vectors.view(torch.complex128), dense.view(torch.complex128)
        vectors.index_copy_(0, self._index(rows), dense)


class _Tile(NamedTuple):
    """At most `TILE` queries of each of a bucket's segments, as the layout describes them."""

    reads: Tensor  # [segments, 1, slots], as is the next
    writes: Tensor
    visible: Tensor  # [segments, 1, slots, 1]

    def by_head(self, scores: Tensor) -> Tensor:
        return scores.view(self.reads.shape[0], -1, self.reads.shape[2], scores.shape[2])

    def probabilities(self, q: Tensor, k: Tensor, scale: float) -> Tensor:
        scores = torch.bmm(q.float(), k.float().mT) if q.itemsize == 2 else torch.bmm(q, k.mT)
        columns, by_head = (
            torch.arange(k.shape[1], dtype=torch.float32, device=k.device),
            self.by_head(scores),
        )
        hidden = torch.ge(columns, self.visible, out=scores.new_empty(0))  # booleans are not vectorised
        # A finite mask, so that a padding query, which sees nothing, gives no NaN.
        torch.add(hidden.mul_(torch.finfo(scores.dtype).min), by_head, alpha=scale, out=by_head)
        return scores.softmax(-1)


class _Bucket(NamedTuple):
    tiles: list[_Tile]
    key_reads: Tensor  # [segments, 1, slots], as is the next
    key_writes: Tensor


class _Long(NamedTuple):
    """A segment that goes to SDPA."""

    rows: slice
    key_rows: slice
    lengths: attention_sdpa.Lengths

    def of(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return q[self.rows], k[self.key_rows], v[self.key_rows]


def _plan(call: AttentionCall) -> tuple[list[_Bucket], list[_Long]]:
    layout, buckets, long = Layout(*call.layout), [], []
    table = layout.buckets.tolist()
    q_sizes, k_sizes = ([row[0] * row[side] for row in table] for side in (1, 2))
    by_query = (x.split_with_sizes(q_sizes) for x in (*layout.queries, layout.visible))
    by_key = (x.split_with_sizes(k_sizes) for x in layout.keys)
    for (segments, q_slots, k_slots, first_q, first_k), *parts in zip(table, *by_query, *by_key, strict=True):
        if first_q >= 0 and not call.p and call.scale > 0 and on_host(layout.keys):
            rows, key_rows = slice(first_q, first_q + q_slots), slice(first_k, first_k + k_slots)
            long.append(_Long(rows, key_rows, ([q_slots], [k_slots])))
            continue
        reads, writes, visible, *keys = (x.view(segments, 1, -1) for x in parts)
        whole = _Tile(reads, writes, visible.unsqueeze(3))
        tiles = [whole] if q_slots <= TILE else list(map(_Tile, *(x.split(TILE, 2) for x in whole)))
        buckets.append(_Bucket(tiles, *keys))
    return buckets, long


def _with_spare_row(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[0] + 1, *x.shape[1:])


def _finished(results: Sequence[Tensor], parts: Sequence[Tensor], layout: Layout) -> list[Tensor]:
    """Zeroes the blank rows of `parts`, which are q's, k's and v's of the results, and cuts the spare row."""
    for x, blank in zip(parts, (layout.blank_queries, layout.blank_keys, layout.blank_keys), strict=False):
        x.index_fill_(0, blank, 0)
    return [x.resize_(x.shape[0] - 1, *x.shape[1:]) for x in results]  # a view could not be changed in place


def attention_forward(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """The output, shaped like q, and two tensors that only `attention_backward` understands.

    One is [2, heads, rows], in float32 or wider. The other is two int64 with dropout, and else empty.
    """
    (q, k, v), (buckets, long) = call.split(call.projections), _plan(call)
    masks = None if call.seed is None else Masks(call.seed, call.p, q.device)
    out, stats = _with_spare_row(q), q.new_zeros(2, call.heads, len(q), dtype=wide(q.dtype))
    all_q, all_k, all_v, all_out = (_Vectors(x, k.shape[1]) for x in (q, k, v, out))
    for tiles, key_reads, _ in buckets:
        keys, values = all_k.read(key_reads), all_v.read(key_reads)
        for tile in tiles:
            weights = tile.probabilities(all_q.read(tile.reads), keys, call.scale)
            if masks:
                weights.mul_(masks.draw(weights.shape)).mul_(keep_scale(call.p))
            all_out.write(tile.writes, torch.bmm(weights.to(values.dtype), values))

    for segment in long:
        qkv, room = segment.of(q, k, v), out[segment.rows]
        (stats[:1, :, segment.rows],) = attention_sdpa.forward(
            qkv, room, segment.lengths, call.causal, call.scale
        )
    return _finished([out], [out], Layout(*call.layout))[0], stats, call.no_draws()


def attention_backward(
    call: AttentionCall, d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor
) -> list[Tensor]:
    """The gradient of each of the call's projections, given the results of `attention_forward`."""
    (q, k, v), (buckets, long) = call.split(call.projections), _plan(call)
    masks = None if call.seed is None else Masks(call.seed, call.p, q.device)
    gradients = [_with_spare_row(x) for x in call.projections]
    d_qkv = call.split(gradients)
    all_q, all_k, all_v, all_d_out = (_Vectors(x, k.shape[1]) for x in (q, k, v, d_out))
    all_d_q, all_d_k, all_d_v = (_Vectors(x, k.shape[1]) for x in d_qkv)
    for tiles, key_reads, key_writes in buckets:
        keys, values = all_k.read(key_reads), all_v.read(key_reads)
        for number, tile in enumerate(tiles):
            queries, upstream = all_q.read(tile.reads), all_d_out.read(tile.reads)
            weights = probabilities = tile.probabilities(queries, keys, call.scale)
            tile.by_head(probabilities).mul_(tile.visible.sign())  # padding adds to no key's gradient
            d_weights = torch.bmm(upstream, values.mT).to(weights.dtype)
            if masks:
                noise = masks.draw(weights.shape).to(weights.dtype).mul_(keep_scale(call.p))
                weights, d_weights = weights * noise, d_weights.mul_(noise)
            d_scores = torch._softmax_backward_data(d_weights, probabilities, -1, weights.dtype)
            weights, d_scores = weights.to(keys.dtype), d_scores.mul_(call.scale).to(keys.dtype)
            all_d_q.write(tile.writes, torch.bmm(d_scores, keys))
            parts = torch.bmm(d_scores.mT, queries), torch.bmm(weights.mT, upstream)
            if number == 0:
                d_keys, d_values = parts if len(tiles) == 1 else (x.to(wide(x.dtype)) for x in parts)
            else:
                torch._foreach_add_([d_keys, d_values], parts)
        all_d_k.write(key_writes, d_keys)
        all_d_v.write(key_writes, d_values)

    for segment in long:
        results = out[segment.rows], [stats[:1, :, segment.rows]], d_out[segment.rows]
        attention_sdpa.backward(
            segment.of(q, k, v), *results, segment.of(*d_qkv), segment.lengths, call.causal, call.scale
        )
    return _finished(gradients, d_qkv, Layout(*call.layout))
