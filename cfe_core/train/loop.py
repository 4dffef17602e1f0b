"""The training loop."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from cfe_core.progress import progress
from cfe_core.train.feeds import Feed, HeldOut, Loader
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Position, Run
from cfe_core.train.step import Step


def fit(
    step: Step,
    data: Feed,
    valid: HeldOut | None,
    run: Run,
    export: Callable[[Path], None],
    measure: Callable[[], dict[str, float]] = dict,
) -> Position:
    """Trains from where `run` stands until the recipe says stop.

    `export` writes the model's folder, and `measure` gives what a validation logs beside its loss.
    """
    recipe, at, meter = step.recipe, run.start(step), _Meter()
    planned = min(filter(None, (recipe.max_steps, data.steps)), default=None)
    with progress("train", planned, done=at.step, quiet=not step.ranks.leads) as bar:
        if at.step:
            state = "has ended at" if _finished(recipe, data, at) else "resumes from"
            bar.print(f"{run.path} {state} step {at.step:,}")
        for batches in _steps(recipe, data, at):
            tokens = sum(map(data.labels_in, batches))
            meter.add(step(_own(step, data, batches), tokens, at.step), tokens)
            bar.advance(tokens=tokens)

            scheduled = _due(at.step, recipe.valid_every) if recipe.valid_every else at.batch == 0
            milestone = scheduled or _finished(recipe, data, at)
            saving = milestone or _due(at.step, recipe.save_every)
            if not (saving or at.step == 1 or _due(at.step, recipe.log_every)):
                continue
            line = meter.read(at.step) | {"learning_rate": recipe.learning_rate_at(at.step)}
            bar.advance(0, note="  ".join(f"{x} {line[x]:.3f}" for x in ("loss", "hinge") if x in line))
            if valid is None:
                at.best_step = at.step
            elif milestone:
                line["valid_loss"] = loss = _validate(step, valid, at, scheduled)
                line |= measure()
                bar.print(f"step {at.step:,}: validation loss {loss:.4f}, best at step {at.best_step:,}")
            run.log({"step": at.step, **data.place(at.epoch - (at.batch == 0)), **line})
            if saving:
                run.save(step, at, export)
            meter = _Meter()
    return at


def _steps(recipe: Recipe, data: Feed, at: Position) -> Iterator[list[Any]]:
    """The batches of each step to come. `at` already counts the step that is yielded."""
    while not _finished(recipe, data, at):
        batches, are_last = data.take(at.epoch, at.batch)
        at.step += 1
        at.epoch, at.batch = (at.epoch + 1, 0) if are_last else (at.epoch, at.batch + len(batches))
        yield batches


def _own(step: Step, data: Loader, batches: Sequence[Any]) -> Iterator[Any]:
    return step.ranks.deal(batches, lambda batch: data.load(batch, step.device))


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _finished(recipe: Recipe, data: Feed, at: Position) -> bool:
    out_of_patience = 0 < recipe.patience <= at.stale and at.epoch >= recipe.min_epochs
    return 0 < recipe.max_steps <= at.step or 0 < data.laps <= at.epoch or out_of_patience


def _validate(step: Step, valid: HeldOut, at: Position, scheduled: bool) -> float:
    epoch = valid.epoch()
    loss = step.evaluate(_own(step, valid, epoch), sum(map(valid.labels_in, epoch)))
    if loss < at.best_loss:
        at.best_loss, at.best_step = loss, at.step
    if scheduled:
        at.stale = 0 if loss < at.loss_to_beat else at.stale + 1
        at.loss_to_beat = min(at.loss_to_beat, loss)
    return loss


class _Meter:
    """Means over the tokens since the last log line, kept on the device until that line is due."""

    def __init__(self) -> None:
        self._names: list[str] = []
        self._sums: Tensor | float = 0.0
        self._tokens, self._started = 0, time.perf_counter()

    def add(self, means: dict[str, Tensor], tokens: int) -> None:
        self._names = list(means)
        self._sums = self._sums + torch.stack(list(means.values())) * tokens
        self._tokens += tokens

    def read(self, step: int) -> dict[str, float]:
        means = dict(zip(self._names, (torch.as_tensor(self._sums) / self._tokens).tolist(), strict=True))
        if not math.isfinite(means["loss"] + means["grad_norm"]):
            raise ValueError(
                f"the loss or its gradient was not finite by step {step:,}, and no such step reached the "
                "weights or a checkpoint: train again with a lower learning_rate, or with clip_norm"
            )
        return means | {"tokens_per_second": self._tokens / (time.perf_counter() - self._started)}
