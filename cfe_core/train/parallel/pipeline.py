"""A step's batches through the pipeline, on PyTorch's one-forward-one-backward schedule.

Every stage loads the batches for itself, so only hidden states and their gradients are sent.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

from cfe_core.packed import PackedRows
from cfe_core.train.parallel.ranks import Ranks

# Given a batch and the states from the stage before, if there is one: this stage's states, or the loss.
Forward = Callable[[PackedRows, Tensor | None], Tensor]


class Pipeline(nn.Module):
    def __init__(self, forward: Forward, ranks: Ranks, like: Tensor) -> None:
        """`like` is [0, width], in the type and on the device of what is sent."""
        super().__init__()
        self._forward, self._ranks, self._like = forward, ranks, like
        self._group, self._stage = ranks.mesh.get_group("pipeline"), ranks.place.pipeline
        self._batches: list[PackedRows] = []
        self._shape = (0, 0)  # batches, and the rows that each is padded to on its way
        self._schedule: Any = None

    def differentiate(self, batches: Iterable[Any]) -> Tensor:
        """Runs forward and backward. Returns the sum of the losses on the last stage, and 0 elsewhere."""
        self._batches = list(batches)
        longest = max(len(batch.text.ids) for batch in self._batches)
        if self._shape[0] != len(self._batches) or self._shape[1] < longest:
            self._shape = len(self._batches), 1 << (longest - 1).bit_length()
            self._schedule = self._new_schedule()
        numbers, losses = torch.arange(len(self._batches)), [self._like.new_zeros(1, dtype=torch.float32)]
        inputs, found = [] if self._stage else [numbers], list[Tensor]()
        self._schedule.step(*inputs, number=numbers, target=numbers, losses=found, return_outputs=False)
        return torch.cat(losses + found).detach().sum()

    def evaluate(self, batch: Any) -> Tensor:
        """The loss on the last stage, and 0 elsewhere."""
        earlier = None
        if self._stage:
            earlier = self._like.new_empty(len(batch.text.ids), self._like.shape[1])
            dist.recv(earlier, group=self._group, group_src=self._stage - 1)
        result = self._forward(batch, None if earlier is None else earlier.float())
        if self._ranks.ends_pipeline:
            return result
        dist.send(result.to(self._like.dtype), group=self._group, group_dst=self._stage + 1)
        return result.new_zeros((), dtype=torch.float32)

    def forward(self, earlier: Tensor, number: Tensor) -> Tensor:
        batch = self._batches[int(number)]
        tokens = len(batch.text.ids)
        result = self._forward(batch, earlier[:tokens].float() if self._stage else None)
        if self._ranks.ends_pipeline:
            return result[None]
        return F.pad(result.to(self._like.dtype), (0, 0, 0, self._shape[1] - tokens))

    def _new_schedule(self) -> Schedule1F1B:
        # Given the shapes, the schedule makes no trial run to find them.
        states = self._like.new_empty(self._shape[1], self._like.shape[1], requires_grad=True)
        loss = self._like.new_empty(1, dtype=torch.float32, requires_grad=True)
        stage = PipelineStage(
            self,
            self._stage,
            self._ranks.layout.pipeline,
            self._like.device,
            input_args=states if self._stage else torch.arange(1),
            output_args=loss if self._ranks.ends_pipeline else states,
            group=self._group,
        )
        return Schedule1F1B(stage, self._shape[0], loss_fn=lambda loss, _: loss, scale_grads=False)
