"""Fused AdamW with clipping, on whatever part of the weights this rank holds."""

import math

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.parallel.sharding import SHARED_BY_HEADS
from cfe_core.train.parallel.storage import local
from cfe_core.train.recipe import Recipe
from cfe_core.train.weights import Weights


class Optimizer:
    def __init__(self, weights: Weights, recipe: Recipe, ranks: Ranks) -> None:
        self._weights, self._recipe, self._ranks = weights, recipe, ranks
        device = next(iter(weights.masters.values())).device
        self.learning_rate = torch.zeros((), device=device)  # a tensor, so that a graph sees it change
        # By each weight's name, which outlasts any order and any layout.
        self.state: dict[str, Tensor] = {}
        for name, x in weights.masters.items():
            self.state |= {f"{name}.{moment}": torch.zeros_like(x) for moment in ("exp_avg", "exp_avg_sq")}
            self.state[f"{name}.step"] = torch.zeros((), device=device)

    def exchange(self) -> None:
        """Sums the gradients of which several ranks have a part. FSDP has summed its own."""
        ranks = self._ranks
        if ranks.layout.replicas > 1:
            dist.all_reduce(self._weights.all_gradients(), group=ranks.mesh.get_group("replicas"))
        for name, x in self._weights.gradients.items():
            if ranks.layout.tensor > 1 and name.endswith(SHARED_BY_HEADS):
                dist.all_reduce(x, group=ranks.mesh.get_group("tensor"))

    @torch.no_grad()
    def update(self, loss: Tensor) -> Tensor:
        """Returns the gradients' norm. If that or the loss is not finite, nothing changes."""
        recipe, gradients, norm = self._recipe, self._weights.gradients, self._norm()
        # The fused update reads both of these, so skipping and clipping cost no pass of their own.
        skip = (~(norm + loss).isfinite()).float()
        shrink = (norm / recipe.clip_norm).clamp(min=1) if recipe.clip_norm else None
        decays = {name: recipe.weight_decay if x.dim() > 1 else 0.0 for name, x in gradients.items()}
        for decay in dict.fromkeys(decays.values()):
            names = [name for name in gradients if decays[name] == decay]
            means, squares, steps = (
                [local(self.state[f"{name}.{key}"]) for name in names]
                for key in ("exp_avg", "exp_avg_sq", "step")
            )
            adamw(
                [local(self._weights.masters[name]) for name in names],
                [gradients[name] for name in names],
                means,
                squares,
                [],
                steps,
                fused=True,
                found_inf=skip,
                grad_scale=shrink,
                lr=self.learning_rate,
                beta1=recipe.beta1,
                beta2=recipe.beta2,
                weight_decay=decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        return norm

    def largest(self) -> float:
        """The size of the largest weight or moment on any rank, with NaN as infinity.

        A finite gradient's update can overflow, and unused weights meet no other check.
        """
        parts = map(local, (*self._weights.masters.values(), *self.state.values()))
        largest = torch.stack([end for x in parts if x.numel() for end in x.aminmax()]).abs().max()
        return max(self._ranks.gather(float(largest.nan_to_num(math.inf, math.inf))))

    def _norm(self) -> Tensor:
        gradients, layout = self._weights.gradients, self._ranks.layout
        norms = torch._foreach_norm(list(gradients.values()))
        if not layout.splits_model:
            return torch.stack(norms).norm()
        own = [
            x
            for name, x in zip(gradients, norms, strict=True)
            if self._ranks.counts(self._weights.masters[name])
        ]
        squares = torch.stack([torch.zeros_like(norms[0]), *own]).square().sum()
        dist.all_reduce(squares)
        return squares.sqrt()
