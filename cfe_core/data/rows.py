"""A corpus as an endless run of rows for a causal model, in a new order each epoch.

Every epoch has as many rows as the first, so a row's number alone says what it holds: a run can begin at any.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np

from cfe_core.data.examples import Bare, Examples
from cfe_core.data.prompts import opening_id
from cfe_core.data.store import Store
from cfe_core.packing import pack

Concat = Literal["isolated", "plain", "none"]


class Piece(NamedTuple):
    """An example, or the part of a text that is in one row."""

    ids: np.ndarray
    given: int  # its first tokens carry no loss; at least one


class Rows(ABC):
    """`count` rows hold an epoch's `tokens`. A row's pieces see each other unless it is `isolated`."""

    count: int
    tokens: int
    longest_segment: int  # or a bound on it

    def __init__(self, concat: Concat, seed: Sequence[int]) -> None:
        self.isolated = concat != "plain"
        # Two, since a step may straddle the end of an epoch.
        self._order = lru_cache(2)(lambda epoch: self._shuffle(np.random.default_rng([*seed, epoch])))

    @abstractmethod
    def pieces(self, row: int) -> list[Piece]: ...

    @abstractmethod
    def labels_in(self, row: int) -> int:
        """Counted without reading a token."""

    @abstractmethod
    def _shuffle(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]: ...


class PairRows(Rows):
    """Whole examples. Those longer than a row are left out, and counted in `dropped`."""

    def __init__(
        self, examples: Sequence[Examples], row_length: int, concat: Concat, seed: Sequence[int]
    ) -> None:
        super().__init__(concat, seed)
        self.examples = examples
        lengths = np.concatenate([x.lengths for x in examples])
        self._labels = np.concatenate([x.labels for x in examples])
        self._kept = np.flatnonzero(lengths <= row_length)
        self._lengths = lengths[self._kept]
        self.kept, self.dropped = len(self._kept), len(lengths) - len(self._kept)
        self.longest = int(lengths.max())
        self.longest_target = int(self._labels[self._kept].max(initial=0))
        first_seed = int(np.random.default_rng(seed).integers(2**62))
        self._packed = None if concat == "none" else pack(self._lengths, row_length, seed=first_seed)
        self.count = self.kept if self._packed is None else len(self._packed)
        self.tokens = int(self._lengths.sum())
        self.longest_segment = int(self._lengths.max(initial=0)) if self.isolated else row_length

    def pieces(self, row: int) -> list[Piece]:
        pieces = []
        for member in self._members(row).tolist():
            direction, index = divmod(member, len(self.examples[0].labels))
            ids = self.examples[direction].ids(index)
            pieces.append(Piece(ids, len(ids) - int(self._labels[member])))
        return pieces

    def labels_in(self, row: int) -> int:
        return int(self._labels[self._members(row)].sum())

    def _members(self, row: int) -> np.ndarray:
        epoch, row = divmod(row, self.count)
        rows, examples = self._order(epoch)
        return examples[[rows[row]] if self._packed is None else self._packed[rows[row]]]

    def _shuffle(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """The order of the rows, and who takes each place in them: a random example of the place's length.

        Packing afresh could change the number of rows, and finding an epoch would mean packing all before it.
        """
        lengths = self._lengths.astype(np.min_scalar_type(self.longest))  # numpy sorts those in linear time
        shuffled, examples = generator.permutation(self.kept), np.empty_like(self._kept)
        examples[lengths.argsort(kind="stable")] = self._kept[
            shuffled[lengths[shuffled].argsort(kind="stable")]
        ]
        return generator.permutation(self.count), examples


class TextRows(Rows):
    """The texts in one stream, each as `opening token, text, end token`, cut wherever a row is full.

    A row begins with the last token of the one before, so that a cut costs no prediction.
    """

    def __init__(self, store: Store, row_length: int, concat: Concat, seed: Sequence[int]) -> None:
        super().__init__(concat, seed)
        vocabulary = store.vocabulary
        self._texts = Bare(store.target, vocabulary.target)
        self._frame = np.array([opening_id(vocabulary.tokenizer), vocabulary.eos_id])
        self._lengths = store.target.lengths - vocabulary.target.framing + 2
        self._stride = row_length - 1
        self.tokens = int(self._lengths.sum())
        self.longest_segment = min(int(self._lengths.max()), row_length) if self.isolated else row_length
        self.count = -(-(self.tokens - 1) // self._stride)

    def pieces(self, row: int) -> list[Piece]:
        pieces = []
        for text, start, stop in zip(*(x.tolist() for x in self._cuts(row)), strict=True):
            body = self._texts[text]
            opening, end = self._frame[: int(start == 0)], self._frame[1 : 1 + (stop == len(body) + 2)]
            pieces.append(Piece(np.concatenate([opening, body[max(start - 1, 0) : stop - 1], end]), 1))
        return pieces

    def labels_in(self, row: int) -> int:
        _, starts, stops = self._cuts(row)
        return int((stops - starts - 1).sum())

    def _cuts(self, row: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The row's texts, and where in each of them its part starts and stops."""
        epoch, row = divmod(row, self.count)
        order, ends = self._order(epoch)
        start, stop = row * self._stride, min((row + 1) * self._stride + 1, self.tokens)
        within = slice(ends.searchsorted(start, "right"), ends.searchsorted(stop) + 1)
        lengths = self._lengths[order[within]]
        begins = ends[within] - lengths
        return order[within], np.maximum(start - begins, 0), np.minimum(stop - begins, lengths)

    def _shuffle(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        order = generator.permutation(len(self._lengths))
        return order, self._lengths[order].cumsum()
