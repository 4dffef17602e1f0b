"""One optimiser step: forward, backward and update, with no value read on the host."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfe_core.devices import fastest_dtype
from cfe_core.packed import PackedPairs, PackedRows
from cfe_core.train.blocks import wrap_blocks
from cfe_core.train.feeds import Loader
from cfe_core.train.graphs import Graphs, loaded_ahead
from cfe_core.train.objectives import OBJECTIVES, Context, Objective, Parts, likelihood
from cfe_core.train.optimizer import Optimizer
from cfe_core.train.parallel.pipeline import Pipeline
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.weights import Weights
from cfe_kernels import backend

Batch = PackedPairs | PackedRows


def product_type(recipe: Recipe, device: torch.device) -> torch.dtype:
    return fastest_dtype(device) if recipe.precision == "auto" else getattr(torch, recipe.precision)


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    # A cast that was cached before a capture would be missing from the graph.
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)


def can_replay(model: Any) -> bool:
    """Whether every step launches the same work on a GPU.

    A causal model's batches differ in shape, and the portable attention's work depends on the lengths.
    """
    weight = next(model.parameters())
    drops_layers = any(getattr(module, "layerdrop", 0) for module in model.modules())
    steady = model.config.is_encoder_decoder and not drops_layers
    return steady and weight.is_cuda and backend(weight).has_static_layout()


class Step:
    """AdamW on float32 weights; the products run in the recipe's precision.

    On a GPU, each batch's gradients are one replayed graph and the update is another. Ranks exchange their
    gradients between the two.
    """

    def __init__(
        self, model: Any, recipe: Recipe, objective: Objective | None = None, ranks: Ranks | None = None
    ) -> None:
        self.model, self.recipe, self.ranks = model, recipe, ranks or Ranks()
        self.objective = objective or OBJECTIVES[recipe.objective]
        self.device, layout = next(model.parameters()).device, self.ranks.layout
        self.dtype = product_type(recipe, self.device)
        self.weights = Weights(model, None if layout.splits_model else self.dtype)
        self.optimizer = Optimizer(self.weights, recipe, self.ranks)
        tokens, number = (torch.zeros((), dtype=torch.int64, device=self.device) for _ in range(2))
        self._at = Context(recipe, tokens, number)

        wrap_blocks(self.weights.working.train(), recipe.compile, recipe.activation_checkpointing)
        plain = not (layout.splits_model or recipe.activation_checkpointing or recipe.compile)
        self.graphs = Graphs(self.device) if recipe.cuda_graph and plain and can_replay(model) else None
        self._pipeline = None
        if layout.pipeline > 1:
            like = torch.empty(0, model.config.hidden_size, dtype=self.dtype, device=self.device)
            self._pipeline = Pipeline(self._stage, self.ranks, like)

    def __call__(self, batches: Iterable[Batch], tokens: int, number: int) -> Parts:
        """Step `number`, on this rank's share of batches that hold `tokens` labels in all.

        Returns means for each label. If the loss or a gradient is not finite, the weights and moments stay.
        """
        self._at.tokens.fill_(tokens)
        self._at.step.fill_(number)
        self.optimizer.learning_rate.fill_(self.recipe.learning_rate_at(number))
        batches, totals = loaded_ahead(batches, self.device), None
        if self._pipeline is None:
            for turn, batch in enumerate(batches):
                self._seed(number, turn)
                totals = self._run(self._differentiate, batch, totals)
        else:
            self._seed(number, self.ranks.place.pipeline)
            self.weights.begin_step()
            totals = dict.fromkeys(("loss", "mle"), self._pipeline.differentiate(batches))
            self.weights.collect()
        assert totals is not None
        totals = self.ranks.add_up(totals)
        self.optimizer.exchange()
        return totals | {"grad_norm": self._run(self.optimizer.update, totals["loss"])}

    def share(self, data: Loader, batches: Sequence[Any]) -> Iterator[Batch]:
        """This rank's, each loaded when it is reached."""
        return self.ranks.deal(batches, lambda batch: data.load(batch, self.device))

    def evaluate(self, batches: Iterable[Batch], tokens: int) -> float:
        """The mean smoothed NLL, without dropout."""
        return self.measure(self._likelihood, batches, tokens)["loss"]

    def measure(self, figures: Objective, batches: Iterable[Batch], tokens: int) -> dict[str, float]:
        """The sums of `figures` over all ranks' batches, which hold `tokens` labels."""
        self._at.tokens.fill_(tokens)
        self.model.eval()
        with torch.no_grad(), autocast(self.device, self.dtype):
            found = [figures(self.model, batch, self._at) for batch in loaded_ahead(batches, self.device)]
        self.model.train()
        totals = {name: torch.stack([x[name] for x in found]).sum() for name in found[0]}
        return {name: float(x) for name, x in self.ranks.add_up(totals).items()}

    def _seed(self, number: int, turn: int) -> None:
        """Dropout follows from a batch's place in the run, and not from the ranks or from a resumed state."""
        place = self.recipe.seed, number, turn * self.ranks.layout.data + self.ranks.data
        seed = int(np.random.SeedSequence(place).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def _run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return function(*arguments) if self.graphs is None else self.graphs.run(function, *arguments)

    def _likelihood(self, model: Any, batch: Batch, at: Context) -> Parts:
        if self._pipeline is None:
            return likelihood(model, batch, at)
        return {"loss": self._pipeline.evaluate(batch)}

    def _stage(self, batch: PackedRows, earlier: Tensor | None) -> Tensor:
        with autocast(self.device, self.dtype):
            result = self.model(
                packed=batch, num_items_in_batch=self._at.tokens, earlier=earlier, return_dict=True
            )
        return result.loss if self.ranks.ends_pipeline else result

    def _differentiate(self, batch: Batch, totals: Parts | None) -> Parts:
        """Adds a batch to the step's gradients and to its totals, which are None for the first."""
        if totals is None:
            self.weights.begin_step()
        with autocast(self.device, self.dtype):
            parts = self.objective(self.weights.working, batch, self._at)
        parts["loss"].backward()
        self.weights.collect()
        return {
            name: x.detach() if totals is None else x.detach() + totals[name] for name, x in parts.items()
        }
