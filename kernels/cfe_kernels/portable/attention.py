"""Variable-length attention as batched products over segments of similar length.

    out = dropout(softmax(scale·q·kᵀ))·v   within each segment

q: [rows, heads, head_dim]; k, v: [key rows, a divisor of heads, head_dim]. Scores and softmax are in float32
or wider. The backward pass recomputes the probabilities, a tile of queries at a time, so memory is linear in
a segment's length. On the CPU, a long segment without dropout goes to the kernel behind SDPA.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.portable.attention_layout import TILE, Layout
from cfe_kernels.portable.dropout import Masks, keep_scale
from cfe_kernels.portable.memory import on_host
from cfe_kernels.precision import wide


class _Vectors:
    """[rows, heads, head_dim] as a list of vectors, from which one pass gathers a bucket."""

    def __init__(self, x: Tensor, heads: int) -> None:
        rows, own_heads, width = x.shape
        if x.stride(2) != 1 or x.stride(0) % width or x.stride(1) % width:
            x = x.clone(memory_format=torch.contiguous_format)
        self._row_step, head_step = x.stride(0) // width, x.stride(1) // width
        count = (rows - 1) * self._row_step + (own_heads - 1) * head_step + 1 if rows else 0
        self._vectors = x.as_strided((count, width), (width, 1))
        self._heads = (torch.arange(heads, device=x.device) // (heads // own_heads) * head_step)[:, None]

    def gather(self, rows: Tensor) -> Tensor:
        """For rows [segments, 1, slots]: [segments·heads, slots, head_dim], in the products' type."""
        dense = self._vectors.index_select(0, torch.add(self._heads, rows, alpha=self._row_step).view(-1))
        dense = dense.view(-1, rows.shape[2], dense.shape[1])
        return dense.float() if dense.dtype == torch.float16 else dense


class _Bucket(NamedTuple):
    q_rows: Tensor  # [segments, 1, slots], as are the next two
    k_rows: Tensor
    visible: Tensor
    slots: tuple[slice, slice]  # of the queries and of the keys

    def probabilities(self, q: Tensor, k: Tensor, scale: float) -> Iterator[tuple[slice, Tensor]]:
        q, k = q.to(wide(q.dtype)), k.to(wide(k.dtype))
        columns = torch.arange(k.shape[1], device=k.device)
        for start in range(0, q.shape[1], TILE):
            tile = slice(start, start + TILE)
            # A finite mask, so that a padding query, which sees nothing, gives no NaN.
            mask = (columns >= self.visible[:, :, tile, None]).to(q.dtype).mul_(torch.finfo(q.dtype).min)
            scores = torch.bmm(q[:, tile], k.mT)
            by_head = scores.unflatten(0, (len(mask), -1))
            torch.add(mask, by_head, alpha=scale, out=by_head)
            yield tile, scores.softmax(-1)


def _plan(call: AttentionCall) -> tuple[list[_Bucket], list[tuple[slice, slice]]]:
    """The buckets, and the queries and keys of each segment that goes to SDPA instead."""
    layout, buckets, long = Layout(*call.layout), [], []
    queries = keys = slice(0, 0)
    for segments, q_slots, k_slots, first_q, first_k in layout.buckets.tolist():
        if first_q >= 0 and not call.p and call.scale > 0 and on_host(layout.visible):
            long.append((slice(first_q, first_q + q_slots), slice(first_k, first_k + k_slots)))
            continue
        queries = slice(queries.stop, queries.stop + segments * q_slots)
        keys = slice(keys.stop, keys.stop + segments * k_slots)
        parts = layout.q_rows[queries], layout.k_rows[keys], layout.visible[queries]
        q_rows, k_rows, visible = (x.view(segments, 1, -1) for x in parts)
        buckets.append(_Bucket(q_rows, k_rows, visible, (queries, keys)))
    return buckets, long


class _Results:
    """Room for the buckets' results, in their own order, from which one pass gathers rows.

    `parts` are the first of q, k and v, and give each result's shape.
    """

    def __init__(self, call: AttentionCall, buckets: list[_Bucket], parts: tuple[Tensor, ...]) -> None:
        self._layout, self._parts, self._starts = Layout(*call.layout), parts, [0]
        for number, x in enumerate(parts):
            slots = buckets[-1].slots[number > 0].stop if buckets else 0
            self._starts.append(self._starts[-1] + slots * x.shape[1] + 1)
        self._vectors = parts[0].new_empty(self._starts[-1], parts[0].shape[2])
        for end in self._starts[1:]:
            self._vectors[end - 1] = 0

    def room(self, number: int, bucket: _Bucket) -> Tensor:
        """[segments·heads, slots, head_dim]"""
        slots, (_, heads, width) = bucket.slots[number > 0], self._parts[number].shape
        vectors = self._vectors[self._starts[number] :][slots.start * heads : slots.stop * heads]
        return vectors.view(len(bucket.visible) * heads, -1, width)

    def rows(self, apart: int) -> list[Tensor]:
        """The first `apart` results, and then the others, joined along the heads."""
        indices = []
        for number, x in enumerate(self._parts):
            first, slots, place = (self._layout.k_places if number else self._layout.q_places)[:, :, None]
            heads = torch.arange(x.shape[1], device=x.device)
            index = torch.addcmul(first * len(heads) + place + self._starts[number], slots, heads)
            indices.append(index.clamp_(max=self._starts[number + 1] - 1))
        return [
            torch.embedding(self._vectors, index)
            for index in (*indices[:apart], torch.cat(indices[apart:], 1))
        ]


def _multiply(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.dtype == out.dtype and out.is_contiguous():
        torch.bmm(a, b, out=out)
    else:
        out.copy_(torch.bmm(a, b))


def _sum_over_queries(weights: Tensor, x: Tensor, total: Tensor, accumulate: bool) -> None:
    """total = weightsᵀ @ x, or +=. The heads that share keys count as more queries."""
    weights, x = (y.reshape(len(total), -1, y.shape[2]) for y in (weights, x))
    if accumulate:
        total += torch.bmm(weights.mT, x)
    else:
        _multiply(weights.mT, x, total)


def _as_batch(x: Tensor, rows: slice) -> Tensor:
    return (x[rows] if x.stride(2) == 1 else x[rows].contiguous()).transpose(0, 1)[None]


def attention_forward(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    """The output, shaped like q, and two tensors that only `attention_backward` understands.

    One is [2, heads, rows], in float32 or wider. The other is two int64 with dropout, and else empty.
    """
    (q, k, v), (buckets, long) = call.split(call.projections), _plan(call)
    masks = None if call.seed is None else Masks(call.seed, call.p, q.device)
    all_q, all_k, all_v = (_Vectors(x, call.heads) for x in (q, k, v))
    results = _Results(call, buckets, (q,))
    for bucket in buckets:
        queries, keys = all_q.gather(bucket.q_rows), all_k.gather(bucket.k_rows)
        values, mixed = all_v.gather(bucket.k_rows), results.room(0, bucket)
        for tile, weights in bucket.probabilities(queries, keys, call.scale):
            if masks:
                weights.mul_(masks.draw(weights.shape)).mul_(keep_scale(call.p))
            _multiply(weights.to(values.dtype), values, mixed[:, tile])

    (out,), stats = results.rows(0), q.new_zeros(2, call.heads, len(q), dtype=wide(q.dtype))
    for rows, key_rows in long:
        segment = map(_as_batch, (q, k, v), (rows, key_rows, key_rows))
        mixed, stats[:1, :, rows] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            *segment, 0.0, call.causal, scale=call.scale
        )
        _as_batch(out, rows).copy_(mixed)
    return out, stats, call.no_draws()


def attention_backward(
    call: AttentionCall, d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor
) -> list[Tensor]:
    """The gradient of each of the call's projections, given the results of `attention_forward`."""
    (q, k, v), (buckets, long) = call.split(call.projections), _plan(call)
    masks = None if call.seed is None else Masks(call.seed, call.p, q.device)
    all_q, all_k, all_v, all_upstream = (_Vectors(x, call.heads) for x in (q, k, v, d_out))
    results = _Results(call, buckets, (q, k, v))
    for bucket in buckets:
        queries, upstream = all_q.gather(bucket.q_rows), all_upstream.gather(bucket.q_rows)
        keys, values = all_k.gather(bucket.k_rows), all_v.gather(bucket.k_rows)
        upstream.unflatten(0, (len(bucket.visible), -1)).mul_(bucket.visible[..., None].clamp(max=1).to(keys))
        d_queries, *rooms = (results.room(number, bucket) for number in range(3))
        tiled = queries.shape[1] > TILE
        d_keys, d_values = (torch.zeros_like(x, dtype=wide(x.dtype)) if tiled else x for x in rooms)
        for tile, probabilities in bucket.probabilities(queries, keys, call.scale):
            weights, d_weights = (
                probabilities,
                torch.bmm(upstream[:, tile], values.mT).to(probabilities.dtype),
            )
            if masks:
                noise = masks.draw(weights.shape).to(weights.dtype).mul_(keep_scale(call.p))
                weights, d_weights = weights * noise, d_weights.mul_(noise)
            d_scores = torch._softmax_backward_data(d_weights, probabilities, -1, weights.dtype)
            weights, d_scores = weights.to(keys.dtype), d_scores.mul_(call.scale).to(keys.dtype)
            _sum_over_queries(weights, upstream[:, tile], d_values, tiled)
            _sum_over_queries(d_scores, queries[:, tile], d_keys, tiled)
            _multiply(d_scores, keys, d_queries[:, tile])
        if tiled:
            torch._foreach_copy_(rooms, [d_keys, d_values])

    gradients = results.rows(len(call.projections) - 1)
    for rows, key_rows in long:
        segment = map(_as_batch, (d_out, q, k, v, out), (rows, rows, key_rows, key_rows, rows))
        parts = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *segment, stats[:1, :, rows], 0.0, call.causal, scale=call.scale
        )
        for whole, place, part in zip(call.split(gradients), (rows, key_rows, key_rows), parts, strict=True):
            _as_batch(whole, place).copy_(part)
    return gradients
