from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def average(
    models: Annotated[
        list[Path],
        Argument(metavar="RUN_OR_MODEL...", help="Model folders, or runs trained with keep_checkpoints."),
    ],
    out: Annotated[Path, Option(help="The folder for the mean model.")],
    last: Annotated[int | None, Option(min=1, help="Take only this many of each run's checkpoints.")] = None,
) -> None:
    """Average the weights of a run's last checkpoints."""
    from cfe_core.train import averaging

    used = averaging.average(models, out, last=last or 0)
    print(f"{out}: the mean of {', '.join(map(str, used))}")
