"""Adds the parts of CFE's loss to the log of `transformers`' Trainer."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback
from transformers.trainer import DEFAULT_CALLBACKS

from cfe_core.hf.loss import PackedOutput, divisor
from cfe_core.hf.subclasses import LISTENER
from cfe_core.packed import IGNORE

PARTS = ("mle", "hinge", "fluency_nll", "open_share")


def join_every_trainer() -> None:
    """Default callbacks run before TensorBoard's and its like, which miss what a user's adds to a log."""
    if LossParts not in DEFAULT_CALLBACKS:
        DEFAULT_CALLBACKS.append(LossParts)


class LossParts(TrainerCallback):
    """Logs each part as the Trainer logs the loss: the mean over steps of the mean over a step's tokens.

    It does nothing in a run whose model does not require scores.
    """

    def __init__(self) -> None:
        self._models: list[nn.Module] = []
        self._batches: list[Tensor] = []  # for each of the step's: its parts' sums, and then its tokens
        self._total, self._steps = torch.zeros(()), 0

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._stop()  # a run that was interrupted has left its listener
        self._models = [module for module in model.modules() if vars(module).get("cfe_requires_scores")]
        for module in self._models:
            setattr(module, LISTENER, self._record)  # a forward hook would follow the model into copies

    @torch.compiler.disable
    def _record(self, output: PackedOutput, labels: Tensor, num_items_in_batch: Tensor | int | None) -> None:
        tokens, scale = (labels != IGNORE).sum(), divisor(labels, num_items_in_batch)
        sums = [output[name] * (tokens if name == "open_share" else scale) for name in PARTS]
        self._batches.append(torch.stack([*sums, tokens]).float())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if not self._models:
            return
        sums = sum(
            (x.to(args.device) for x in self._batches), torch.zeros(len(PARTS) + 1, device=args.device)
        )
        if args.world_size > 1:
            dist.all_reduce(sums)
        self._total = self._total + sums[:-1] / sums[-1].clamp(min=1)
        self._steps += bool(self._batches)
        self._batches.clear()

    def on_log(self, args: Any, state: Any, control: Any, *, logs: dict[str, float], **_: Any) -> None:
        if self._steps and "loss" in logs:
            parts = dict(zip(PARTS, (self._total / self._steps).tolist(), strict=True))
            logs.update(parts)
            state.log_history[-1].update(parts)  # a copy, which was made before the callbacks ran
            self._total, self._steps = torch.zeros(()), 0

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._stop()

    def _stop(self) -> None:
        for module in self._models:
            vars(module).pop(LISTENER, None)
        self._models, self._batches, self._total, self._steps = [], [], torch.zeros(()), 0
