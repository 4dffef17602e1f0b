"""The training loop."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from cfe_core.progress import progress
from cfe_core.train.feeds import Feed, HeldOut, Loader
from cfe_core.train.log import Meter
from cfe_core.train.memory import advising, smaller_batches
from cfe_core.train.parallel.storage import local
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Position, Run
from cfe_core.train.step import Step
from cfe_core.train.stopping import OUT_OF_TIME, Stopped, watching


def fit(
    step: Step,
    data: Feed,
    valid: HeldOut | None,
    run: Run,
    export: Callable[[Path], None],
    measure: Callable[[], dict[str, float]] = dict,
) -> Position:
    """Trains from where `run` stands until the recipe says stop, or else saves and raises `Stopped`.

    `export` writes the model's folder, and `measure` gives what a validation logs beside its loss.
    """
    recipe, at, lap = step.recipe, run.position, run.position.epoch
    if finished(recipe, data, at):
        return at
    planned = min(filter(None, (recipe.max_steps, data.steps)), default=None)
    meter = run.start(step)
    with (
        watching(recipe.max_minutes, step.ranks) as watch,
        advising(lambda: smaller_batches(recipe, data, lap)),
        progress("train", planned, done=at.step, quiet=not step.ranks.leads) as bar,
    ):
        if at.step:
            bar.print(f"{run.path} resumes from step {at.step:,}")
        while not finished(recipe, data, at):
            lap = at.epoch
            batches, at.done = data.take(lap, at.done)
            at.step, at.epoch = at.step + 1, lap + (at.done == 0)
            tokens = sum(map(data.labels_in, batches))
            meter.add(step(_own(step, data, batches), tokens, at.step), tokens)
            bar.advance(tokens=tokens)

            scheduled = _due(at.step, recipe.valid_every) if recipe.valid_every else at.done == 0
            milestone = scheduled or finished(recipe, data, at)
            if milestone or at.step == 1 or _due(at.step, recipe.log_every):
                line = _finite(meter.means(), run) | {"learning_rate": recipe.learning_rate_at(at.step)}
                bar.advance(0, note="  ".join(f"{x} {line[x]:.3f}" for x in ("loss", "hinge") if x in line))
                if milestone and valid is not None:
                    line |= _finite({"valid_loss": _validate(step, valid, at, scheduled)}, run) | measure()
                    loss = line["valid_loss"]
                    bar.print(f"step {at.step:,}: validation loss {loss:.4f}, best at step {at.best_step:,}")
                run.log({"step": at.step, **data.place(lap), **line})
                meter = Meter(step.device)

            # Saving changes neither the training nor the log, so it may depend on clocks and signals.
            watch.look()
            if watch.status:
                bar.print(f"saving step {at.step:,} before stopping; Ctrl-C twice ends at once")
            if milestone or watch.overdue or _due(at.step, recipe.save_every):
                _finite(meter.state()["sums"] | {"largest weight or moment": _largest(step)}, run)
                at.validated_step = at.step if milestone else at.validated_step
                at.best_step = at.step if valid is None else at.best_step
                with watch.saving():
                    run.save(step, meter, export)
            if watch.status and not (watch.status == OUT_OF_TIME and finished(recipe, data, at)):
                bar.print(str(stopped := Stopped(watch.status, run.path, at)))
                raise stopped
    return at


def finished(recipe: Recipe, data: Feed, at: Position) -> bool:
    out_of_patience = 0 < recipe.patience <= at.stale and at.epoch >= recipe.min_epochs
    return 0 < recipe.max_steps <= at.step or 0 < data.laps <= at.epoch or out_of_patience


def _own(step: Step, data: Loader, batches: Sequence[Any]) -> Iterator[Any]:
    return step.ranks.deal(batches, lambda batch: data.load(batch, step.device))


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _validate(step: Step, valid: HeldOut, at: Position, scheduled: bool) -> float:
    epoch = valid.epoch()
    loss = step.evaluate(_own(step, valid, epoch), sum(map(valid.labels_in, epoch)))
    if loss < at.best_loss:
        at.best_loss, at.best_step = loss, at.step
    if scheduled:
        at.stale = 0 if loss < at.loss_to_beat else at.stale + 1
        at.loss_to_beat = min(at.loss_to_beat, loss)
    return loss


def _largest(step: Step) -> float:
    """Over all ranks. A finite gradient's update can overflow, and unused weights meet no other check."""
    parts = map(local, (*step.weights.masters.values(), *step.optimizer.state.values()))
    largest = torch.stack([x.abs().max() for x in parts if x.numel()]).max()
    return max(step.ranks.gather(float(largest.nan_to_num(math.inf, math.inf))))


def _finite(values: Mapping[str, float], run: Run) -> dict[str, float]:
    for name in (name for name, x in values.items() if not math.isfinite(x)):
        start = f" from --init {run.last}" if run.last.exists() else ""
        raise ValueError(
            f"the {name} was not finite by step {run.position.step:,}, and nothing of that was saved: "
            f"train into another --out{start}, with a lower learning_rate or with clip_norm"
        )
    return dict(values)
