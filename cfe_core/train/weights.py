"""Float32 weights for the optimiser, and a working copy of the model for the products."""

import copy
from typing import Any

import torch
from torch import Tensor, nn


class Weights:
    """`working` is the model with its linear layers' weights in `dtype`; the rest shares the model's memory.

    Autocast would spend three launches on each weight of each batch. Here a few serve all of them, and
    every buffer keeps its address, as a graph needs.
    """

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        def weights_of(kind: type[nn.Module]) -> set[int]:
            return {id(module.weight) for module in model.modules() if isinstance(module, kind)}

        narrow = weights_of(nn.Linear) - weights_of(nn.Embedding)  # a look-up reads a tied head in float32
        twins: dict[int, Any] = {id(x): x for x in model.buffers()}
        for x in model.parameters():
            twins[id(x)] = nn.Parameter(x.detach().to(dtype if id(x) in narrow else x.dtype), x.requires_grad)
        self.masters = {name: x for name, x in model.named_parameters() if x.requires_grad}
        self._twins = {name: twins[id(x)] for name, x in self.masters.items()}
        self.working = copy.deepcopy(model, twins)
        self._sums = {name: torch.zeros_like(x) for name, x in self.masters.items()}
        self.gradients: dict[str, Tensor] = {}  # of the weights that this step has used

    @torch.no_grad()
    def begin_step(self) -> None:
        self.gradients = {}
        _copy(
            [(self._twins[name], x) for name, x in self.masters.items() if self._twins[name].dtype != x.dtype]
        )

    @torch.no_grad()
    def collect(self) -> None:
        """Moves the working copy's gradients into `gradients`, where a step's batches add up in float32."""
        found = {name: x.grad for name, x in self._twins.items() if x.grad is not None}
        _copy([(self._sums[name], x) for name, x in found.items() if name not in self.gradients])
        if again := [name for name in found if name in self.gradients]:
            # A sum of two types would be a launch for each weight.
            wide = {
                name: torch.empty_like(self._sums[name]) for name in again if found[name].dtype.itemsize == 2
            }
            _copy([(x, found[name]) for name, x in wide.items()])
            torch._foreach_add_([self._sums[x] for x in again], [wide.get(x, found[x]) for x in again])
        self.gradients = {
            name: x for name, x in self._sums.items() if name in found or name in self.gradients
        }
        for x in self._twins.values():
            x.grad = None


def _copy(pairs: list[tuple[Tensor, Tensor]]) -> None:
    """Copies each pair's second into its first, in a few launches for each type that is read."""
    for dtype in dict.fromkeys(source.dtype for _, source in pairs):
        targets, sources = zip(*(pair for pair in pairs if pair[1].dtype == dtype), strict=True)
        torch._foreach_copy_(targets, sources)
