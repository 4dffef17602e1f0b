"""A run's folder.

best/        the model with the lowest validation loss; without validation data, the latest
last/        the latest model, and in trainer.pt all else that resuming needs
log.jsonl    a line for each logged step
recipe.json  every setting, for the reader
"""

import dataclasses
import json
import math
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from cfe_core.data.staging import recover, staged
from cfe_core.train.recipe import ADJUSTABLE, Recipe
from cfe_core.train.step import Step

VERSION = 1
_STATE, _LOG, _RECIPE = "trainer.pt", "log.jsonl", "recipe.json"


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
    """

    def __init__(self, path: Path, recipe: Recipe, inputs: dict[str, str | None]) -> None:
        self.path, self.last, self.best = path, path / "last", path / "best"
        self._recipe = dataclasses.asdict(recipe)
        self._identity = {key: value for key, value in self._recipe.items() if key not in ADJUSTABLE} | inputs
        recover(self.last)
        recover(self.best)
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
        """Puts the optimiser, the generators and the log back as they were at the last save."""
        self.path.mkdir(parents=True, exist_ok=True)
        (self.path / _RECIPE).write_text(json.dumps(self._recipe, indent=2) + "\n", encoding="utf-8")
        (self.path / _LOG).touch()
        saved, self._saved = self._saved, None
        os.truncate(self.path / _LOG, min(saved["log_bytes"], self._log_bytes()) if saved else 0)
        if saved is None:
            return Position()
        step.load_moments(saved["optimizer"])
        torch.set_rng_state(saved["generators"]["cpu"])
        if step.device.type == "cuda" and "cuda" in saved["generators"]:
            torch.cuda.set_rng_state(saved["generators"]["cuda"], step.device)
        position = Position(**saved["position"])
        self._promote(position)
        return position

    def log(self, line: dict[str, float]) -> None:
        with (self.path / _LOG).open("a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)

    def save(self, step: Step, position: Position, export: Callable[[Path], None]) -> None:
        """`export` writes the model's folder. A kill between `last` and `best` is made good by `start`."""
        generators = {"cpu": torch.get_rng_state()}
        if step.device.type == "cuda":
            generators["cuda"] = torch.cuda.get_rng_state(step.device)
        state = {
            "version": VERSION,
            "identity": self._identity,
            "position": dataclasses.asdict(position),
            "optimizer": step.moments,
            "generators": generators,
            "log_bytes": self._log_bytes(),
        }
        with staged(self.last) as folder:
            export(folder)
            torch.save(state, folder / _STATE)
        self._promote(position)

    def _promote(self, position: Position) -> None:
        """Makes `last` the best, if it is."""
        if position.best_step == position.step:
            with staged(self.best) as folder:
                shutil.copytree(self.last, folder, ignore=shutil.ignore_patterns(_STATE), dirs_exist_ok=True)

    def _log_bytes(self) -> int:
        return (self.path / _LOG).stat().st_size

    def _read_state(self) -> dict[str, Any]:
        file = self.last / _STATE
        try:
            state = torch.load(file, map_location="cpu", weights_only=True)
            version = state["version"]
        except Exception as error:  # torch raises many kinds, with advice to load the file unsafely
            raise ValueError(f"{file} is damaged, or holds more than tensors and plain values") from error
        if version != VERSION:
            raise ValueError(
                f"{file} has format version {version}, and this cfe-core reads {VERSION}: upgrade it"
            )
        before = dataclasses.asdict(Recipe()) | state["identity"]  # a newer key had its default
        if changes := [
            f"{key} was {before.get(key)}, is {now}"
            for key, now in self._identity.items()
            if before.get(key) != now
        ]:
            raise ValueError(f"{self.path} holds another run ({'; '.join(changes)}): choose another --out")
        return state
