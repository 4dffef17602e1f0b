"""SacreBLEU's chrF with its default settings, counting the n-grams of many lines at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import CHRF

from cfe_core.evaluate.tally import Lines

_CHARACTERS = 0x110000


class ChrF(CHRF):
    def _extract_reference_info(self, refs: Sequence[str]) -> Any:
        return refs

    def _extract_corpus_statistics(self, hypotheses: Lines, references: object) -> list[list[int]]:
        """Each line's counts against its best reference."""
        counts = (_counts(hypotheses, lines, self.char_order) for lines in zip(*self._ref_cache, strict=True))
        return [max(line, key=self._compute_f_score) for line in zip(*counts, strict=True)]


def _counts(hypotheses: Lines, references: Lines, orders: int) -> list[list[int]]:
    """For each line, and in it for each order: the hypothesis's n-grams, the reference's, and the shared."""
    texts, lines = ["".join(text.split()) for text in (*hypotheses, *references)], len(hypotheses)
    characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<u4")
    lengths = np.array(list(map(len, texts)))
    starts, ends = np.arange(len(characters)), lengths.cumsum().repeat(lengths)
    side, line = np.divmod(np.arange(len(texts)).repeat(lengths), lines)
    grams, columns = line, []  # an n-gram's number stands for its line and its characters
    for order in range(orders):
        fits = starts + order < ends[starts]
        starts, grams = starts[fits], grams[fits] * _CHARACTERS
        _, firsts, grams = np.unique(
            grams + characters[starts + order], return_index=True, return_inverse=True
        )
        occurrences = np.bincount(2 * grams + side[starts], minlength=2 * len(firsts))
        shared = np.bincount(line[starts[firsts]], np.minimum(occurrences[::2], occurrences[1::2]), lines)
        ours, theirs = np.maximum(lengths - order, 0).reshape(2, lines)
        columns += [ours * (theirs > 0), theirs, shared]
    return np.array(columns, np.int64).T.tolist()
