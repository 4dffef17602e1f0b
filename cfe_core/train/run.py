"""A run's folder.

best/         the model with the lowest validation loss; without validation data, the latest
last/         the latest model, and in trainer/ all else that resuming needs
checkpoints/  the models of the last validations, if the recipe keeps any
log.jsonl     a line for each logged step, and in tensorboard/ the same, if the recipe asks
recipe.json   every setting, for the reader

A save happens at the instant when `last` is replaced. All else follows from it, and is made good on opening.
"""

import dataclasses
import math
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cfe_core.data.manifest import check_version, read_json, write_json
from cfe_core.data.staging import locked, recover, staged, writing
from cfe_core.train.identity import differences, identity_of
from cfe_core.train.log import EVENTS, LINES, Log, Meter
from cfe_core.train.parallel import storage
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.step import Step

VERSION = 1
LABEL = "checkpoint.json"  # in a model's folder: where it comes from, and its files
_TRAINER, _MOMENTS, _RECIPE, _KEPT = "trainer", "optimizer", "recipe.json", "checkpoints"
_STATE = f"{_TRAINER}/state.json"


@dataclass
class Position:
    """How far a run has come."""

    step: int = 0
    epoch: int = 0  # finished ones, or stages
    done: int = 0  # pairs of the current epoch, or steps of the current stage
    best_loss: float = math.inf
    best_step: int = 0
    validated_step: int = 0  # the latest; without validation data, where one was due
    # Patience counts the scheduled validations alone, so that stopping a run and extending it costs none.
    loss_to_beat: float = math.inf
    stale: int = 0

    def record(self, valid_loss: float, scheduled: bool) -> None:
        if valid_loss < self.best_loss:
            self.best_loss, self.best_step = valid_loss, self.step
        if scheduled:
            self.stale = 0 if valid_loss < self.loss_to_beat else self.stale + 1
            self.loss_to_beat = min(self.loss_to_beat, valid_loss)


def claimed(path: Path, ranks: Ranks) -> AbstractContextManager[None]:
    """Keeps other processes out of a run. The lock lies inside, so the folder may be a mount point."""
    return ranks.within(lambda: locked(path / "last"))


def checkpoints(run: Path) -> list[Path]:
    """The models that a run has kept, oldest first."""
    steps = {x: x.name.removeprefix("step-") for x in (run / _KEPT).glob("step-*")}
    return sorted((x for x in steps if steps[x].isdecimal()), key=lambda x: int(steps[x]))


class Run:
    """Opens a new run, or one that was begun with the same recipe and `inputs`, in a `claimed` folder.

    Those are fingerprints by name. One that is left out is not compared.
    Several ranks must all see the folder, and all make every call.
    """

    def __init__(
        self, path: Path, recipe: Recipe, inputs: Mapping[str, Any], ranks: Ranks | None = None
    ) -> None:
        self._ranks, self._recipe = ranks or Ranks(), recipe
        self.path, self.last, self.best = path, path / "last", path / "best"
        self._log, self._identity = Log(path, recipe.tensorboard), identity_of(recipe, inputs)
        self._ranks.first(lambda: recover(self.last))
        self.resumes = (self.last / _STATE).exists()
        self.position, self._log_bytes, self._meter = Position(), 0, dict[str, Any]()
        if self.resumes:
            self._read_state(inputs)
        else:
            self._check_unused()
        self._ranks.first(self._repair)

    def start(self, step: Step) -> Meter:
        """Puts the optimiser back as it was at the last save, and returns the next log line's sums."""
        if self.resumes:
            index = self.last / _TRAINER / storage.index_of(_MOMENTS)
            storage.read([index.with_name(name) for name in storage.files_in(index)], step.optimizer.state)
        self._ranks.first(self._begin)
        return Meter(step.device, **self._meter)

    def log(self, line: dict[str, Any]) -> None:
        if self._ranks.leads:
            self._log.write(line)

    def save(self, step: Step, meter: Meter, export: Callable[[Path], None]) -> None:
        """At `position`. `export` writes the model's folder."""
        with self._ranks.within(lambda: staged(self.last)) as folder, writing(self.last):
            export(folder)
            self._ranks.first(lambda: self._write_state(folder, meter))
            storage.write(folder / _TRAINER, _MOMENTS, step.optimizer.state, self._ranks)
        self._ranks.first(self._publish)

    def _check_unused(self) -> None:
        """A run that stopped before its first save has left its recipe and its log."""
        names = {x.name for x in self.path.glob("[!.]*")} - {"lost+found"}
        if names - {_RECIPE, LINES, EVENTS} or (names and _RECIPE not in names):
            raise ValueError(f"{self.path} is not empty and holds no run to resume: choose another --out")

    def _begin(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        with writing(self.path / _RECIPE):
            write_json(self.path / _RECIPE, **dataclasses.asdict(self._recipe))
        self._log.open(self.position.step)

    def _repair(self) -> None:
        """Undoes what a killed process did after its last save, and finishes that save."""
        self._log.rewind(self._log_bytes)
        recover(self.best)
        if self.resumes:
            self._publish()

    def _publish(self) -> None:
        """Copies `last` to where it also belongs, unless it is there."""
        at, keep = self.position, self._recipe.keep_checkpoints
        if at.best_step == at.step:
            self._copy_model(self.best)
        if keep and at.validated_step == at.step:
            self._copy_model(self.path / _KEPT / f"step-{at.step}")
            for old in checkpoints(self.path)[:-keep]:
                old.rename(old.with_name(f".{old.name}"))  # so that half a model is never in sight
        for hidden in (self.path / _KEPT).glob(".step-*"):
            shutil.rmtree(hidden, ignore_errors=True)

    def _copy_model(self, to: Path) -> None:
        if not (to / LABEL).exists() or (to / LABEL).read_bytes() != (self.last / LABEL).read_bytes():
            with staged(to) as folder:
                _copy([*_model_files(self.last), LABEL], self.last, folder)
                _keep_added(to, folder)

    def _write_state(self, folder: Path, meter: Meter) -> None:
        write_json(folder / LABEL, step=self.position.step, files=sorted(x.name for x in folder.iterdir()))
        _keep_added(self.last, folder)
        (folder / _TRAINER).mkdir()
        write_json(
            folder / _STATE,
            version=VERSION,
            identity=self._identity,
            position=dataclasses.asdict(self.position),
            log_bytes=self._log.sync(),
            meter=meter.state(),
        )

    def _read_state(self, inputs: Mapping[str, Any]) -> None:
        file = self.last / _STATE
        check_version(file, read_json(file, "version")[0], VERSION)
        before, position, self._log_bytes, self._meter = read_json(
            file, "identity", "position", "log_bytes", "meter"
        )
        if changes := "; ".join(differences(before, self._recipe, inputs)):
            raise ValueError(f"{self.path} holds another run ({changes}): choose another --out")
        self.position = Position(**position)
        # An input that is now left out, such as --init, stays on record.
        self._identity = self._identity | before | {x: self._identity[x] for x in inputs}


def _model_files(model: Path) -> list[str]:
    """Named by what is there, so that no name in the label can lead out of the folder."""
    (listed,) = read_json(model / LABEL, "files")
    return [x.name for x in model.iterdir() if x.name in listed]


def _keep_added(old: Path, new: Path) -> None:
    """Carries over what a user has put into a model's folder, such as its translations."""
    if (old / LABEL).exists():
        taken = {*_model_files(old), *(x.name for x in new.iterdir()), _TRAINER}
        _copy({x.name for x in old.iterdir()} - taken, old, new)


def _copy(names: Iterable[str], source: Path, target: Path) -> None:
    for name in names:
        if (source / name).is_dir() and not (source / name).is_symlink():
            shutil.copytree(source / name, target / name, symlinks=True, copy_function=shutil.copyfile)
        else:
            shutil.copyfile(source / name, target / name, follow_symlinks=False)
