"""A system's results, and the line of JSON that holds them."""

import json
import math
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from cfe_core.data.corpus import name_of, read_lines

# Each metric's key, its heading and its decimals, in the order of a table's columns.
METRICS = {
    "bleu": ("BLEU", 2),
    "d_bleu": ("d-BLEU", 2),
    "chrf": ("chrF", 2),
    "meteor": ("METEOR", 2),
    "comet": ("COMET", 2),
    "nll": ("NLL", 3),
    "perplexity": ("perplexity", 1),
}


def standard_error(values: Sequence[float]) -> float | None:
    """Of their mean. One value has none."""
    return statistics.stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


@dataclass(frozen=True)
class Score:
    seeds: tuple[float, ...]  # the corpus score of each
    signature: str
    delta: float | None = None  # the mean, less the baseline's
    p: float | None = None  # of that difference

    @property
    def mean(self) -> float:
        return statistics.fmean(self.seeds)

    @property
    def error(self) -> float | None:
        return standard_error(self.seeds)


@dataclass(frozen=True)
class Counts:
    """Lines against the baseline's. With several seeds they are means, and need not be whole."""

    counted_by: str  # a metric's key
    better: float
    equal: float
    worse: float


@dataclass(frozen=True)
class Row:
    system: str
    scores: dict[str, Score]  # by the keys of METRICS
    baseline: str | None = None  # None in the baseline's own row, as are the counts, deltas and p-values
    counts: Counts | None = None

    @property
    def seeds(self) -> int:
        return len(self.scores["bleu"].seeds)

    def to_json(self) -> str:
        """One flat line, without the values that are None."""
        line: dict[str, Any] = {"system": self.system, "seeds": self.seeds, "baseline": self.baseline}
        for metric, score in self.scores.items():
            parts = {"error": score.error, **asdict(score)}
            line |= {metric: score.mean} | {_key(metric, part): value for part, value in parts.items()}
        line |= asdict(self.counts) if self.counts else {}
        return json.dumps({key: value for key, value in line.items() if value is not None})

    @classmethod
    def from_json(cls, text: str) -> Self:
        line = json.loads(text)
        compared = "baseline" in line
        scores = {
            metric: Score(
                tuple(map(_number, line[_key(metric, "seeds")])),
                str(line[_key(metric, "signature")]),
                *(_number(line[_key(metric, part)]) for part in ("delta", "p") if compared),
            )
            for metric in METRICS
            if metric in line or metric == "bleu"
        }
        if not all(score.seeds for score in scores.values()):
            raise ValueError("a score has no seeds")
        if not compared:
            return cls(str(line["system"]), scores)
        if line["counted_by"] not in scores:
            raise ValueError("lines are counted by a metric that is not there")
        counts = Counts(line["counted_by"], *(_number(line[key]) for key in ("better", "equal", "worse")))
        return cls(str(line["system"]), scores, str(line["baseline"]), counts)


def read_rows(file: str | Path) -> list[Row]:
    """What `cfe evaluate --json` printed."""
    rows = []
    for number, line in enumerate(read_lines(file), 1):
        try:
            rows += [Row.from_json(line)] if line.strip() else []
        except (ValueError, LookupError, TypeError):
            raise ValueError(
                f"{name_of(file)}, line {number}: expected a line that `cfe evaluate --json` printed"
            ) from None
    if not rows:
        raise ValueError(f"{name_of(file)} is empty: expected the lines of `cfe evaluate --json`")
    return rows


def _key(metric: str, part: str) -> str:
    return "signature" if (metric, part) == ("bleu", "signature") else f"{metric}_{part}"


def _number(value: Any) -> float:
    if not math.isfinite(value):
        raise ValueError(f"{value} is not finite")
    return float(value)
