"""A run's folder.

best/        the model with the lowest validation loss; without validation data, the latest
last/        the latest model, and in trainer/ all else that resuming needs
log.jsonl    a line for each logged step
recipe.json  every setting, for the reader
"""

import dataclasses
import functools
import json
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfe_core.data.staging import recover, staged
from cfe_core.train.parallel import storage
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import ADJUSTABLE, Recipe
from cfe_core.train.step import Step

VERSION = 1
_TRAINER, _MOMENTS, _LOG, _RECIPE = "trainer", "optimizer", "log.jsonl", "recipe.json"
_STATE = f"{_TRAINER}/state.json"


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    epoch: int = 0  # finished ones
    batch: int = 0  # finished ones of the current epoch
    best_loss: float = math.inf
    best_step: int = 0
    # Patience counts the scheduled validations alone, so that stopping a run and extending it costs none.
    loss_to_beat: float = math.inf
    stale: int = 0


class Run:
    """Opens a new run, or one that was begun with the same recipe and `inputs`.

    Those are fingerprints by name. One that is left out is not compared.
    Several ranks must all see the folder, and all make every call.
    """

    def __init__(
        self, path: Path, recipe: Recipe, inputs: dict[str, str | None], ranks: Ranks | None = None
    ) -> None:
        self._ranks = ranks or Ranks()
        self.path, self.last, self.best = path, path / "last", path / "best"
        self._recipe = dataclasses.asdict(recipe)
        self._identity = {key: value for key, value in self._recipe.items() if key not in ADJUSTABLE} | inputs
        for folder in (self.last, self.best):
            self._ranks.first(functools.partial(recover, folder))
        self._saved = self._read_state() if (self.last / _STATE).exists() else None
        if self._saved is not None:
            self._identity = self._saved["identity"]
        # A run that stopped before its first save has left only its recipe and its log.
        elif path.exists() and {x.name for x in path.iterdir()} not in (set(), {_RECIPE}, {_RECIPE, _LOG}):
            raise ValueError(f"{path} is not empty and holds no run to resume: choose another --out")

    @property
    def resumes(self) -> bool:
        return self._saved is not None

    def start(self, step: Step) -> Position:
        """Puts the optimiser and the log back as they were at the last save."""
        position = Position(**self._saved["position"]) if self._saved else Position()
        if self._saved:
            index = self.last / _TRAINER / storage.index_of(_MOMENTS)
            storage.read([index.with_name(name) for name in storage.files_in(index)], step.optimizer.state)
        self._ranks.first(lambda: self._rewind(position))
        return position

    def log(self, line: dict[str, float]) -> None:
        if self._ranks.leads:
            with (self.path / _LOG).open("a", encoding="utf-8") as file:
                print(json.dumps(line), file=file)

    def save(self, step: Step, position: Position, export: Callable[[Path], None]) -> None:
        """`export` writes the model's folder. A kill between `last` and `best` is made good by `start`."""
        with self._ranks.within(lambda: staged(self.last)) as folder:
            export(folder)
            self._ranks.first(lambda: self._write_state(folder, position))
            storage.write(folder / _TRAINER, _MOMENTS, step.optimizer.state, self._ranks)
        self._ranks.first(lambda: self._promote(position))

    def _rewind(self, position: Position) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / _RECIPE).write_text(json.dumps(self._recipe, indent=2) + "\n", encoding="utf-8")
        (self.path / _LOG).touch()
        os.truncate(self.path / _LOG, min(self._saved["log_bytes"], self._log_bytes()) if self._saved else 0)
        if self._saved:
            self._promote(position)

    def _write_state(self, folder: Path, position: Position) -> None:
        state = {
            "version": VERSION,
            "identity": self._identity,
            "position": dataclasses.asdict(position),
            "log_bytes": self._log_bytes(),
        }
        (folder / _TRAINER).mkdir()
        (folder / _STATE).write_text(json.dumps(state, indent=2), encoding="utf-8")

    def _promote(self, position: Position) -> None:
        """Makes `last` the best, if it is."""
        if position.best_step == position.step:
            with staged(self.best) as folder:
                shutil.copytree(
                    self.last, folder, ignore=shutil.ignore_patterns(_TRAINER), dirs_exist_ok=True
                )

    def _log_bytes(self) -> int:
        return (self.path / _LOG).stat().st_size

    def _read_state(self) -> dict[str, Any]:
        file = self.last / _STATE
        try:
            state = json.loads(file.read_text(encoding="utf-8"))
            version = state["version"]
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{file} is damaged") from error
        if version != VERSION:
            raise ValueError(
                f"{file} has format version {version}, and this cfe-core reads {VERSION}: upgrade it"
            )
        before = _as_json(dataclasses.asdict(Recipe())) | state["identity"]  # a newer key had its default
        if changes := [
            f"{key} was {before.get(key)}, is {now}"
            for key, now in _as_json(self._identity).items()
            if before.get(key) != now
        ]:
            raise ValueError(f"{self.path} holds another run ({'; '.join(changes)}): choose another --out")
        return state


def _as_json(values: dict[str, Any]) -> dict[str, Any]:
    """As they come back from a file, where a tuple is a list."""
    return json.loads(json.dumps(values))
