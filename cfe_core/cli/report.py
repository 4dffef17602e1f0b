import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[Path], Argument(help="Folders made by `cfe train`, finished or running.")],
    out: Annotated[Path, Option(metavar="FOLDER", help="For report.png and report.md.")] = Path("report"),
    results: Annotated[
        Path | None, Option(metavar="FILE", help="What `cfe evaluate --json` printed, to add its tables.")
    ] = None,
) -> None:
    """Plot runs side by side, with a table of their results."""
    from cfe_core.evaluate.report import PAGE, PLOT, report
    from cfe_core.evaluate.results import read_rows

    print(report(runs, out, read_rows(results) if results else ()))
    print(f"wrote {out / PLOT} and {out / PAGE}", file=sys.stderr)
