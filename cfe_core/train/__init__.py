"""Training: recipes, the step, the loop, and the run's folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from cfe_core.devices import advising
from cfe_core.train.causal import train_causal
from cfe_core.train.memory import smaller_model
from cfe_core.train.parallel.layout import Layout
from cfe_core.train.parallel.ranks import joined, world_size
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Position, claimed
from cfe_core.train.stopping import Stopped
from cfe_core.train.translation import train_translator

__all__ = ["Position", "Recipe", "Stopped", "train"]


def train(
    recipe: Recipe,
    data: str | Path | Mapping[str, str | Path] | Sequence[tuple[str | None, str | Path]],
    out: str | Path,
    *,
    valid: str | Path | None = None,
    init: str | Path | None = None,
) -> Position:
    """Trains a new model, or `init`, into the folder `out`. Called again, it resumes.

    It returns only when the run has ended, and then a further call changes no file. At Ctrl-C, SIGTERM or
    the recipe's `max_minutes` it saves and raises `Stopped`, a `SystemExit` with a fitting status.

    A recipe with stages takes its data by name. Data without one is called `pairs` or `text`, as it is.
    Under `torchrun`, every rank makes this call.
    """
    recipe.check_all_apply()
    if isinstance(data, str | Path):
        data = [(None, data)]
    named = list(data.items() if isinstance(data, Mapping) else data)
    if not recipe.stages and len(named) != 1:
        raise ValueError(
            f"a recipe without stages takes one --data; got {len(named)}: "
            "give all the files to one `cfe prepare`"
        )
    with (
        joined(Layout.of(recipe, world_size())) as ranks,
        claimed(Path(out), ranks),
        advising(lambda: smaller_model(recipe)),
    ):
        if recipe.stages:
            return train_causal(recipe, named, out, valid, init, ranks)
        return train_translator(recipe, named[0][1], out, valid, init, ranks)
