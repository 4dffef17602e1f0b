"""Which pairs are kept, and the account of those that are not."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

LONGEST_SENTENCE = 1024  # tokens, unless the filter says otherwise
_LONGEST_TOKEN = 100  # characters, on average over a sentence


@dataclass(frozen=True)
class Filter:
    """Which pairs to keep. The defaults drop only what cannot be trained on.

    `max_length` counts every token that the model sees; the other two count those of the text alone.
    By default it is `LONGEST_SENTENCE` for pairs, and plain text has no limit.
    """

    min_length: int = 1
    max_length: int | None = None
    max_ratio: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.min_length <= (math.inf if self.max_length is None else self.max_length):
            raise ValueError(
                f"expected 1 <= min length <= max length, got {self.min_length}, {self.max_length}"
            )
        if self.max_ratio is not None and not self.max_ratio >= 1:
            raise ValueError(f"the largest length ratio must be at least 1, got {self.max_ratio}")

    def most_tokens(self, sides: int) -> float:
        return self.max_length or (LONGEST_SENTENCE if sides == 2 else math.inf)

    def most_characters(self, sides: int) -> float:
        """A longer text is taken to have too many tokens, without the memory that counting them needs."""
        return _LONGEST_TOKEN * max(self.most_tokens(sides), LONGEST_SENTENCE)

    def objections(self, lengths: np.ndarray, framing: Sequence[int]) -> dict[str, np.ndarray]:
        """For each reason, the pairs that it applies to. `lengths`, [sides, pairs], are the texts' own."""
        paired, short, long = len(lengths) == 2, lengths.min(0), lengths.max(0)
        limit = self.most_tokens(len(lengths))
        objections = {
            "with an empty side" if paired else "empty": short == 0,
            f"over {limit} tokens": (lengths.T + framing).max(1) > limit,
            f"under {self.min_length} tokens": short < self.min_length,
        }
        if self.max_ratio is not None:
            objections[f"with a length ratio over {self.max_ratio:g}"] = long / short.clip(1) > self.max_ratio
        return objections


@dataclass(frozen=True)
class Drops:
    counts: Counter[str] = field(default_factory=Counter)  # by reason; a pair counts under its first
    first: dict[str, str] = field(default_factory=dict)  # where each reason was first met

    def apply(
        self, objections: dict[str, np.ndarray], files: Sequence[str], lines: Sequence[int]
    ) -> np.ndarray:
        """Record a chunk's objections, and return the places of the pairs that meet none."""
        kept = np.ones(len(lines), bool)
        for reason, objected in objections.items():
            if len(places := np.flatnonzero(kept & objected)):
                self.counts[reason] += len(places)
                self.first.setdefault(reason, f"{files[places[0]]}, line {lines[places[0]]}")
                kept[places] = False
        return np.flatnonzero(kept)

    def reasons(self) -> list[str]:
        return [
            f"dropped {count:,} {reason} ({'first: ' * (count > 1)}{self.first[reason]})"
            for reason, count in self.counts.most_common()
        ]
