"""Variable-length attention in tiles the size of a sentence.

    P = softmax(scale·q·kᵀ),   out = dropout(P)·v                      within each segment

    dP = dropout(d_out·vᵀ),   dS = scale·P·(dP − Σ d_out·out)
    d_v = dropout(P)ᵀ·d_out,   d_k = dSᵀ·q,   d_q = dS·k

q, out: [rows, heads, HEAD]; k, v: [key rows, heads/GROUP, HEAD]; stats: [2, heads, rows].
Those are each row's highest score and 1/Σ exp(score − highest). As one logarithm they would lose digits.

Each pass is one launch, and each result has one writer, so there are no atomics. In the backward pass a
program owns a tile of keys. If that is all of the segment's keys, as with most sentences, it has d_q too.
Otherwise it goes on to own a tile of queries, and recomputes their dS.

The loops run once or twice, so what the compiler would hoist out of them only costs registers.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels import checked_layout
from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.portable.dropout import drop_threshold, keep_scale
from cfe_kernels.triton import flash, tiles
from cfe_kernels.triton.dropout import keep_mask

_WIDEST_HEAD = 256
_MOST_SPLITS = 256  # programs that share a segment; past that, each takes several tiles
_LONGEST_STRIDE = 1 << 24  # offsets within a tile have 32 bits
_RUNTIME = ["segments", "rows", "threshold"]


@triton.jit
def _segment(edges: tl.tensor, segment: tl.tensor, segments: int) -> tuple[tl.tensor, ...]:
    """The first query, the first key, their counts, and whether they see each other: in the tail, no."""
    first_q, first_k = tl.load(edges + segment), tl.load(edges + segments + 2 + segment)
    len_q, len_k = tl.load(edges + segment + 1) - first_q, tl.load(edges + segments + 3 + segment) - first_k
    return first_q, first_k, len_q, len_k, segment < segments


@triton.jit
def _places(
    view: tl.tuple, first: tl.tensor, head: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """A view is a pointer and two strides. The rows' is a constant, which keeps it out of registers."""
    start = view[0] + first.to(tl.int64) * view[1] + tl.cast(head, tl.int64) * view[2]
    return start + (tl.arange(0, ROWS)[:, None] * view[1] + tl.arange(0, WIDTH)[None, :])


@triton.jit
def _load(
    view: tl.tuple,
    first: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    # Zeros, and never a neighbour's rows: 0·NaN would carry its NaN over.
    mask = wanted[:, None] & (tl.arange(0, WIDTH) < HEAD)[None, :]
    return tl.load(_places(view, first, head, wanted.shape[0], WIDTH), mask=mask, other=0.0)


@triton.jit
def _store(
    view: tl.tuple,
    first: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    values: tl.tensor,
    HEAD: tl.constexpr,
) -> None:
    places = _places(view, first, head, values.shape[0], values.shape[1])
    mask = wanted[:, None] & (tl.arange(0, values.shape[1]) < HEAD)[None, :]
    tl.store(places, values.to(view[0].dtype.element_ty), mask=mask)


@triton.jit
def _last_key(query: tl.tensor, len_q: tl.tensor, len_k: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """The last key that each query sees, or less than 0."""
    return tl.where(query < len_q, query + len_k - len_q if CAUSAL else len_k - 1, -1)


@triton.jit
def _seen_keys(end: int, len_q: tl.tensor, len_k: tl.tensor, CAUSAL: tl.constexpr) -> tl.tensor:
    """How many keys the queries before `end` see."""
    return _last_key(tl.minimum(end, len_q) - 1, len_q, len_k, CAUSAL) + 1


@triton.jit(do_not_specialize=_RUNTIME, do_not_specialize_on_alignment=["units"])
def _attend(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    out_view: tl.tuple,
    highs: tl.tensor,
    units: tl.tensor,
    edges: tl.tensor,
    fill: tl.tensor,
    seed: tl.tensor,
    segments: int,
    rows: int,
    scale: float,
    threshold: int,
    kept_scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    head = tl.program_id(0) % HEADS
    first_q, first_k, len_q, len_k, live = _segment(edges, tl.program_id(0) // HEADS, segments)
    len_k = tl.where(live, len_k, 0)
    stream = head.to(tl.int64) * rows + first_q
    for start in tl.range(tl.program_id(1) * QUERIES, len_q, tl.num_programs(1) * QUERIES, disable_licm=True):
        query = start + tl.arange(0, QUERIES)
        last = _last_key(query, len_q, len_k, CAUSAL)
        q = _load(q_view, first_q + start, head, last >= 0, HEAD, WIDTH)
        top, total = tl.full([QUERIES], float("-inf"), tl.float32), tl.zeros([QUERIES], tl.float32)
        mixed = tl.zeros([QUERIES, WIDTH], tl.float32)
        for key in tl.range(0, _seen_keys(start + QUERIES, len_q, len_k, CAUSAL), KEYS, disable_licm=True):
            keys = key + tl.arange(0, KEYS)
            k = _load(k_view, first_k + key, head // GROUP, keys < len_k, HEAD, WIDTH)
            v = _load(v_view, first_k + key, head // GROUP, keys < len_k, HEAD, WIDTH)
            scores = tl.dot(q, tl.trans(k), input_precision=PRECISION) * scale
            scores = tl.where(keys[None, :] <= last[:, None], scores, float("-inf"))
            highest = tl.maximum(top, tl.max(scores, 1))
            shift = tl.where(highest == float("-inf"), 0.0, highest)
            weights, decay = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
            top, total = highest, total * decay + tl.sum(weights, 1)
            if seed is not None:
                weights = tl.where(keep_mask(seed, stream + query, key, threshold, KEYS), weights, 0.0)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision=PRECISION)
        unit = 1 / tl.where(last >= 0, total, 1.0)
        mixed = tl.where(last[:, None] >= 0, mixed * (kept_scale * unit)[:, None], tl.load(fill))
        _store(out_view, first_q + start, head, query < len_q, mixed, HEAD)
        tl.store(highs + stream + query, top, mask=query < len_q)
        tl.store(units + stream + query, unit, mask=query < len_q)


@triton.jit
def _queries(
    tensors: tl.tuple,
    place: tl.tensor,
    first: tl.tensor,
    head: tl.tensor,
    wanted: tl.tensor,
    HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """q, d_out, Σ d_out·out and the statistics, for a tile of queries."""
    q = _load(tensors[0], first, head, wanted, HEAD, WIDTH)
    out = _load(tensors[1], first, head, wanted, HEAD, WIDTH)
    d_out = _load(tensors[2], first, head, wanted, HEAD, WIDTH)
    along_out = tl.sum(d_out.to(tl.float32) * out.to(tl.float32), 1)
    place += tl.arange(0, wanted.shape[0])
    top = tl.load(tensors[3] + place, mask=wanted, other=0.0)
    return q, d_out, along_out, top, tl.load(tensors[4] + place, mask=wanted, other=0.0)


@triton.jit
def _score_gradients(
    queries: tl.tuple,
    k: tl.tensor,
    v: tl.tensor,
    key: int,
    last: tl.tensor,
    stream: tl.tensor,
    seed: tl.tensor,
    threshold: int,
    scale: float,
    kept_scale: float,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """dropout(P)ᵀ and dSᵀ: [keys, queries], as the products for d_v and d_k take them."""
    q, d_out, along_out, top, unit = queries
    visible = (key + tl.arange(0, k.shape[0]))[:, None] <= last[None, :]
    scores = tl.dot(k, tl.trans(q), input_precision=PRECISION) * scale
    probabilities = tl.where(visible, tl.exp(scores - top[None, :]) * unit[None, :], 0.0)
    weights, d_weights = probabilities, tl.dot(v, tl.trans(d_out), input_precision=PRECISION)
    if seed is not None:
        noise = tl.where(tl.trans(keep_mask(seed, stream, key, threshold, k.shape[0])), kept_scale, 0.0)
        weights, d_weights = weights * noise, d_weights * noise
    d_scores = probabilities * (d_weights - along_out[None, :]) * scale
    return weights.to(k.dtype), d_scores.to(k.dtype)


@triton.jit(do_not_specialize=_RUNTIME, do_not_specialize_on_alignment=["units"])
def _attend_backward(
    q_view: tl.tuple,
    k_view: tl.tuple,
    v_view: tl.tuple,
    out_view: tl.tuple,
    d_out_view: tl.tuple,
    d_q_view: tl.tuple,
    d_k_view: tl.tuple,
    d_v_view: tl.tuple,
    highs: tl.tensor,
    units: tl.tensor,
    edges: tl.tensor,
    fill: tl.tensor,
    seed: tl.tensor,
    segments: int,
    rows: int,
    scale: float,
    threshold: int,
    kept_scale: float,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD: tl.constexpr,
    CAUSAL: tl.constexpr,
    PRECISION: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    key_head, split, splits = tl.program_id(0) % (HEADS // GROUP), tl.program_id(1), tl.num_programs(1)
    first_q, first_k, len_q, len_k, live = _segment(edges, tl.program_id(0) // (HEADS // GROUP), segments)
    whole = live & (len_k > 0) & (len_k <= KEYS)
    by_query, blank = (q_view, out_view, d_out_view, highs, units), tl.load(fill)

    for key in tl.range(split * KEYS, len_k, splits * KEYS, disable_licm=True):
        keys = key + tl.arange(0, KEYS)
        k = _load(k_view, first_k + key, key_head, keys < len_k, HEAD, WIDTH)
        v = _load(v_view, first_k + key, key_head, keys < len_k, HEAD, WIDTH)
        d_k, d_v = tl.zeros([KEYS, WIDTH], tl.float32), tl.zeros([KEYS, WIDTH], tl.float32)
        # Earlier queries see none of these keys, but a whole segment still has their d_q to zero.
        earliest = tl.where(whole, 0, tl.maximum(key + len_q - len_k, 0)) if CAUSAL else 0
        for head in range(key_head * GROUP, (key_head + 1) * GROUP):
            stream = tl.cast(head, tl.int64) * rows + first_q
            for start in tl.range(earliest, tl.where(live, len_q, 0), QUERIES, disable_licm=True):
                query = start + tl.arange(0, QUERIES)
                last = _last_key(query, len_q, len_k, CAUSAL)
                queries = _queries(by_query, stream + start, first_q + start, head, last >= 0, HEAD, WIDTH)
                weights, d_scores = _score_gradients(
                    queries, k, v, key, last, stream + query, seed, threshold, scale, kept_scale, PRECISION
                )
                d_v = tl.dot(weights, queries[1], d_v, input_precision=PRECISION)
                d_k = tl.dot(d_scores, queries[0], d_k, input_precision=PRECISION)
                if whole:
                    d_q = tl.dot(tl.trans(d_scores), k, input_precision=PRECISION)
                    _store(d_q_view, first_q + start, head, query < len_q, d_q, HEAD)
        _store(d_k_view, first_k + key, key_head, keys < len_k, d_k + blank, HEAD)
        _store(d_v_view, first_k + key, key_head, keys < len_k, d_v + blank, HEAD)

    len_k = tl.where(live, len_k, 0)
    for head in range(key_head * GROUP, (key_head + 1) * GROUP):
        stream = tl.cast(head, tl.int64) * rows + first_q
        for start in tl.range(
            split * QUERIES, tl.where(whole, 0, len_q), splits * QUERIES, disable_licm=True
        ):
            query = start + tl.arange(0, QUERIES)
            last = _last_key(query, len_q, len_k, CAUSAL)
            queries = _queries(by_query, stream + start, first_q + start, head, last >= 0, HEAD, WIDTH)
            d_q = tl.zeros([QUERIES, WIDTH], tl.float32)
            for key in tl.range(
                0, _seen_keys(start + QUERIES, len_q, len_k, CAUSAL), KEYS, disable_licm=True
            ):
                keys = key + tl.arange(0, KEYS)
                k = _load(k_view, first_k + key, key_head, keys < len_k, HEAD, WIDTH)
                v = _load(v_view, first_k + key, key_head, keys < len_k, HEAD, WIDTH)
                _, d_scores = _score_gradients(
                    queries, k, v, key, last, stream + query, seed, threshold, scale, kept_scale, PRECISION
                )
                d_q = tl.dot(tl.trans(d_scores), k, d_q, input_precision=PRECISION)
            _store(d_q_view, first_q + start, head, query < len_q, d_q + blank, HEAD)


def _launch(kernel: Any, call: AttentionCall, tensors: tuple[Tensor, ...], stats: Tensor) -> None:
    (rows, heads, head_dim), key_heads = tensors[0].shape, tensors[1].shape[1]
    edges, fill = call.layout
    segments, width = checked_layout.segments(call), max(triton.next_power_of_2(head_dim), 16)
    tile = tiles.attention_tile(tensors[0], width, backward=kernel is _attend_backward)
    if kernel is _attend:
        programs, splits = heads, triton.cdiv(call.longest_q, tile.queries)
    else:
        programs, splits = key_heads, triton.cdiv(call.longest_k, tile.keys)
    views = [x if x.stride(2) == 1 and x.stride(0) < _LONGEST_STRIDE else x.contiguous() for x in tensors]
    with torch.cuda.device_of(stats):
        # Segments go on the first axis, the only one that holds more than 65,535.
        kernel[((segments + 1) * programs, max(min(splits, _MOST_SPLITS), 1))](
            *((x, tl.constexpr(x.stride(0)), x.stride(1)) for x in views),
            *(*stats, edges, fill, call.seed, segments, rows),
            *(call.scale, drop_threshold(call.p), keep_scale(call.p)),
            HEADS=heads,
            GROUP=heads // key_heads,
            HEAD=head_dim,
            CAUSAL=call.causal,
            PRECISION="tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee",
            QUERIES=tile.queries,
            KEYS=tile.keys,
            WIDTH=width,
            num_warps=tile.warps,
            num_stages=tile.stages,
            maxnreg=tile.registers,
        )


def attention_forward(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = call.split(call.projections)
    if q.shape[2] > _WIDEST_HEAD:
        raise ValueError(f"the Triton back end takes a head_dim of up to {_WIDEST_HEAD}; got {q.shape[2]}")
    if flash.suits(call, q, k, v):
        return flash.forward(call, q, k, v)
    out, stats = q.new_empty(q.shape), q.new_empty(2, call.heads, len(q), dtype=torch.float32)
    _launch(_attend, call, (q, k, v, out), stats)
    return out, stats, call.no_draws()


def attention_backward(
    call: AttentionCall, d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor
) -> list[Tensor]:
    q, k, v = call.split(call.projections)
    if flash.suits(call, q, k, v):
        return flash.backward(call, q, k, v, d_out, out, stats, draws)
    gradients = [x.new_empty(x.shape) for x in call.projections]
    _launch(_attend_backward, call, (q, k, v, out, d_out, *call.split(gradients)), stats)
    return gradients
