"""What to change when training runs out of memory."""

from cfe_core.train.feeds import Feed
from cfe_core.train.recipe import Recipe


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
