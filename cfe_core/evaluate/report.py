"""A report on several runs: their curves, and tables of how they ended and how they scored."""

from collections.abc import Sequence
from pathlib import Path

from cfe_core.evaluate.logs import Group, read_groups
from cfe_core.evaluate.plots import plot
from cfe_core.evaluate.results import Row
from cfe_core.evaluate.tables import grid, mean_and_error, table

PLOT, PAGE = "report.png", "report.md"
# Of the validation with the lowest loss: each key's heading, factor and decimals.
_AT_BEST = {
    "step": ("best step", 1, 0),
    "valid_loss": ("valid loss", 1, 3),
    "valid_accuracy": ("valid accuracy %", 100, 2),
    "valid_bleu": ("valid BLEU", 1, 2),
}


def report(runs: Sequence[str | Path], out: str | Path, results: Sequence[Row] = ()) -> str:
    """Writes `report.png` and `report.md` into the folder `out`, and returns the tables as plain text."""
    groups, out = read_groups(runs), Path(out)
    if not any(log.curves for group in groups for log in group.logs):
        raise ValueError("there is nothing to report: no run has logged a step yet")
    out.mkdir(parents=True, exist_ok=True)
    plot(groups, out / PLOT)
    cells = _summary(groups)

    def tables(markdown: bool) -> list[str]:
        return [grid(cells, markdown=markdown), *([table(results, markdown=markdown)] if results else [])]

    page = "\n\n".join(["# Report", f"![The runs' curves]({PLOT})", *tables(True)])
    (out / PAGE).write_text(page + "\n", encoding="utf-8")
    return "\n\n".join(tables(False))


def _summary(groups: Sequence[Group]) -> list[list[str]]:
    """A row a group, without the columns that no run has."""
    several = any(len(group.logs) > 1 for group in groups)
    cells = [["run", "seeds", "steps", *(heading for heading, _, _ in _AT_BEST.values()), "tokens/s"]]
    for group in groups:
        row = [group.name, str(len(group.logs)), _span([log.steps for log in group.logs])]
        for key, (_, factor, decimals) in _AT_BEST.items():
            values = [factor * log.best[key] for log in group.logs if key in log.best]
            row.append(_span(values) if key == "step" else mean_and_error(values, decimals, align=several))
        speeds = [log.tokens_per_second for log in group.logs if log.tokens_per_second is not None]
        cells.append([*row, f"{sum(speeds) / len(speeds):,.0f}" if speeds else ""])
    kept = [column for column in zip(*cells, strict=True) if any(column[1:])]
    return [list(row) for row in zip(*kept, strict=True)]


def _span(steps: Sequence[float]) -> str:
    return " to ".join(f"{step:,.0f}" for step in sorted({min(steps), max(steps)})) if steps else ""
