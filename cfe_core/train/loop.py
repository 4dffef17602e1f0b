"""The training loop."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from cfe_core.devices import advising
from cfe_core.progress import progress
from cfe_core.train.feeds import Feed
from cfe_core.train.log import Meter
from cfe_core.train.memory import smaller_batches
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Position, Run
from cfe_core.train.step import Step
from cfe_core.train.stopping import OUT_OF_TIME, Stopped, watching


def fit(
    step: Step,
    data: Feed,
    validate: Callable[[], dict[str, float]] | None,
    run: Run,
    export: Callable[[Path], None],
) -> Position:
    """Trains from where `run` stands until the recipe says stop, or else saves and raises `Stopped`.

    `validate` gives "valid_loss" and any other figures for the log, and `export` writes the model's folder.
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
            lap_ends = at.done == 0
            at.step += 1
            at.epoch += lap_ends
            tokens = sum(map(data.labels_in, batches))
            means = step(step.share(data, batches), tokens, at.step)
            meter.add(means, tokens)
            bar.advance(tokens=tokens)

            # At a milestone the run logs, validates and saves. The last step is always one.
            scheduled = _due(at.step, recipe.valid_every) if recipe.valid_every else lap_ends
            milestone = scheduled or finished(recipe, data, at)
            if milestone or at.step == 1 or _due(at.step, recipe.log_every):
                line = meter.means() | {"learning_rate": recipe.learning_rate_at(at.step)}
                _check_finite(line, run)
                bar.advance(0, note="  ".join(f"{x} {line[x]:.3f}" for x in ("loss", "hinge") if x in line))
                if milestone and validate is not None:
                    line |= validate()
                    _check_finite(line, run)
                    at.record(loss := line["valid_loss"], scheduled)
                    bar.print(f"step {at.step:,}: validation loss {loss:.4f}, best at step {at.best_step:,}")
                run.log({"step": at.step, **data.place(lap), **line})
                meter = Meter(step.device)

            # Saving changes neither the training nor the log, so it may depend on clocks and signals.
            watch.look()
            if watch.status:
                bar.print(f"saving step {at.step:,} before stopping; Ctrl-C twice ends at once")
            if milestone or watch.overdue or _due(at.step, recipe.save_every):
                _check_finite(meter.sums() | {"largest weight or moment": step.optimizer.largest()}, run)
                if milestone:
                    at.validated_step = at.step
                if validate is None:
                    at.best_step = at.step
                with watch.saving():
                    run.save(step, meter, export)

            just_in_time = watch.status == OUT_OF_TIME and finished(recipe, data, at)
            if watch.status and not just_in_time:
                stopped = Stopped(watch.status, run.path, at)
                bar.print(str(stopped))
                raise stopped
    return at


def finished(recipe: Recipe, data: Feed, at: Position) -> bool:
    out_of_patience = 0 < recipe.patience <= at.stale and at.epoch >= recipe.min_epochs
    return 0 < recipe.max_steps <= at.step or 0 < data.laps <= at.epoch or out_of_patience


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _check_finite(values: Mapping[str, float], run: Run) -> None:
    if spoilt := [name for name, x in values.items() if not math.isfinite(x)]:
        start = f" from --init {run.last}" if run.last.exists() else ""
        raise ValueError(
            f"the {spoilt[0]} was not finite by step {run.position.step:,}, and nothing of that was saved: "
            f"train into another --out{start}, with a lower learning_rate or with clip_norm"
        )
