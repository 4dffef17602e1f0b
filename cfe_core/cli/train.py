"""`cfe train`."""

import os
import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    recipe: Annotated[
        str, Argument(help="A TOML file, or one of tiny, tiny-cfe, base, base-cfe, e3-tiny, e3-1.3b, e3-13b.")
    ],
    data: Annotated[
        list[str],
        Option(
            metavar="[NAME=]DATA",
            help="From `cfe prepare`; for CFE, also through `cfe score`. May repeat for an e3 recipe.",
        ),
    ],
    out: Annotated[Path, Option(help="The run's folder. The same command, run again, resumes.")],
    valid: Annotated[Path | None, Option(help="Validation pairs, prepared with --tokenizer DATA.")] = None,
    init: Annotated[str | None, Option(help="The model to fine-tune: a folder, a run or a hub name.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="Stop after this step.")] = None,
    save_every: Annotated[
        int | None, Option(min=1, help="Steps between saves, beside one every 10 minutes.")
    ] = None,
    max_minutes: Annotated[
        float | None, Option(min=0, help="Save and stop after training this long, with exit status 75.")
    ] = None,
    seed: Annotated[int | None, Option(help="For the weights, the order of the data and dropout.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe.")
    ] = None,
) -> None:
    """Train an encoder-decoder, fine-tune one with CFE, or teach a causal model to translate."""
    from cfe_core import train as training

    options = {"max_steps": max_steps, "save_every": save_every, "max_minutes": max_minutes, "seed": seed}
    given = {key: value for key, value in options.items() if value is not None}
    end = training.train(
        training.Recipe.load(recipe, settings or (), **given), _named(data), out, valid=valid, init=init
    )
    quality = f", validation loss {end.best_loss:.4f}" if valid else ""
    if os.environ.get("RANK", "0") == "0":
        print(f"{out / 'best'}: step {end.best_step:,} of {end.step:,}{quality}")


def _named(data: list[str]) -> list[tuple[str | None, Path]]:
    named: list[tuple[str | None, Path]] = []
    for value in data:
        match = None if Path(value).exists() else re.fullmatch(r"([\w-]+)=(.+)", value)
        # A shell leaves a ~ after the = as it is.
        named.append((match[1], Path(match[2]).expanduser()) if match else (None, Path(value)))
    return named
