"""One optimiser step: forward, backward and update, with no value read on the host."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from cfe_core.devices import fastest_dtype
from cfe_core.packed import IGNORE, PackedPairs
from cfe_core.train.graphs import Graphs, loaded_ahead
from cfe_core.train.recipe import Recipe
from cfe_core.train.weights import Weights
from cfe_kernels import backend

# Given a model, a batch and a token count: "loss", summed over the batch and divided by that count,
# and any detached parts for the log.
Objective = Callable[[Any, PackedPairs, Tensor], Mapping[str, Tensor]]


def translation_loss(model: Any, batch: PackedPairs, tokens: Tensor) -> Mapping[str, Tensor]:
    """The objective of a patched model: smoothed NLL, and CFE's hinge if the batch has a teacher's scores."""
    parts = dict(model(packed=batch, num_items_in_batch=tokens, return_dict=True))
    if "open_share" in parts:
        parts["open_share"] = (
            parts["open_share"] * (batch.labels != IGNORE).sum() / tokens
        )  # so batches add up
    return parts


def product_type(recipe: Recipe, device: torch.device) -> torch.dtype:
    return fastest_dtype(device) if recipe.precision == "auto" else getattr(torch, recipe.precision)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A cast that was cached before a capture would be missing from the graph.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def can_replay(model: nn.Module) -> bool:
    """Whether every step launches the same work on a GPU. The portable attention's depends on the lengths."""
    weight = next(model.parameters())
    drops_layers = any(getattr(module, "layerdrop", 0) for module in model.modules())
    return weight.is_cuda and not drops_layers and backend(weight).has_static_layout()


class Step:
    """AdamW on float32 weights; the products run in the recipe's precision.

    On a GPU, each batch's gradients are one replayed graph and the update is another.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, objective: Objective = translation_loss) -> None:
        self.model, self.recipe, self.objective = model, recipe, objective
        self.device = next(model.parameters()).device
        self.dtype = product_type(recipe, self.device)
        self.weights = Weights(model, self.dtype)
        self.weights.working.train()
        self.graphs = Graphs(self.device) if recipe.cuda_graph and can_replay(model) else None
        # What changes from step to step is in tensors, where a graph sees it.
        self._tokens = torch.zeros((), dtype=torch.int64, device=self.device)
        self._learning_rate = torch.zeros((), device=self.device)
        # By each parameter's name, which outlasts any order.
        self.moments = {
            name: {"step": x.new_zeros(()), "exp_avg": torch.zeros_like(x), "exp_avg_sq": torch.zeros_like(x)}
            for name, x in self.weights.masters.items()
        }

    def __call__(self, batches: Iterable[PackedPairs], tokens: int, number: int) -> dict[str, Tensor]:
        """Step `number`, over batches that hold `tokens` labels in all. Returns means for each label.

        If the loss or a gradient is not finite, neither the weights nor the moments change.
        """
        self._tokens.fill_(tokens)
        self._learning_rate.fill_(self.recipe.learning_rate_at(number))
        totals = None
        for batch in loaded_ahead(batches, self.device):
            totals = self._run(self._differentiate, batch, totals)
        assert totals is not None
        return totals | {"grad_norm": self._run(self._update, totals["loss"])}

    @torch.no_grad()
    def evaluate(self, batches: Iterable[PackedPairs], tokens: int) -> float:
        """The mean loss, without dropout."""
        self.model.eval()
        self._tokens.fill_(tokens)
        with autocast(self.device, self.dtype):
            batches = loaded_ahead(batches, self.device)
            return float(sum(self.objective(self.model, batch, self._tokens)["loss"] for batch in batches))

    def load_moments(self, moments: dict[str, dict[str, Tensor]]) -> None:
        for name, state in moments.items():
            for key, value in state.items():
                self.moments[name][key].copy_(value)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if self.graphs is None else self.graphs.run(function, *arguments)

    def _differentiate(self, batch: PackedPairs, totals: dict[str, Tensor] | None) -> dict[str, Tensor]:
        """Adds a batch to the step's gradients and to its totals, which are None for the first."""
        if totals is None:
            self.weights.begin_step()
        with autocast(self.device, self.dtype):
            parts = self.objective(self.weights.working, batch, self._tokens)
        parts["loss"].backward()
        self.weights.collect()
        return {
            name: x.detach() if totals is None else x.detach() + totals[name] for name, x in parts.items()
        }

    @torch.no_grad()
    def _update(self, loss: Tensor) -> Tensor:
        recipe, gradients = self.recipe, self.weights.gradients
        norm = torch.nn.utils.get_total_norm(gradients.values(), foreach=True)
        # The fused update reads both of these, so skipping and clipping cost no pass of their own.
        skip = (~(norm + loss).isfinite()).float()
        shrink = (norm / recipe.clip_norm).clamp(min=1) if recipe.clip_norm else None
        decays = {name: recipe.weight_decay if x.dim() > 1 else 0.0 for name, x in gradients.items()}
        for decay in dict.fromkeys(decays.values()):
            names = [name for name in gradients if decays[name] == decay]
            means, squares, steps = (
                [self.moments[name][key] for name in names] for key in ("exp_avg", "exp_avg_sq", "step")
            )
            adamw(
                [self.weights.masters[name] for name in names],
                [gradients[name] for name in names],
                means,
                squares,
                [],
                steps,
                fused=True,
                found_inf=skip,
                grad_scale=shrink,
                lr=self._learning_rate,
                beta1=recipe.beta1,
                beta2=recipe.beta2,
                weight_decay=decay,
                eps=1e-8,
                amsgrad=False,
                maximize=False,
            )
        return norm
