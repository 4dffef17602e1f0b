"""What makes a run the same run, and the differences that keep one from resuming."""

import dataclasses
import json
from collections.abc import Iterator, Mapping
from typing import Any

from cfe_core.train.recipe import ADJUSTABLE, Recipe
from cfe_core.train.stages import INHERITED

_STEP_TOKENS = "batch_tokens × accumulate"
# A causal run's inputs describe the stages that these keys lead to; see `Schedule.identity`.
_STAGING = (*INHERITED, "schedules", "schedule", "data", "stage_steps")


def identity_of(recipe: Recipe, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """As it comes back from JSON. How a step is cut into batches is no part of it, so that can change."""
    free = {*ADJUSTABLE, "stages", "batch_tokens", "accumulate", *(_STAGING if recipe.stages else ())}
    settings = {key: value for key, value in dataclasses.asdict(recipe).items() if key not in free}
    if not recipe.stages:
        settings[_STEP_TOKENS] = recipe.batch_tokens * recipe.accumulate
    return json.loads(json.dumps(settings | dict(inputs)))


def differences(before: dict[str, Any], recipe: Recipe, inputs: Mapping[str, Any]) -> Iterator[str]:
    """From a saved identity. Stages may be added at the end. An input that is left out is not compared."""
    before = identity_of(Recipe(), {}) | before  # a newer key had its default
    now = identity_of(recipe, inputs)
    earlier, stages = before.pop("stages", {}), now.pop("stages", {})
    if list(stages)[: len(earlier) or None] != list(earlier):
        yield f"the stages were {', '.join(earlier) or 'none'}, are {', '.join(stages) or 'none'}"
        return
    for name, settings in earlier.items():
        yield from (f"in the stage {name}, {x}" for x in _changed(settings, stages[name]))
    if before[_STEP_TOKENS] // recipe.accumulate == recipe.batch_tokens:  # the same, to rounding
        now.pop(_STEP_TOKENS, None)
    yield from _changed(before, before | now)


def _changed(before: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for key in before | now:
        if before.get(key) != now.get(key):
            yield f"{key} was {before.get(key)}, is {now.get(key)}"
