"""Comparing systems, each with the translations of one or more seeds."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cfe_core.evaluate import COMET_MODEL
from cfe_core.evaluate.metrics import Overlap, check_lines
from cfe_core.evaluate.results import Counts, Row, Score
from cfe_core.evaluate.tally import Lines, Tally

if TYPE_CHECKING:
    import torch

    from cfe_core.teacher.language_model import Teacher

EQUAL_WITHIN = 0.001  # the CFE paper's, for a sentence's NLL

Judge = Callable[[Sequence[Lines]], dict[str, Tally]]


@dataclass(frozen=True)
class Metrics:
    """What to measure. BLEU and chrF always are, and each other metric if its program or model is given."""

    target_lang: str | None = None
    tokenize: str | None = None  # SacreBLEU's name for BLEU's tokenizer
    meteor: str | Path | None = None  # meteor-1.5.jar
    comet: str | Path | None = None  # the comet-score command
    comet_model: str = COMET_MODEL
    llm: "str | Path | Teacher | None" = None
    dtype: "torch.dtype | None" = None
    device_map: str | None = None

    def judges(
        self, references: Sequence[Lines], sources: Lines | None = None, documents: Lines | None = None
    ) -> list[Judge]:
        """Quick, and refuses whatever is missing: call it as a check before making the translations."""
        check_lines(references, {"source lines": sources, "document names": documents})
        judges: list[Judge] = [Overlap(references, documents, self.target_lang, self.tokenize)]
        # Each is imported only if asked for: the last takes seconds.
        if self.meteor is not None:
            from cfe_core.evaluate.meteor import Meteor

            judges.append(Meteor(self.meteor, references, self.target_lang))
        if self.comet is not None:
            from cfe_core.evaluate.comet import Comet

            judges.append(Comet(self.comet, self.comet_model, references, sources))
        if self.llm is not None:
            from cfe_core.evaluate.fluency import Fluency

            judges.append(Fluency(self.llm, self.dtype, self.device_map))
        return judges


def compare(
    systems: Mapping[str, Sequence[Lines]],
    references: Sequence[Lines],
    metrics: Metrics | None = None,
    *,
    baseline: str | None = None,
    sources: Lines | None = None,
    documents: Lines | None = None,
) -> list[Row]:
    """A row for each of `systems`, which maps a name to the lines of each seed. `baseline` is one of them."""
    _check_systems(systems, references, baseline)
    judges = (metrics or Metrics()).judges(references, sources, documents)
    translations = [lines for seeds in systems.values() for lines in seeds]
    tallies = {metric: tally for judge in judges for metric, tally in judge(translations).items()}
    ends = accumulate(map(len, systems.values()), initial=0)
    places = {name: range(*span) for name, span in zip(systems, pairwise(ends), strict=True)}

    rows = []
    for name, ours in places.items():
        theirs = None if baseline in (None, name) else places[str(baseline)]
        scores = {metric: _score(tally, ours, theirs) for metric, tally in tallies.items()}
        if theirs is None:
            rows.append(Row(name, scores))
        else:
            rows.append(Row(name, scores, baseline, _count(tallies, ours, theirs)))
    return rows


def _check_systems(
    systems: Mapping[str, Sequence[Lines]], references: Sequence[Lines], baseline: str | None
) -> None:
    if not systems:
        raise ValueError("there is nothing to evaluate: expected at least one system")
    if baseline is not None and baseline not in systems:
        raise ValueError(f"the baseline {baseline} is none of the systems: {', '.join(systems)}")
    for name, seeds in systems.items():
        if not seeds or isinstance(seeds[0], str):
            raise ValueError(f"expected a list of lines for each seed of {name}; for one seed, pass [lines]")
        for lines in seeds:
            check_lines(references, {f"hypotheses of {name}": lines})


def _score(tally: Tally, ours: range, theirs: range | None) -> Score:
    seeds = tuple(map(tally.corpus_score, ours))
    if theirs is None:
        return Score(seeds, tally.signature)
    delta = statistics.fmean(seeds) - statistics.fmean(map(tally.corpus_score, theirs))
    return Score(seeds, tally.signature, delta, tally.p_value(ours, theirs))


def _count(tallies: dict[str, Tally], ours: range, theirs: range) -> Counts:
    metric, sign = ("nll", -1) if "nll" in tallies else ("chrf", 1)
    scores = {index: sign * tallies[metric].line_scores(index) for index in (*ours, *theirs)}
    # In order where they can be, so that a reranked seed meets the seed that it came from.
    pairs = zip(ours, theirs, strict=True) if len(ours) == len(theirs) else product(ours, theirs)
    gains = np.array([scores[a] - scores[b] for a, b in pairs])
    outcomes = (gains >= EQUAL_WITHIN, abs(gains) < EQUAL_WITHIN, gains <= -EQUAL_WITHIN)
    return Counts(metric, *(float(lines.sum(axis=1).mean()) for lines in outcomes))
