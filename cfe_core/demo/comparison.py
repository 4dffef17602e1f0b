"""Our training step and the stock one, on the same weights and sentences. The benchmarks use these too."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cfe_core.data.batches import Batches
from cfe_core.hf import patch
from cfe_core.packed import IGNORE
from cfe_core.train.objectives import cfe, likelihood
from cfe_core.train.recipe import Recipe
from cfe_core.train.step import Step, product_type


def our_step(model: Any, recipe: Recipe, data: Batches, pairs: np.ndarray) -> Callable[[], Tensor]:
    """The trainer's own step on a copy of the model, from the token arrays on. It returns the loss."""
    model = patch(copy.deepcopy(model), label_smoothing=recipe.label_smoothing, margin=recipe.margin)
    step = Step(model, recipe, likelihood if data.scores is None else cfe)
    return lambda: step((data.load(x, step.device) for x in [pairs]), data.labels_in(pairs), 1)["loss"]


def padded(data: Batches, pairs: np.ndarray, model: Any) -> dict[str, Tensor]:
    """The same pairs as a `transformers` collator gives them."""

    def column(values: np.ndarray, side: Any, padding: float) -> Tensor:
        rows = [torch.tensor(values[side.span(pair)]) for pair in pairs]
        return pad_sequence(rows, True, padding).to(model.device)

    ids = column(data.source.tokens, data.source, -1).long()
    batch = {
        "input_ids": ids.masked_fill(ids < 0, model.config.pad_token_id),
        "attention_mask": (ids >= 0).long(),
        "labels": column(data.target.tokens, data.target, IGNORE).long(),
    }
    return batch if data.scores is None else batch | {"teacher_nll": column(data.scores.nll, data.target, 0)}


def stock_loss(
    model: Any, recipe: Recipe, labels: Tensor, teacher_nll: Tensor | None = None, **source: Tensor
) -> Tensor:
    """CFE with a hinge on each token, from plain `transformers` and `torch`; without scores, one pass."""
    memory = model.get_encoder()(**source).last_hidden_state
    inputs = {
        "attention_mask": source["attention_mask"],
        "decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels),
        "use_cache": False,
    }
    logits = model(encoder_outputs=(memory,), **inputs).logits.flatten(0, 1)
    loss = F.cross_entropy(logits, labels.flatten(), label_smoothing=recipe.label_smoothing)
    if teacher_nll is None:
        return loss
    logits = model(encoder_outputs=(torch.ones_like(memory),), **inputs).logits.flatten(0, 1)
    nll, counted = F.cross_entropy(logits, labels.flatten(), reduction="none"), labels.flatten() != IGNORE
    return loss + (F.relu(recipe.margin + nll - teacher_nll.flatten()) * counted).sum() / counted.sum()


def stock_step(
    model: Any, recipe: Recipe, batch: dict[str, Tensor], loss_of: Callable[..., Tensor] = stock_loss
) -> Callable[[], Tensor]:
    """A step on a copy of the model, with the precision and the fused optimiser that ours has."""
    model = copy.deepcopy(model).train()
    dtype, rate = product_type(recipe, model.device), recipe.learning_rate_at(1)
    optimizer = torch.optim.AdamW(
        model.parameters(), rate, (recipe.beta1, recipe.beta2), weight_decay=recipe.weight_decay, fused=True
    )

    def step() -> Tensor:
        with torch.autocast(model.device.type, dtype, enabled=dtype != torch.float32):
            loss = loss_of(model, recipe, **batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def seconds_of(work: Callable[[], object]) -> float:
    """The time of one call, the GPU's work included."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def take_turns(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median seconds, after a round to warm up. In turns, so that noise slows all alike."""
    times = [[seconds_of(work) for work in contenders.values()] for _ in range(1 + rounds)]
    return dict(zip(contenders, map(statistics.median, zip(*times[1:], strict=True)), strict=True))
