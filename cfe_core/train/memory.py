"""Running out of memory, on a GPU or the CPU, as an error that says what to change."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cfe_core.train.feeds import Feed
from cfe_core.train.recipe import Recipe

# Only CUDA's allocator has an exception of its own.
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc", re.I)


@contextmanager
def advising(remedy: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise OSError(f"out of memory: {remedy()}") from error


def smaller_batches(recipe: Recipe, data: Feed, lap: int) -> str:
    """For a step. A run that has begun can take all of this advice."""
    remedies = [" ".join(f"--set {x}" for x in data.halved(lap))]
    remedies += [] if recipe.activation_checkpointing else ["--set activation_checkpointing=true"]
    remedies += ["--set shards=0 on more cards"] if recipe.stages else []
    return f"run the same command with {', or '.join(filter(None, remedies)) or 'more memory'}"


def smaller_model(recipe: Recipe) -> str:
    """For what comes before the first step."""
    split = "--set shards=0 on more cards, " if recipe.stages else ""
    return f"no room for a first step: {split}lower width and layers, or take a smaller --init"
