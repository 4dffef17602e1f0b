"""Every metric here is a function of sums over lines, and so one significance test serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

Lines = Sequence[str]

TRIALS = 10_000
_DRAWS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class Tally:
    """What a metric counted in several translations of one test set."""

    statistics: np.ndarray  # [translations, lines, columns], float64
    score: Callable[[list[float]], float]  # of the columns' sums
    signature: str  # the settings, to be quoted with a score

    def corpus_score(self, translation: int) -> float:
        return self.score(self.statistics[translation].sum(axis=0).tolist())

    def line_scores(self, translation: int) -> np.ndarray:
        return np.array([self.score(line) for line in self.statistics[translation].tolist()])

    def p_value(self, ours: Sequence[int], theirs: Sequence[int]) -> float:
        """Paired approximate randomisation, two-sided, between two systems, each a list of translations.

        A trial swaps each line between the systems, or not, with all its seeds. A trial that ties with the
        real difference counts, so systems that are the same, or differ in one line, get 1.
        """
        # Each side weighs the same, and counts stay whole numbers.
        a = self.statistics[list(ours)].sum(axis=0) * len(theirs)
        b = self.statistics[list(theirs)].sum(axis=0) * len(ours)
        changes = (a - b)[(a != b).any(axis=1)]
        if len(changes) <= 1:
            return 1.0
        a, b = a.sum(axis=0), b.sum(axis=0)
        real = abs(self.score(a.tolist()) - self.score(b.tolist()))
        random, block, as_large = np.random.default_rng(0), max(_DRAWS_AT_ONCE // len(changes), 1), 0
        for done in range(0, TRIALS, block):
            moved = random.integers(2, size=(min(block, TRIALS - done), len(changes)), dtype=bool) @ changes
            for x, y in zip((a - moved).tolist(), (b + moved).tolist(), strict=True):
                as_large += abs(self.score(x) - self.score(y)) >= real - 1e-9  # a tie, but for rounding
        return (as_large + 1) / (TRIALS + 1)


def mean_tally(values: np.ndarray, signature: str) -> Tally:
    """For a metric that is the mean of `values[translation, line]` over the lines."""
    statistics = np.stack([values, np.ones_like(values)], axis=-1, dtype=np.float64)
    return Tally(statistics, lambda sums: sums[0] / sums[1], signature)


def distinct_lines(translations: Sequence[Lines]) -> tuple[list[tuple[int, str]], np.ndarray]:
    """Each `(line number, text)` once, and where each `[translation, line]` is among them."""
    places: dict[tuple[int, str], int] = {}
    where = [[places.setdefault(item, len(places)) for item in enumerate(lines)] for lines in translations]
    return list(places), np.array(where)
