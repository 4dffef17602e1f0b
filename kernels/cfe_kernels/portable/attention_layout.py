"""Segments sorted into padded buckets of similar length, where each place is a *slot*."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 128  # queries whose scores are held at once; a segment with more queries and keys is long
_LANES = 8  # products and softmax are slower on rows that end within a vector


class _Limits(NamedTuple):
    """On a bucket. Scores are counted for one head."""

    padding: int  # the scores that cost as much as starting another bucket
    scores: int  # of a tile
    slots: int  # of the queries and the keys together


_IN_CACHE, _FEW_LAUNCHES = _Limits(1 << 11, 1 << 16, 1 << 12), _Limits(1 << 16, 1 << 17, 1 << 17)


class Bucket(NamedTuple):
    """Its part of a layout. Each tensor is [segments, 1, slots]."""

    # Its first query and key, if it is one long segment with a mask that SDPA has.
    first: tuple[int, int] | None
    reads: Tensor
    writes: Tensor
    visible: Tensor
    key_reads: Tensor
    key_writes: Tensor


class Layout(NamedTuple):
    # [buckets, 5] on the CPU: segments; query slots and key slots of each; `Bucket.first`, or −1.
    table: Tensor
    # [2, slots]: the row that each slot reads, and the one that it writes. Padding writes a spare, last row.
    queries: Tensor
    keys: Tensor
    visible: Tensor  # how many keys each query slot sees, in float32; 0 for padding
    blank_queries: Tensor  # the rows that no slot writes
    blank_keys: Tensor

    def buckets(self) -> Iterator[Bucket]:
        table = self.table.tolist()
        q_sizes, k_sizes = ([row[0] * row[side] for row in table] for side in (1, 2))
        by_query = (x.split_with_sizes(q_sizes) for x in (*self.queries.unbind(), self.visible))
        by_key = (x.split_with_sizes(k_sizes) for x in self.keys.unbind())
        for (segments, _, _, first_q, first_k), *parts in zip(table, *by_query, *by_key, strict=True):
            yield Bucket(
                (first_q, first_k) if first_q >= 0 else None, *(x.view(segments, 1, -1) for x in parts)
            )

    def finish(self, results: list[Tensor], parts: Sequence[Tensor]) -> list[Tensor]:
        """Zeroes the blank rows in `parts`, the views of q, k and v in `results`, and cuts the spare row."""
        for x, blank in zip(parts, (self.blank_queries, self.blank_keys, self.blank_keys), strict=False):
            x.index_fill_(0, blank, 0)
        # Not by slicing, since autograd forbids changing such a view in place.
        return [x.resize_(x.shape[0] - 1, *x.shape[1:]) for x in results]


def with_spare_row(like: Tensor, shape: Sequence[int]) -> Tensor:
    """Room for results that `write_rows` fills and `Layout.finish` completes."""
    return like.new_empty(shape[0] + 1, *shape[1:])


def write_rows(room: Tensor, rows: Tensor, values: Tensor) -> None:
    if room.is_cpu and room.shape[-1] * room.itemsize % 16 == 0:
        # `index_copy_` moves one element at a time, so it gets the widest.
        room, values = room.view(torch.complex128), values.view(torch.complex128)
    room.index_copy_(0, rows, values)


def has_static_layout() -> bool:
    """Whether the shapes in a layout, and the work that follows, are the same for any offsets."""
    return False


def attention_layout(
    offsets: tuple[Tensor, Tensor],
    rows: tuple[int, int],
    longest: tuple[int, int],
    causal: bool,
    device: torch.device,
) -> list[Tensor]:
    """All that follows from the offsets, on `device`. Each pair is for the queries and the keys.

    Offsets on the CPU never stall a device. Bad ones raise here; other back ends may give NaN instead.
    """
    edges = np.array(list(map(_checked, "qk", offsets, rows, longest)))
    lengths = edges[:, 1:] - edges[:, :-1]  # [2, segments], as are the starts
    if causal:
        lengths[0] = lengths.min(0)  # the mask aligns bottom-right: earlier queries have no key
    starts, shorter = np.array([edges[0, 1:] - lengths[0], edges[1, :-1]]), lengths.min(0)
    is_long = (shorter > TILE) & ((lengths[0] == lengths[1]) | (not causal))
    long, others = is_long.nonzero()[0], ((shorter > 0) & ~is_long).nonzero()[0]

    padded = np.where(lengths > _LANES // 2, -(-lengths // _LANES) * _LANES, lengths)
    others = others[np.lexsort(-padded[:, others])]
    similar = _buckets(padded[:, others], _IN_CACHE if device.type == "cpu" else _FEW_LAUNCHES)
    table = [(*bucket, -1, -1) for bucket in similar] + [(1, *lengths[:, i], *starts[:, i]) for i in long]
    buckets, order = np.array(table, np.int64).reshape(-1, 5), np.concatenate([others, long])

    starts, lengths, slots = starts[:, order], lengths[:, order], buckets[:, 1:3].T.repeat(buckets[:, 0], 1)
    (queries, blank_queries), (keys, blank_keys) = map(_slots, starts, lengths, slots, rows)
    visible = lengths[1].repeat(slots[0])
    if causal:
        visible -= (starts[0] + lengths[0] - 1).repeat(slots[0]) - queries[0]
    visible = (visible * (queries[1] < rows[0])).astype(np.float32)
    indices = queries, keys, visible, blank_queries, blank_keys
    return [torch.from_numpy(buckets), *(torch.from_numpy(x).to(device, non_blocking=True) for x in indices)]


def _checked(side: str, offsets: Tensor, rows: int, longest: int) -> np.ndarray:
    name, edges = f"cu_seqlens_{side}", offsets.cpu().long().numpy()
    lengths = edges[1:] - edges[:-1]
    if edges[0] != 0 or edges[-1] > rows:
        raise ValueError(f"{name} must run from 0 to at most {rows}; got {edges[0]} to {edges[-1]}")
    if (falls := edges[1:] < edges[:-1]).any():
        raise ValueError(f"{name} must not decrease; it does after index {falls.argmax()}")
    if (lengths > longest).any():
        raise ValueError(f"max_seqlen_{side} is {longest}, but {name} has a segment of {lengths.max()}")
    return edges


def _buckets(lengths: np.ndarray, limits: _Limits) -> Iterator[tuple[int, int, int]]:
    """Cuts [2, segments] lengths, the most keys first, into buckets: segments, query slots and key slots."""
    groups: list[tuple[int, int, int]] = []
    for (q, k), run in itertools.groupby(zip(*lengths.tolist(), strict=True)):
        count = len(list(run))
        if groups:
            before, most_q, most_k = groups[-1]
            joined = before + count, max(most_q, q), most_k
            if math.prod(joined) - math.prod(groups[-1]) - count * q * k <= limits.padding:
                groups[-1] = joined
                continue
        groups.append((count, q, k))
    for count, q, k in groups:
        most = max(min(limits.scores // (min(q, TILE) * k), limits.slots // (q + k)), 1)
        parts = -(-count // most)
        yield from (((count + part) // parts, q, k) for part in range(parts))


def _slots(
    starts: np.ndarray, lengths: np.ndarray, slots: np.ndarray, rows: int
) -> tuple[np.ndarray, np.ndarray]:
    """For the queries or for the keys: the rows that the slots read and write, and the rows left blank."""
    own = np.arange(slots.sum()) + (starts + slots - slots.cumsum()).repeat(slots)
    # Padding repeats the segment's own last row, so a NaN never crosses to another segment.
    reads = np.minimum(own, (starts + lengths - 1).repeat(slots))
    blank = np.ones(rows, bool)
    blank[reads] = False
    return np.array([reads, np.where(own == reads, own, rows)]), blank.nonzero()[0]
