"""SacreBLEU's BLEU and default chrF, counting the n-grams of many lines at once. The rest is its own."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from cfe_core.evaluate.tally import Lines


class Bleu(BLEU):
    def _extract_reference_info(self, refs: Sequence[str]) -> Any:
        return refs

    def _extract_corpus_statistics(self, hypotheses: Lines, references: object) -> list[list[int]]:
        """For each line: its length, its nearest reference's, each order's matches, and its n-grams."""
        sides = map(self._preprocess_segment, hypotheses), *zip(*self._ref_cache, strict=True)
        texts, numbers = [text.split() for side in sides for text in side], dict[str, int]()
        words = np.array([numbers.setdefault(x, len(numbers)) for text in texts for x in text], np.int64)
        lengths = np.array(list(map(len, texts))).reshape(len(sides), -1)
        nearest = [self._get_closest_ref_len(ours, theirs) for ours, *theirs in lengths.T.tolist()]
        totals, matches = _count(words, lengths, self.max_ngram_order)
        return np.column_stack([lengths[0], nearest, matches, totals[0]]).tolist()


class ChrF(CHRF):
    def _extract_reference_info(self, refs: Sequence[str]) -> Any:
        return refs

    def _extract_corpus_statistics(self, hypotheses: Lines, references: object) -> list[list[int]]:
        """Each line's counts against its best reference."""
        counts = (self._against(hypotheses, lines) for lines in zip(*self._ref_cache, strict=True))
        return [max(line, key=self._compute_f_score) for line in zip(*counts, strict=True)]

    def _against(self, hypotheses: Lines, reference: Lines) -> list[list[int]]:
        """For each line, and in it for each order: its n-grams, the reference's, and the matches."""
        texts = ["".join(text.split()) for text in (*hypotheses, *reference)]
        characters = np.frombuffer("".join(texts).encode("utf-32-le", "surrogatepass"), "<i4")
        lengths = np.array(list(map(len, texts))).reshape(2, -1)
        (ours, theirs), matches = _count(characters, lengths, self.char_order)
        return np.dstack([ours * (theirs > 0), theirs, matches]).reshape(len(hypotheses), -1).tolist()


def _count(symbols: np.ndarray, lengths: np.ndarray, orders: int) -> tuple[np.ndarray, np.ndarray]:
    """The n-grams [sides, lines, orders], and the first side's that another side has too [lines, orders].

    `symbols` are the texts end to end, whose `lengths` are [sides, lines].
    """
    (sides, lines), sizes = lengths.shape, lengths.ravel()
    starts, ends = np.arange(len(symbols)), sizes.cumsum().repeat(sizes)
    side, line = np.divmod(np.arange(len(sizes)).repeat(sizes), lines)
    grams, base = line, symbols.max(initial=0) + 1  # an n-gram's number stands for its line and its symbols
    matches = np.zeros((lines, orders), np.int64)
    for order in range(orders):
        fits = starts + order < ends[starts]
        starts = starts[fits]
        longer = grams[fits] * base + symbols[starts + order]
        _, firsts, grams = np.unique(longer, return_index=True, return_inverse=True)
        seen = np.bincount(side[starts] * len(firsts) + grams, minlength=sides * len(firsts))
        seen = seen.reshape(sides, len(firsts))
        matches[:, order] = np.bincount(line[starts[firsts]], np.minimum(seen[0], seen[1:].max(0)), lines)
    return np.maximum(lengths[..., None] - np.arange(orders), 0), matches
