"""Reading runs' logs, and finding the runs that are seeds of one experiment."""

import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

MAX_POINTS = 200  # of a curve; more would be noise on the page
_INPUTS = ("data", "validation data", "teacher's scores")  # which the seeds of one experiment share


@dataclass(frozen=True)
class Log:
    name: str
    curves: dict[str, np.ndarray]  # by a log line's key: [2, points], the steps and the values
    steps: int
    best: dict[str, float]  # the line with the lowest validation loss, if any
    tokens_per_second: float | None  # the median
    seed: Any
    recipe: dict[str, Any] | None  # without the seed
    identity: dict[str, Any]  # has the fingerprints of its inputs, once the run has been saved


@dataclass(frozen=True)
class Group:
    """Runs that differ only in their seed."""

    name: str
    logs: tuple[Log, ...]


def read_groups(runs: Sequence[str | Path]) -> list[Group]:
    """In the order given. A run is named by its path from the folder that all of them share."""
    if not runs:
        raise ValueError("there is nothing to report: expected at least one run")
    folders = {Path(os.path.abspath(run)): Path(run) for run in runs}  # noqa: PTH100 (a link keeps its name)
    root = os.path.commonpath([folder.parent for folder in folders])
    groups: list[list[Log]] = []
    for folder, given in folders.items():
        log = read_log(given, folder.relative_to(root).as_posix())
        if group := next((x for x in groups if all(_is_another_seed(log, other) for other in x)), None):
            group.append(log)
        else:
            groups.append([log])
    stems = [_stem([log.name for log in group]) for group in groups]
    return [
        Group(stem if stem and stems.count(stem) == 1 else ", ".join(log.name for log in group), tuple(group))
        for stem, group in zip(stems, groups, strict=True)
    ]


def read_log(run: Path, name: str) -> Log:
    if not (run / "log.jsonl").is_file():
        raise ValueError(f"{run} has no log.jsonl: expected the --out folder of `cfe train`")
    points: dict[str, array] = defaultdict(lambda: array("d"))
    best: dict[str, float] = {}
    step = 0
    for line in _lines(run / "log.jsonl"):
        step = int(line["step"])
        for key, value in line.items():
            points[key].extend((step, value))
        if line.get("valid_loss", math.inf) < best.get("valid_loss", math.inf):
            best = line
    curves = {key: np.frombuffer(values).reshape(-1, 2).T for key, values in points.items()}
    speed = float(np.median(curves["tokens_per_second"][1])) if "tokens_per_second" in curves else None
    recipe = _settings(run / "recipe.json")
    seed = recipe.pop("seed", None)
    recipe.pop("stage_steps", None)  # counted in the data, as the seed packed it
    identity = _settings(run / "last/trainer/state.json").get("identity")
    curves = {key: _thinned(curve) for key, curve in curves.items()}
    return Log(
        name, curves, step, best, speed, seed, recipe or None, identity if isinstance(identity, dict) else {}
    )


def _lines(file: Path) -> Iterator[dict[str, float]]:
    """The finite numbers of each line."""
    with file.open("rb") as stream:
        for number, text in enumerate(stream, 1):
            try:
                items = json.loads(text).items()
                line = {key: x for key, x in items if type(x) in (int, float) and math.isfinite(x)}
            except (ValueError, AttributeError, OverflowError):
                line = {}
            if "step" in line:
                yield line
            elif not text.endswith(b"\n"):
                return  # the run is still writing it
            elif text.strip():
                raise ValueError(f"{file}, line {number}: damaged; expected a JSON object with a step")


def _settings(file: Path) -> dict[str, Any]:
    """Empty where a run has not written the file yet, or is replacing it."""
    try:
        return dict(json.loads(file.read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _thinned(curve: np.ndarray) -> np.ndarray:
    """Means of neighbouring points."""
    count = curve.shape[1]
    starts = np.arange(0, count, math.ceil(count / MAX_POINTS))
    return np.add.reduceat(curve, starts, axis=1) / np.diff(starts, append=count)


def _is_another_seed(log: Log, other: Log) -> bool:
    # Each seed may start from a model that was pre-trained for it, which only the runs' names can show.
    inputs = _INPUTS if _stem([log.name, other.name]) else (*_INPUTS, "initial model")
    if log.identity and other.identity and any(log.identity.get(x) != other.identity.get(x) for x in inputs):
        return False
    # Two runs with one recipe and one seed must differ in something else.
    return log.recipe is not None and log.recipe == other.recipe and log.seed != other.seed


def _stem(names: list[str]) -> str:
    """`no-cl` for `no-cl-1` and `no-cl-12`, or for `no-cl/seed1` and `no-cl/seed2`."""
    if len(names) == 1:
        return names[0]
    stems = {re.sub(r"(?:[-_./= ]+(?:seed|s)?|^seed)?[-_=]?\d+$", "", name) for name in names}
    return stems.pop() if len(stems) == 1 else ""
