"""Variable-length attention as batched products over segments of similar length.

    out = dropout(softmax(scale·q·kᵀ))·v   within each segment

q: [rows, heads, head_dim]; k, v: [key rows, a divisor of heads, head_dim]. Scores and softmax are in float32
or wider. The backward pass recomputes the probabilities, a tile of queries at a time, so memory is linear in
a segment's length. On the CPU, a long segment without dropout goes to the kernel behind SDPA.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.portable.attention_layout import TILE, Bucket, Layout, with_spare_row, write_rows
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
        write_rows(self._vectors, self._index(rows), dense.view(-1, self._width).to(self._vectors.dtype))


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


def _tiles(bucket: Bucket) -> list[_Tile]:
    whole = _Tile(bucket.reads, bucket.writes, bucket.visible.unsqueeze(3))
    return [whole] if whole.reads.shape[2] <= TILE else list(map(_Tile, *(x.split(TILE, 2) for x in whole)))


def _plan(call: AttentionCall) -> tuple[Layout, list[Bucket], list[tuple[slice, slice]]]:
    """With the buckets, and the queries and keys of each segment that goes to SDPA instead."""
    layout, buckets, long = Layout(*call.layout), [], []
    for bucket in layout.buckets():
        if bucket.first and not call.p and call.scale > 0 and on_host(bucket.reads):
            (first_q, first_k), rows, key_rows = bucket.first, bucket.reads.numel(), bucket.key_reads.numel()
            long.append((slice(first_q, first_q + rows), slice(first_k, first_k + key_rows)))
        else:
            buckets.append(bucket)
    return layout, buckets, long


def fit_for_sdpa(x: Tensor) -> Tensor:
    """x, or a copy if its vectors are strided or overlap, of which SDPA's kernel would make garbage."""
    fits = x.stride(2) == 1 and min(x.stride(0), x.stride(1)) >= x.shape[2]
    return x if fits else x.clone(memory_format=torch.contiguous_format)


def _as_batch(x: Tensor, rows: slice) -> Tensor:
    return fit_for_sdpa(x[rows]).transpose(0, 1)[None]


def attention_forward(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """The output, shaped like q, and two tensors that only `attention_backward` understands.

    One is [2, heads, rows], in float32 or wider. The other is two int64 with dropout, and else empty.
    """
    (q, k, v), (layout, buckets, long) = call.split(call.projections), _plan(call)
    masks = None if call.seed is None else Masks(call.seed, call.p, q.device)
    out, stats = with_spare_row(q, q.shape), q.new_zeros(2, call.heads, len(q), dtype=wide(q.dtype))
    all_q, all_k, all_v, all_out = (_Vectors(x, k.shape[1]) for x in (q, k, v, out))
    for bucket in buckets:
        keys, values = all_k.read(bucket.key_reads), all_v.read(bucket.key_reads)
        for tile in _tiles(bucket):
            weights = tile.probabilities(all_q.read(tile.reads), keys, call.scale)
            if masks:
                weights.mul_(masks.draw(weights.shape)).mul_(keep_scale(call.p))
            all_out.write(tile.writes, torch.bmm(weights.to(values.dtype), values))

    for rows, key_rows in long:
        segment = map(_as_batch, (q, k, v), (rows, key_rows, key_rows))
        mixed, stats[:1, :, rows] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *segment, 0.0, call.causal, scale=call.scale
        )
        _as_batch(out, rows).copy_(mixed)
    return layout.finish([out], [out])[0], stats, call.no_draws()


def attention_backward(
    call: AttentionCall, d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor
) -> list[Tensor]:
    """The gradient of each of the call's projections, given the results of `attention_forward`."""
    (q, k, v), (layout, buckets, long) = call.split(call.projections), _plan(call)
    masks = None if call.seed is None else Masks(call.seed, call.p, q.device)
    gradients = [with_spare_row(x, x.shape) for x in call.projections]
    d_qkv = call.split(gradients)
    all_q, all_k, all_v, all_d_out = (_Vectors(x, k.shape[1]) for x in (q, k, v, d_out))
    all_d_q, all_d_k, all_d_v = (_Vectors(x, k.shape[1]) for x in d_qkv)
    for bucket in buckets:
        tiles = _tiles(bucket)
        keys, values = all_k.read(bucket.key_reads), all_v.read(bucket.key_reads)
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
        all_d_k.write(bucket.key_writes, d_keys)
        all_d_v.write(bucket.key_writes, d_values)

    for rows, key_rows in long:
        segment = map(_as_batch, (d_out, q, k, v, out), (rows, rows, key_rows, key_rows, rows))
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *segment, stats[:1, :, rows], 0.0, call.causal, scale=call.scale
        )
        for whole, place, part in zip(d_qkv, (rows, key_rows, key_rows), parts, strict=True):
            _as_batch(whole, place).copy_(part)
    return layout.finish(gradients, d_qkv)
