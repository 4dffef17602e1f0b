"""Float32 weights and gradients for the optimiser, and a working copy of the model for the products."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from cfe_core.train.parallel.storage import local

_ALIGNMENT = 32  # elements; the fused optimiser is slower on gradients that do not start on a boundary


class Weights:
    """`working` is the model with its linear layers' weights in `dtype`; the rest shares the model's memory.

    Autocast would spend three launches on each weight of each batch. Here a few serve all of them, and
    every buffer keeps its address, as a graph needs. Without a `dtype`, the model works itself.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype | None) -> None:
        for x in (*model.parameters(), *model.buffers()):
            # Loaded weights lie in their mapped file, which would keep its room on the disk when it is
            # replaced, and at any alignment, on which the rounding of a CPU's products may depend.
            if x.is_cpu and dtype is not None:
                x.data = x.detach().clone()
        self.masters = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self.working = model if dtype is None else _working_copy(model, dtype)
        self._twins = {name: self.working.get_parameter(name) for name in self.masters}
        parts = [local(x) for x in self.masters.values()]
        sizes = [-(-x.numel() // _ALIGNMENT) * _ALIGNMENT for x in parts]
        self._flat = parts[0].new_zeros(sum(sizes))
        rooms = zip(self.masters, parts, self._flat.split(sizes), strict=True)
        self._sums = {name: room[: x.numel()].view_as(x) for name, x, room in rooms}
        self.gradients: dict[str, Tensor] = {}  # this rank's part, for the weights that this step has used

    @torch.no_grad()
    def begin_step(self) -> None:
        self.gradients = {}
        _copy([(twin, x) for name, x in self.masters.items() if (twin := self._twins[name]).dtype != x.dtype])

    @torch.no_grad()
    def collect(self) -> None:
        """Moves the working copy's gradients into `gradients`, where a step's batches add up in float32."""
        found = {name: _own_part(x, x.grad) for name, x in self._twins.items() if x.grad is not None}
        _copy([(self._sums[name], x) for name, x in found.items() if name not in self.gradients])
        if again := [name for name in found if name in self.gradients]:
            # A sum of two types would be a launch for each weight.
            wide = {x: torch.empty_like(self._sums[x]) for x in again if found[x].dtype.itemsize == 2}
            _copy([(x, found[name]) for name, x in wide.items()])
            torch._foreach_add_([self._sums[x] for x in again], [wide.get(x, found[x]) for x in again])
        self.gradients = {
            name: x for name, x in self._sums.items() if name in found or name in self.gradients
        }
        for x in self._twins.values():
            x.grad = None

    def all_gradients(self) -> Tensor:
        """The memory of all of them, for one collective. Unused weights now count as used, with zeros."""
        for name in self._sums.keys() - self.gradients.keys():
            self._sums[name].zero_()
        self.gradients = dict(self._sums)
        return self._flat


def _own_part(weight: Tensor, gradient: Any) -> Tensor:
    # A look-up in a sharded table gives every rank the whole gradient.
    return local(
        gradient.redistribute(placements=weight.placements) if isinstance(weight, DTensor) else gradient
    )


def _working_copy(model: nn.Module, dtype: torch.dtype) -> nn.Module:
    def weights_of(kind: type[nn.Module]) -> set[int]:
        return {id(module.weight) for module in model.modules() if isinstance(module, kind)}

    narrow = weights_of(nn.Linear) - weights_of(nn.Embedding)  # a look-up reads a tied head in float32
    twins: dict[int, Any] = {id(x): x for x in model.buffers()}
    for x in model.parameters():
        twins[id(x)] = nn.Parameter(x.detach().to(dtype if id(x) in narrow else x.dtype), x.requires_grad)
    return copy.deepcopy(model, twins)


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies each pair's second into its first, in a few launches for each type that is read."""
    for dtype in dict.fromkeys(source.dtype for _, source in pairs):
        targets, sources = zip(*(pair for pair in pairs if pair[1].dtype == dtype), strict=True)
        torch._foreach_copy_(targets, sources)
