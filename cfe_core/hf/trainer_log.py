"""Adds the parts of CFE's loss to the log of `transformers`' Trainer."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.hooks import RemovableHandle
from transformers import TrainerCallback
from transformers.trainer import DEFAULT_CALLBACKS

from cfe_core.hf.loss import PackedOutput, divisor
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
        self._hook: RemovableHandle | None = None
        self._batches: list[Tensor] = []  # for each of the step's: its parts' sums, and then its tokens
        self._total, self._steps = torch.zeros(()), 0

    def on_train_begin(self, args: Any, state: Any, control: Any, *, model: Any, **_: Any) -> None:
        self._stop()  # a run that was interrupted has left its hook
        if any(vars(module).get("cfe_requires_scores") for module in model.modules()):
            self._hook = model.register_forward_hook(self._record, with_kwargs=True)

    @torch.compiler.disable
    def _record(self, model: Any, args: Any, inputs: dict[str, Any], output: Any) -> None:
        if isinstance(output, PackedOutput) and output.hinge is not None and "labels" in inputs:
            tokens = (inputs["labels"] != IGNORE).sum()
            scale = divisor(inputs["labels"], inputs.get("num_items_in_batch"))
            sums = [output[name] * (tokens if name == "open_share" else scale) for name in PARTS]
            self._batches.append(torch.stack([*sums, tokens]).float())

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._hook is None:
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
        if self._hook is not None:
            self._hook.remove()
        self._hook, self._batches, self._total, self._steps = None, [], torch.zeros(()), 0
