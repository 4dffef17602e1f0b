"""Checking that a run's inputs belong together, and naming them by their content."""

from pathlib import Path
from typing import Any

from cfe_core.data.store import Store
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.train.parallel.building import checksum
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Run


def check_same_tokenizer(store: Store, first: Store, what: str) -> None:
    if store is not first and store.vocabulary.fingerprint != first.vocabulary.fingerprint:
        raise ValueError(
            f"{store.path} and {first.path} have different tokenizers: "
            f"prepare the {what} with --tokenizer {first.path}"
        )


def check_initial(init: str | Path, store: Store) -> None:
    if Vocabulary.load(init, *store.vocabulary.languages).fingerprint != store.vocabulary.fingerprint:
        raise ValueError(
            f"{init} and {store.path} have different tokenizers: prepare the data with --tokenizer {init}"
        )


def check_start(recipe: Recipe, run: Run, init: str | Path | None) -> None:
    if recipe.needs_init and init is None and not run.resumes:
        raise ValueError("this recipe continues a checkpoint: give --init, or --set needs_init=false")


def identify(data: Store | None, held_out: Store | None, initial: Any, ranks: Ranks) -> dict[str, Any]:
    """The inputs by their content, so that they can move to another machine with the run.

    A causal run gives no `data`, which its stages name.
    """
    inputs = {
        "data": "" if data is None else data.fingerprint[:12],
        "validation data": None if held_out is None else held_out.fingerprint[:12],
    }
    if initial is not None:
        inputs["initial model"] = f"{checksum(initial, ranks):x}"
    return inputs
