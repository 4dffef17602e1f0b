"""`cfe train`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def train(
    recipe: Annotated[str, Argument(help="A TOML file, or one of tiny, tiny-cfe, base, base-cfe.")],
    data: Annotated[Path, Option(help="Pairs from `cfe prepare`; for CFE, also through `cfe score`.")],
    out: Annotated[Path, Option(help="The run's folder. The same command, run again, resumes.")],
    valid: Annotated[Path | None, Option(help="Validation pairs, prepared with --tokenizer DATA.")] = None,
    init: Annotated[str | None, Option(help="The model to fine-tune: a folder, a run or a hub name.")] = None,
    max_steps: Annotated[int | None, Option(min=1, help="Stop after this step.")] = None,
    save_every: Annotated[int | None, Option(min=1, help="Save every so many steps.")] = None,
    seed: Annotated[int | None, Option(help="For the weights, the order of the data and dropout.")] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a key of the recipe.")
    ] = None,
) -> None:
    """Train a translation model, or fine-tune one with CFE."""
    from cfe_core import train as training

    options = {"max_steps": max_steps, "save_every": save_every, "seed": seed}
    given = {key: value for key, value in options.items() if value is not None}
    end = training.train(
        training.Recipe.load(recipe, settings or (), **given), data, out, valid=valid, init=init
    )
    quality = f", validation loss {end.best_loss:.4f}" if valid else ""
    print(f"{out / 'best'}: step {end.best_step:,} of {end.step:,}{quality}")
