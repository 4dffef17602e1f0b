"""The stages of a causal model's recipe: their settings, their order, and what each reads."""

import dataclasses
import math
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from cfe_core.data.examples import Direction
from cfe_core.data.prompts import Template
from cfe_core.data.rows import Concat
from cfe_core.train.settings import Table, check_keys, check_table, check_value, merged

# A stage takes these from the recipe, unless it has its own.
INHERITED = (
    *("row_length", "batch_rows", "accumulate", "concat", "steps"),
    *("learning_rate", "final_learning_rate", "warmup_steps"),
)


@dataclass(frozen=True)
class Source:
    """How a stage reads the data of one name."""

    direction: Direction = "forward"
    template: Template = "sentence"
    weight: float = 1.0  # in tokens, in a stage with `steps`
    epochs: float = 1.0  # in a stage without
    tokens: float = 0.0  # in place of `epochs`


@dataclass(frozen=True)
class Stage:
    name: str
    row_length: int
    batch_rows: int
    accumulate: int
    concat: Concat
    steps: int  # 0: as many as its data takes
    learning_rate: float
    final_learning_rate: float
    warmup_steps: int
    data: Table = field(default_factory=dict)
    optional: bool = False  # left out if its data is not given
    extends: str = ""

    def learning_rate_at(self, step: int, steps: int) -> float:
        """A linear rise, over at most half of the stage's `steps`, and then half a cosine."""
        warmup = min(self.warmup_steps, steps // 2)
        if step <= warmup:
            return self.learning_rate * step / warmup
        fall = (1 - math.cos(math.pi * (step - warmup - 1) / max(steps - warmup - 1, 1))) / 2
        return self.learning_rate + fall * (self.final_learning_rate - self.learning_rate)


def scheduled_stages(recipe: Any) -> list[Stage]:
    """The stages of the recipe's schedule or, if it names none, all of them as they are written."""
    for name, table in recipe.stages.items():
        check_table(f"stages.{name}", table, Stage, without=["name"])
        for source, settings in table.get("data", {}).items():
            check_table(f"stages.{name}.data.{source}", settings, Source)
    for source, settings in recipe.data.items():
        check_table(f"data.{source}", settings, Source)
    names = list(recipe.stages)
    if recipe.schedule:
        check_keys("the recipe", [recipe.schedule], recipe.schedules, "schedule")
        names = recipe.schedules[recipe.schedule]
        if not isinstance(names, list) or not names or len(set(map(str, names))) < len(names):
            raise ValueError(f"the schedule {recipe.schedule} must list stages, each once; got {names!r}")
        listed = [x for stages in recipe.schedules.values() if isinstance(stages, list) for x in stages]
        listed += [table.get("extends") for table in recipe.stages.values()]
        if unlisted := [name for name in recipe.stages if name not in listed]:
            raise ValueError(
                f"no schedule lists the stage {unlisted[0]!r}: add it to one, or correct its name"
            )
    inherited = {key: getattr(recipe, key) for key in INHERITED}
    return [Stage(name, **inherited | _stage_table(recipe.stages, name, ())) for name in names]


def _stage_table(tables: Table, name: str, seen: tuple[str, ...]) -> Table:
    """A stage takes the settings of the one that it extends, but neither its data nor `optional`."""
    check_value("schedules", str, name)
    check_keys("the recipe", [name], tables, "stage")
    if name in seen:
        raise ValueError(f"the stage {name} extends itself")
    table = tables[name]
    if not seen and not table.get("data"):
        raise ValueError(f"the stage {name} reads nothing: give it a data.NAME table")
    if not table.get("extends"):
        return table
    return _stage_table(tables, table["extends"], (*seen, name)) | {"optional": False} | table


def assign(recipe: Any, names: Collection[str]) -> list[tuple[Stage, dict[str, Source]]]:
    """The stages that run on the data of these names, with what each reads.

    The `epochs` and `tokens` in the recipe's own `data` are for the whole run, and are shared
    equally among the stages that have neither `steps` nor an amount of their own.
    """
    own: list[tuple[Stage, dict[str, Table]]] = []
    defaults = _tokens_divided(recipe.data, names)
    for stage in recipe.scheduled:
        missing = [key for key in stage.data if not any(_covers(key, name) for name in names)]
        if missing and not (stage.optional and len(missing) == len(stage.data)):
            raise ValueError(f"the stage {stage.name} reads {missing[0]}: give --data {missing[0]}=DATA")
        if not missing:
            read = [name for name in sorted(names) if any(_covers(key, name) for key in stage.data)]
            own.append(
                (stage, {name: _settings_for(name, _tokens_divided(stage.data, names)) for name in read})
            )
    _check_use(recipe, own, names)

    def sized(stage: Stage, settings: Table) -> bool:
        return bool(stage.steps or {"epochs", "tokens"} & settings.keys())

    sharing = Counter(name for stage, read in own for name, x in read.items() if not sized(stage, x))
    for name in (name for name in names if not sharing[name]):
        given = Source(**_settings_for(name, defaults))
        for key in ("epochs", "tokens"):
            if getattr(given, key) != (default := getattr(Source, key)):
                raise ValueError(
                    f"the recipe gives {name} {key}, and every stage that reads it has a size of its own: "
                    f"set those {key} to {default:g}, or the stage's steps to 0"
                )

    def source(stage: Stage, name: str, settings: Table) -> Source:
        if sized(stage, settings):
            return Source(**merged(_settings_for(name, defaults), {"tokens": 0}, settings))
        whole = Source(**_settings_for(name, defaults) | settings)
        return dataclasses.replace(
            whole, epochs=whole.epochs / sharing[name], tokens=whole.tokens / sharing[name]
        )

    return [(stage, {name: source(stage, name, x) for name, x in read.items()}) for stage, read in own]


def _covers(key: str, name: str) -> bool:
    """`text` also stands for `text-de`, `text-en` and so on."""
    return name == key or name.startswith(f"{key}-")


def _tokens_divided(tables: Table, names: Collection[str]) -> Table:
    """A key's `tokens` are for all the corpora that it stands for, together."""
    covered = {key: max(sum(_covers(key, name) for name in names), 1) for key in tables}
    return {
        key: x | {"tokens": x["tokens"] / covered[key]} if "tokens" in x else x for key, x in tables.items()
    }


def _settings_for(name: str, tables: Table) -> Table:
    return merged(*(tables[key] for key in sorted(tables, key=len) if _covers(key, name)))


def _check_use(recipe: Any, own: list[tuple[Stage, dict[str, Table]]], names: Collection[str]) -> None:
    """Refuse data and settings that would silently do nothing."""
    defaults, known = recipe.data, dict.fromkeys(key for stage in recipe.scheduled for key in stage.data)
    written = {key for table in recipe.stages.values() for key in table.get("data", ())}
    for key in defaults:
        if key not in written and not any(_covers(key, name) for name in names):
            raise ValueError(f"the recipe's data.{key} is for no data: --data gives {', '.join(names)}")
    for name in names:
        if not (readers := [stage for stage, read in own if name in read]):
            raise ValueError(f"no stage reads --data {name}: this schedule reads {', '.join(known)}")
        if "weight" in _settings_for(name, defaults) and not any(stage.steps for stage in readers):
            raise ValueError(
                f"data.{name}.weight needs a stage with steps: set stages.{readers[0].name}.steps"
            )
    for stage, read in own:
        for name, settings in read.items():
            if unfit := settings.keys() & ({"epochs", "tokens"} if stage.steps else {"weight"}):
                raise ValueError(
                    f"the stage {stage.name} gives {name} {min(unfit)}: a stage has either steps and "
                    "weights, or epochs or tokens"
                )
