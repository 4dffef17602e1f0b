"""One optimiser step: forward, backward and update, with no value read on the host."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from cfe_core.devices import fastest_dtype
from cfe_core.packed import PackedPairs
from cfe_core.train.recipe import Recipe

# Given a model, a batch and a token count: "loss", summed over the batch and divided by that count,
# and any detached parts for the log.
Objective = Callable[[Any, PackedPairs, int], Mapping[str, Tensor]]


def translation_loss(model: Any, batch: PackedPairs, tokens: int) -> Mapping[str, Tensor]:
    """The objective of a patched model: smoothed NLL, and CFE's hinge if the batch has a teacher's scores."""
    parts = dict(model(packed=batch, num_items_in_batch=tokens, return_dict=True))
    if "open_share" in parts:
        parts["open_share"] = parts["open_share"] * (len(batch.labels) / tokens)  # so that batches add up
    return parts


class Step:
    """Weights stay in float32; the products run in the recipe's precision."""

    def __init__(self, model: nn.Module, recipe: Recipe, objective: Objective = translation_loss) -> None:
        self.model, self.recipe, self.objective = model, recipe, objective
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.device = self.parameters[0].device
        self.dtype = (
            fastest_dtype(self.device) if recipe.precision == "auto" else getattr(torch, recipe.precision)
        )
        groups: list[dict[str, Any]] = [
            {"params": [x for x in self.parameters if x.dim() > 1]},
            {"params": [x for x in self.parameters if x.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer: Any = torch.optim.AdamW(
            groups,
            betas=(recipe.beta1, recipe.beta2),
            weight_decay=recipe.weight_decay,
            fused=True,
        )

    def __call__(self, batches: Iterable[PackedPairs], tokens: int, number: int) -> dict[str, Tensor]:
        """Step `number`, over batches that hold `tokens` labels in all. Returns means for each label.

        If the loss or a gradient is not finite, neither the weights nor the optimiser's state change.
        """
        self.model.train()
        totals = self._sum(batches, tokens)
        norm = torch.nn.utils.get_total_norm(
            [x.grad for x in self.parameters if x.grad is not None], foreach=True
        )
        # The fused update reads both of these, so skipping and clipping cost no pass of their own.
        self.optimizer.found_inf = (~(norm + totals["loss"]).isfinite()).float()
        if self.recipe.clip_norm:
            self.optimizer.grad_scale = (norm / self.recipe.clip_norm).clamp(min=1)
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate_at(number)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return totals | {"grad_norm": norm}

    @torch.no_grad()
    def evaluate(self, batches: Iterable[PackedPairs], tokens: int) -> float:
        """The mean loss, without dropout."""
        self.model.eval()
        return float(self._sum(batches, tokens)["loss"])

    def moments(self) -> dict[str, dict[str, Tensor]]:
        """The optimiser's state, by each parameter's name, which outlasts any order."""
        state = self.optimizer.state
        return {name: state[x] for name, x in self.model.named_parameters() if x in state}

    def load_moments(self, moments: dict[str, dict[str, Tensor]]) -> None:
        for name, state in moments.items():
            parameter = self.model.get_parameter(name)
            self.optimizer.state[parameter] = {key: x.to(parameter.device) for key, x in state.items()}

    def _sum(self, batches: Iterable[PackedPairs], tokens: int) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for batch in batches:
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                parts = self.objective(self.model, batch, tokens)
            if torch.is_grad_enabled():
                parts["loss"].backward()
            totals = {name: value.detach() + totals.get(name, 0) for name, value in parts.items()}
        return totals
