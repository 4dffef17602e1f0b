"""Segments sorted into padded buckets of similar length, where each place is a *slot*."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

TILE = 128  # queries whose scores are held at once; a segment with more queries and keys is long
_STEP = 16  # sentences share a bucket when their lengths round up to one multiple of this
_LANES = 8  # products and softmax are slower on rows that end within a vector
_BUCKET_SCORES = 1 << 16  # for each head and tile; larger buckets are split


class Layout(NamedTuple):
    # [buckets, 5] on the CPU: segments; query slots and key slots of each; the first query and key.
    # The last two are −1 unless the bucket is one long segment with a mask that SDPA has. Those come last.
    buckets: Tensor
    q_rows: Tensor  # the row that each query slot reads
    k_rows: Tensor
    visible: Tensor  # how many keys each query slot sees; 0 for padding
    # [3, rows]: the first slot of each row's segment, that segment's slots, and the row's place among them.
    # A row that gives zeros is past the last slot.
    q_places: Tensor
    k_places: Tensor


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
    q_edges, k_edges = map(_checked, "qk", offsets, rows, longest)
    q_len, k_len = np.diff(q_edges), np.diff(k_edges)
    if causal:
        q_len = np.minimum(q_len, k_len)  # the mask aligns bottom-right: earlier queries have no key
    q_start, k_start = q_edges[1:] - q_len, k_edges[:-1]
    long = (np.minimum(q_len, k_len) > TILE) & ((q_len == k_len) | (not causal))

    groups = [*_similar(q_len * ~long, k_len), *np.flatnonzero(long)[:, None]]
    queries, keys = _Side(q_start, q_len, rows[0]), _Side(k_start, k_len, rows[1])
    buckets, visible = [], [np.empty(0, np.int64)]
    for members in groups:
        first, lq, lk = members[0], q_len[members, None], k_len[members, None]
        slots = [side.add(members, 1 if long[first] else _LANES) for side in (queries, keys)]
        buckets.append(
            (len(members), *slots, *((q_start[first], k_start[first]) if long[first] else (-1, -1)))
        )
        i = np.arange(slots[0])
        visible.append((i < lq) * (i + 1 + lk - lq if causal else lk))
    indices = [np.concatenate(x, axis=None) for x in (queries.reads, keys.reads, visible)]
    indices += [queries.places, keys.places]
    return [torch.tensor(buckets), *(torch.from_numpy(x).to(device, non_blocking=True) for x in indices)]


def _checked(side: str, offsets: Tensor, rows: int, longest: int) -> np.ndarray:
    name, edges = f"cu_seqlens_{side}", offsets.cpu().long().numpy()
    lengths = np.diff(edges)
    if edges[0] != 0 or edges[-1] > rows:
        raise ValueError(f"{name} must run from 0 to at most {rows}; got {edges[0]} to {edges[-1]}")
    if (falls := edges[1:] < edges[:-1]).any():
        raise ValueError(f"{name} must not decrease; it does after index {falls.argmax()}")
    if (lengths > longest).any():
        raise ValueError(f"max_seqlen_{side} is {longest}, but {name} has a segment of {lengths.max()}")
    return edges


def _similar(q_len: np.ndarray, k_len: np.ndarray) -> Iterator[np.ndarray]:
    longer = np.maximum(q_len, k_len)
    # Past a tile, segments go by the half octaves of both lengths, which may be very unequal.
    q_size, k_size = (np.ceil(2 * np.log2(np.maximum(x, 1))) for x in (q_len, k_len))
    kind = np.where(longer <= TILE, -longer // _STEP, q_size * 128 + k_size)
    live = (q_len > 0) & (k_len > 0)
    for value in np.unique(kind[live]):
        members = np.flatnonzero(live & (kind == value))
        members = members[longer[members].argsort(kind="stable")]
        scores = len(members) * min(q_len[members].max(), TILE) * k_len[members].max()
        yield from np.array_split(members, min(-(-scores // _BUCKET_SCORES), len(members)))


class _Side:
    """Hands out the slots of the queries, or of the keys."""

    def __init__(self, starts: np.ndarray, lengths: np.ndarray, rows: int) -> None:
        self._starts, self._lengths, self._used = starts, lengths, 0
        self.reads: list[np.ndarray] = [np.empty(0, np.int64)]
        self.places = np.zeros((3, rows), np.int64)
        self.places[0] = 1 << 40

    def add(self, members: np.ndarray, multiple: int) -> int:
        """Adds a bucket, and returns the slots of each of its segments."""
        lengths = self._lengths[members, None]
        slots = -(-int(lengths.max()) // multiple) * multiple
        # Padding repeats the segment's own last row, so a NaN never crosses to another segment.
        place = np.minimum(np.arange(slots), lengths - 1)
        reads = self._starts[members, None] + place
        self.places[0, reads] = self._used + slots * np.arange(len(members))[:, None]
        self.places[1, reads], self.places[2, reads] = slots, place
        self.reads.append(reads)
        self._used += reads.size
        return slots
