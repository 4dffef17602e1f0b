"""Items of many lengths into few rows of one capacity, each row a random mix.

1. Deal: cut the shuffled items into the fewest rows that could hold them. Each is off by about an item.
2. Trade: rows swap items until none is too long. On sentences, nearly every row ends exactly full.
3. Refit: what still overflows is placed by best-fit decreasing. If that costs rows, more of each row is
   refitted, and at last all of it, which is plain best-fit decreasing.
"""

import heapq
import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

_TRADES = 64
_SPARE = 2000  # the mix may cost one row in so many
_FEW = 512  # values that are sorted sooner than narrowed
_MOST_TOKENS = 2**62  # running sums must stay within int64


@dataclass(frozen=True, eq=False, repr=False)
class Rows(Sequence[list[int]]):
    """A read-only list of lists of indices. Kept flat, since building the lists takes longer than packing."""

    _items: np.ndarray
    _starts: np.ndarray
    _stops: np.ndarray

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> list[int]: ...
    @overload
    def __getitem__(self, index: slice) -> list[list[int]]: ...
    def __getitem__(self, index: int | slice) -> list[int] | list[list[int]]:
        if isinstance(index, slice):
            return list(Rows(self._items, self._starts[index], self._stops[index]))
        index = operator.index(index)
        return self._items[self._starts[index] : self._stops[index]].tolist()

    def __iter__(self) -> Iterator[list[int]]:
        for start, stop in zip(self._starts.tolist(), self._stops.tolist(), strict=True):
            yield self._items[start:stop].tolist()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Rows | list):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __repr__(self) -> str:
        return (
            repr(list(self)) if len(self._items) <= 100 else f"<{len(self)} rows of {len(self._items)} items>"
        )


def pack(lengths: ArrayLike, capacity: int, *, seed: int = 0) -> Rows:
    """Rows of indices into `lengths`: every index once, and no row's lengths sum to more than `capacity`.

    There are at most 0.05% more rows than best-fit decreasing needs, and often fewer. Rows, and the items in
    them, come in a random order that `seed` fixes.
    """
    capacity = _integer("capacity", capacity, least=1)
    rng = np.random.default_rng(_integer("seed", seed, least=0))
    sizes = _checked(lengths, capacity)
    items = rng.permutation(len(sizes))
    if not len(items):
        return Rows(items, items, items)
    sizes = _narrow(sizes).take(items)
    ends = _running_sum(sizes)
    total = int(ends[-1])
    capacity = max(min(capacity, total), 1)
    fewest = max(-(-total // capacity), 1)

    if len(items) < 3 * fewest:  # rows of one or two items have nothing to mix
        rows = _best_fit(sizes, np.zeros(0, np.int64), capacity)
        items, cuts = items[_by_row(rows, rng)], _running_sum(np.bincount(rows))
    else:
        cuts = _deal(ends, fewest)
        if not _trade(items, sizes, cuts, np.diff(ends[cuts]) - capacity, rng):
            items, cuts = _refit(items, sizes, cuts, capacity, fewest, rng)
    order = rng.permutation(len(cuts) - 1)
    return Rows(items, cuts[order], cuts[1:][order])


def _deal(ends: np.ndarray, rows: int) -> np.ndarray:
    """Row r is `cuts[r]:cuts[r + 1]`, cut between the items nearest to an equal share. None is empty."""
    shares = (np.arange(1, rows) * (ends[-1] / rows)).astype(np.int64)
    cuts = ends.searchsorted(shares)
    cuts -= shares - ends[cuts - 1] < ends[cuts] - shares
    cuts = np.concatenate([[0], cuts, [len(ends) - 1]])
    return cuts[np.concatenate([[True], cuts[1:] > cuts[:-1]])]


def _trade(
    items: np.ndarray, sizes: np.ndarray, cuts: np.ndarray, excess: np.ndarray, rng: np.random.Generator
) -> bool:
    """Swaps items in place, and says whether all rows now fit.

    Each row that is not exactly full gives up a random item; then the largest gap gets the largest of them,
    and so on down. No other assignment leaves the rows more even.
    """
    starts, counts = cuts[:-1], np.diff(cuts)
    for _ in range(_TRADES):
        if excess.max() <= 0:
            return True
        uneven = (excess != 0).nonzero()[0]
        starts, counts, excess = starts[uneven], counts[uneven], excess[uneven]
        places = starts + (rng.random(len(starts)) * counts).astype(np.int64)
        given = sizes[places]
        gaps = given - excess
        sources = np.empty_like(places)
        sources[_ranking(gaps)] = places[_ranking(given)]
        taken = sizes[sources]
        items[places], sizes[places], excess = items[sources], taken, taken - gaps
    return bool(excess.max() <= 0)


def _refit(
    items: np.ndarray,
    sizes: np.ndarray,
    cuts: np.ndarray,
    capacity: int,
    fewest: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """New items and cuts. Rows keep as many tokens as costs no rows, and best fit places the others."""
    ends, starts = _running_sum(sizes), cuts[:-1]

    def keeping(tokens: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Each new row's count; where each old row now stops; the places after those, and their rows."""
        stops = np.minimum(ends.searchsorted(ends[starts] + tokens, "right") - 1, cuts[1:])
        lost = cuts[1:] - stops
        moved = np.repeat(cuts[1:] - lost.cumsum(), lost) + np.arange(lost.sum())
        rows = _best_fit(sizes[moved], capacity - (ends[stops] - ends[starts]), capacity)
        counts = np.bincount(rows, minlength=len(starts))
        counts[: len(starts)] += stops - starts
        return counts[counts > 0], stops, moved, rows

    counts, stops, moved, rows = keeping(capacity)
    if len(counts) > fewest + fewest // _SPARE:
        plain = keeping(0)
        enough = len(plain[0]) + len(plain[0]) // _SPARE
        for tokens in (capacity * 15 // 16, capacity * 3 // 4, capacity // 2, 0):
            if len(counts) > enough:
                counts, stops, moved, rows = keeping(tokens) if tokens else plain

    # Moved items go after what their row kept, and new rows after all.
    by_row = _by_row(rows, rng)
    places = np.append(stops, len(items))[np.minimum(rows[by_row], len(stops))]
    places -= moved.searchsorted(places)
    return np.insert(np.delete(items, moved), places, items[moved[by_row]]), _running_sum(counts)


def _best_fit(sizes: np.ndarray, gaps: np.ndarray, capacity: int) -> np.ndarray:
    """Each item's row: longest first, into the least of `gaps` that holds it, or else a new row after them.

    Items of one size and rows of one gap go together, so the loop runs over kinds, not over items.
    """
    rows_with = defaultdict(list)
    usable = np.flatnonzero(gaps >= sizes.min())
    for row, gap in zip(usable.tolist(), gaps[usable].tolist(), strict=True):
        rows_with[gap].append(row)
    # Sizes only fall, so a gap that fits once fits for good, and the least one is on top of a stack.
    fitting: list[int] = []
    waiting = sorted(-gap for gap in rows_with)  # a heap, the largest gap first
    opened, chosen, repeats = len(gaps), [], []
    kinds, counts = np.unique(sizes, return_counts=True)
    for size, left in zip(kinds[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            while waiting and -waiting[0] >= size:
                fitting.append(-heapq.heappop(waiting))
            gap = fitting[-1] if fitting else capacity
            each = min(gap // size, left) if size else left
            if fitting:
                rows = rows_with[gap][-(left // each) :]
                del rows_with[gap][-len(rows) :]
                if not rows_with[gap]:
                    del rows_with[fitting.pop()]
            else:
                rows = list(range(opened, opened + left // each))
                opened += len(rows)
            gap -= each * size
            if gap not in rows_with:
                heapq.heappush(waiting, -gap)
            rows_with[gap] += rows
            chosen += rows
            repeats += [each] * len(rows)
            left -= each * len(rows)
    placed = np.empty(len(sizes), np.int64)
    placed[_ranking(sizes)[::-1]] = np.repeat(chosen, repeats)
    return placed


def _by_row(rows: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Sorts by row, with ties in a new random order: best fit ties an item's old place to its length."""
    shuffled = rng.permutation(len(rows))
    return shuffled[_ranking(rows[shuffled])]


def _running_sum(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(values) + 1, np.int64)
    sums[1:] = values  # cumsum is several times slower when it must also convert
    return sums.cumsum(out=sums)


def _narrow(values: np.ndarray) -> np.ndarray:
    """Narrow integers stay in the cache, and numpy sorts those of up to 16 bits in linear time."""
    most = values.max()
    return values.astype(np.min_scalar_type(most) if most < 2**32 else np.int64)


def _ranking(values: np.ndarray) -> np.ndarray:
    """Stable, since the order of ties would otherwise differ between processors."""
    return (values if len(values) < _FEW else _narrow(values - values.min())).argsort(kind="stable")


def _integer(name: str, value: Any, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer; got {value!r}")
    if number < least:
        raise ValueError(f"{name} must be at least {least}; got {number}")
    return number


def _checked(lengths: Any, capacity: int) -> np.ndarray:
    if hasattr(lengths, "detach"):  # a tensor, on any device
        lengths = lengths.detach().cpu()
    try:
        sizes = np.asarray(lengths)
    except (TypeError, ValueError) as error:
        raise ValueError(f"lengths must be a flat sequence of integers, one for each item: {error}") from None
    if sizes.ndim == 0:
        raise TypeError(f"lengths must be a sequence, an array or a tensor; got {type(lengths).__name__}")
    if sizes.ndim > 1:
        raise ValueError(f"lengths must have one dimension; got shape {list(sizes.shape)}")
    if not len(sizes):
        return sizes
    if sizes.dtype.kind not in "iu":
        raise TypeError(f"lengths must hold integers of at most 64 bits; got {sizes.dtype}")
    if sizes.min() < 0:
        index = int(np.argmax(sizes < 0))
        raise ValueError(f"lengths must not be negative; item {index} has length {sizes[index]}")
    longest = int(sizes.max())
    if longest > capacity:
        over = np.flatnonzero(sizes > capacity)
        raise ValueError(
            f"item {over[0]} has length {sizes[over[0]]}, more than the capacity of {capacity} "
            f"({len(over)} of {len(sizes)} too long): split or drop those, or raise the capacity to {longest}"
        )
    if longest * len(sizes) >= _MOST_TOKENS and (total := sum(sizes.tolist())) >= _MOST_TOKENS:
        raise ValueError(f"lengths must sum to less than 2**62; got {total}")
    return sizes
