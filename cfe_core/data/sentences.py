"""Rows of unequal length in two flat arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Self

import numpy as np


@dataclass(frozen=True, eq=False)
class Sentences:
    """Sentences laid end to end: number `i` is `tokens[offsets[i] : offsets[i + 1]]`."""

    tokens: np.ndarray
    offsets: np.ndarray

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]]) -> Self:
        return cls(np.fromiter(chain.from_iterable(rows), np.int32), offsets_of(list(map(len, rows))))

    @classmethod
    def of_texts(cls, texts: Sequence[str]) -> Self:
        """The tokens are bytes of UTF-8."""
        rows = list(map(str.encode, texts))
        return cls(np.frombuffer(b"".join(rows), np.uint8), offsets_of(list(map(len, rows))))

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.tokens[self.span(index)]

    def __add__(self, other: Self) -> Self:
        offsets = np.concatenate([self.offsets, other.offsets[1:] + self.offsets[-1]])
        return type(self)(np.concatenate([self.tokens, other.tokens]), offsets)

    def span(self, index: int) -> slice:
        """Where a sentence lies in `tokens`, and in any array aligned with them."""
        index = range(len(self))[index]
        return slice(int(self.offsets[index]), int(self.offsets[index + 1]))

    def take(self, indices: np.ndarray) -> Self:
        starts = self.offsets[indices]
        lengths = self.offsets[1:][indices] - starts
        offsets = offsets_of(lengths)
        places = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        return type(self)(self.tokens[places], offsets)

    def framed(self, prefix: Sequence[int], suffix: Sequence[int]) -> Self:
        """With these tokens before and after each sentence."""
        ends = np.column_stack([self.offsets[:-1], self.offsets[1:]]).repeat([len(prefix), len(suffix)], 1)
        tokens = np.insert(self.tokens, ends.ravel(), np.tile([*prefix, *suffix], len(self)))
        return type(self)(tokens, self.offsets + ends.shape[1] * np.arange(len(self) + 1))


def offsets_of(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets
