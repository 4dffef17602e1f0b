"""Results as tables, in plain text or in Markdown."""

import re
import statistics
import unicodedata
from collections.abc import Sequence

from rich.cells import cell_len

from cfe_core.evaluate.results import METRICS, Row, Score, standard_error

_MARKUP = re.compile(r"[\\`*_\[\]<>|$~&#!@:]|(?<=www)\.")  # with what would become a link


def table(rows: Sequence[Row], *, markdown: bool = False) -> str:
    """The scores; the differences from the baseline, with p-values and counts of lines; the signatures."""
    metrics = [metric for metric in METRICS if any(metric in row.scores for row in rows)]
    parts = [_scores(rows, metrics)]
    for baseline, metric in dict.fromkeys((x.baseline, x.counts.counted_by) for x in rows if x.counts):
        alike = [x for x in rows if x.counts and (x.baseline, x.counts.counted_by) == (baseline, metric)]
        parts.append(_differences(alike, metrics, f"against {baseline}", METRICS[metric][0]))
    # In Markdown an indented block is literal, so that a signature can be copied as it stands.
    notes = "\n".join(("    " if markdown else "") + printable(note) for note in _notes(rows, metrics))
    return "\n\n".join([*(grid(cells, markdown=markdown) for cells in parts), notes])


def grid(cells: Sequence[Sequence[str]], *, markdown: bool = False) -> str:
    """A heading and rows, with names on the left and figures on the right."""
    rows = [[printable(cell) for cell in row] for row in cells]
    if markdown:
        rows = [[_MARKUP.sub(r"\\\g<0>", cell.strip()) for cell in row] for row in rows]
        rows.insert(1, ["---"] + ["---:"] * (len(rows[0]) - 1))
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for width, cell in zip(widths, row, strict=True)]
        figures = (gap + cell for gap, cell in zip(gaps[1:], row[1:], strict=True))
        lines.append("   ".join([row[0] + gaps[0], *figures]).rstrip())
    return "\n".join(lines)


def mean_and_error(values: Sequence[float], decimals: int, *, align: bool = False) -> str:
    """`align` leaves room for the error that one value lacks, to keep a column's decimal points in line."""
    if not values:
        return ""
    mean, error = f"{statistics.fmean(values):,.{decimals}f}", standard_error(values)
    if error is None:
        return mean + " " * len(f" ± {0:.{decimals}f}") * align
    return f"{mean} ± {error:,.{decimals}f}"


def printable(text: str) -> str:
    """With line breaks, a terminal's escapes and a file name's stray bytes spelt out."""
    return "".join(ascii(x)[1:-1] if unicodedata.category(x) in ("Cc", "Cs", "Zl", "Zp") else x for x in text)


def _scores(rows: Sequence[Row], metrics: list[str]) -> list[list[str]]:
    several = any(row.seeds > 1 for row in rows)
    cells = [["system", *["seeds"] * several, *(METRICS[metric][0] for metric in metrics)]]
    for row in rows:
        figures = [
            mean_and_error(row.scores[x].seeds, METRICS[x][1], align=several) if x in row.scores else ""
            for x in metrics
        ]
        cells.append([row.system, *[str(row.seeds)] * several, *figures])
    return cells


def _differences(rows: Sequence[Row], metrics: list[str], title: str, counted_by: str) -> list[list[str]]:
    cells = [[title, *(f"Δ {METRICS[x][0]} (p)" for x in metrics), f"better {counted_by}", "equal", "worse"]]
    for row in rows:
        assert row.counts is not None
        counts = (row.counts.better, row.counts.equal, row.counts.worse)
        differences = (_difference(row.scores.get(metric), METRICS[metric][1]) for metric in metrics)
        cells.append([row.system, *differences, *(f"{count:,.1f}".removesuffix(".0") for count in counts)])
    return cells


def _difference(score: Score | None, decimals: int) -> str:
    return "" if score is None else f"{score.delta:+z,.{decimals}f} ({score.p:.4f})"


def _notes(rows: Sequence[Row], metrics: list[str]) -> list[str]:
    notes = []
    if any(row.seeds > 1 for row in rows):
        notes.append("±: the standard error of the mean over seeds")
    if any(row.baseline is not None for row in rows):
        notes.append("p: paired approximate randomisation over the lines, two-sided")
    # A metric that repeats the settings of the one before it needs no line.
    for metric in (metric for metric in metrics if metric not in ("d_bleu", "perplexity")):
        signatures = dict.fromkeys(row.scores[metric].signature for row in rows if metric in row.scores)
        notes += [f"{METRICS[metric][0]} signature: {signature}" for signature in signatures]
    return notes
