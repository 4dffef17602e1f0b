"""What a step minimises: CFE and the methods that its paper compares it with.

An objective returns "loss", summed over the batch and divided by the step's tokens, and detached parts for
the log, divided likewise. None reads a value on the host, and no shape depends on one.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfe_core.hf.encoder_decoder import decode, decoder_states, encode
from cfe_core.hf.loss import logits_of, sums_from_states
from cfe_core.hf.tables import step_tables
from cfe_core.packed import IGNORE, PackedPairs, PackedRows
from cfe_core.train.recipe import Recipe

SAMPLING_DECAY, SAMPLING_STEPS = 20_000, 300_000  # SS's k, and the length of the run that it was chosen for
UNSURE, SURE = 0.9, 0.95  # CASS's thresholds
LOOK_AHEAD_WEIGHT = 0.4  # TFN's
_LOGITS = 1 << 24  # held at a time to find the likeliest tokens

Parts = dict[str, Tensor]


class Context(NamedTuple):
    """The step that a batch belongs to. A replayed graph sees a tensor change, and not a number."""

    recipe: Recipe
    tokens: Tensor  # labels, over all of its batches and ranks
    step: Tensor


Objective = Callable[[Any, Any, Context], Parts]  # of a model, a batch and its step


def likelihood(model: Any, batch: PackedPairs | PackedRows, at: Context) -> Parts:
    """TX: the smoothed NLL. It also trains a causal model, and validates every objective."""
    return dict(model(packed=batch, num_items_in_batch=at.tokens, return_dict=True))


def cfe(model: Any, batch: PackedPairs, at: Context) -> Parts:
    """Adds a pass without the source, whose NLL a hinge pulls down to the teacher's."""
    states = decoder_states(model, batch, printed=at.recipe.second_pass == "printed")
    sums = sums_from_states(model, model.cfe_settings, states, batch)
    return _means(sums | {"open_share": sums["open_share"] * (batch.labels != IGNORE).sum()}, at)


def without_contrast(model: Any, batch: PackedPairs, at: Context) -> Parts:
    """w/o-CL: adds that pass's whole NLL, which is the hinge without a margin on a teacher's NLL of 0."""
    states = decoder_states(model, batch, printed=at.recipe.second_pass == "printed")
    sums = sums_from_states(model, model.cfe_settings._replace(margin=0.0), states, batch)
    return _means({name: sums[name] for name in ("loss", "mle", "fluency_nll")}, at)


def scheduled_sampling(model: Any, batch: PackedPairs, at: Context) -> Parts:
    """SS: ever more of the decoder's inputs are what a first pass predicted for them."""
    memory, gold = encode(model, batch)
    with torch.no_grad():
        predicted = _likeliest(model, decode(model, batch, memory, gold))
    # k / (k + exp(step / k)), with the recipe's horizon stretched to the run that k was chosen for.
    step = at.step * (SAMPLING_STEPS / at.recipe.horizon)
    chance = torch.sigmoid(math.log(SAMPLING_DECAY) - step / SAMPLING_DECAY)
    kept = (torch.rand(len(gold), device=gold.device) < chance) | (batch.decoder.positions == 0)
    inputs = _embedded(model, batch.decoder.ids.where(kept, predicted.roll(1)))
    loss = _loss(model, batch, decode(model, batch, memory, inputs))
    return _means({"loss": loss, "mle": loss.detach(), "gold_share": _count(kept, batch)}, at)


def confidence_aware_sampling(model: Any, batch: PackedPairs, at: Context) -> Parts:
    """CASS: the surer a first pass is of a position's label, the noisier that position's input is made."""
    memory, gold = encode(model, batch)
    states, embed = decode(model, batch, memory, gold), model.get_decoder().embed_tokens
    with torch.no_grad():
        predicted = logits_of(model, states).softmax(1, dtype=gold.dtype)
        confidence = predicted.gather(1, batch.labels.clamp(min=0)[:, None])
        confidence *= batch.decoder.positions[:, None] > 0  # a sentence keeps its start token
    expected = (predicted @ embed(torch.arange(predicted.shape[1], device=gold.device))).roll(1, 0)
    noisy = expected.where(confidence <= SURE, _embedded(model, _random_labels(batch)))
    first = _loss(model, batch, states)
    second = _loss(model, batch, decode(model, batch, memory, gold.where(confidence < UNSURE, noisy)))
    kept = _count(confidence[:, 0] < UNSURE, batch)
    return _means({"loss": first + second, "mle": first.detach(), "gold_share": kept}, at)


def teacher_forced_ngrams(model: Any, batch: PackedPairs, at: Context) -> Parts:
    """TFN: the decoder runs again on its own states, one position on, and predicts one token further."""
    memory, gold = encode(model, batch)
    states, text = decode(model, batch, memory, gold), batch.decoder
    # A sentence's last state has nothing to predict, so its position may be any.
    ahead = batch._replace(
        decoder=text._replace(positions=(text.positions + 1).clamp(max=text.span - 1)),
        labels=batch.labels.roll(-1).masked_fill(text.positions.roll(-1) == 0, IGNORE),
    )
    first = _loss(model, batch, states)
    second = _loss(model, ahead, decode(model, ahead, memory, states, scale=False))
    return _means({"loss": first + LOOK_AHEAD_WEIGHT * second, "mle": first.detach()}, at)


OBJECTIVES: dict[str, Objective] = {
    "mle": likelihood,
    "cfe": cfe,
    "no-cl": without_contrast,
    "ss": scheduled_sampling,
    "cass": confidence_aware_sampling,
    "tfn": teacher_forced_ngrams,
}


def _likeliest(model: Any, states: Tensor) -> Tensor:
    """The token that each of the decoder's states predicts."""
    rows = max(_LOGITS // model.lm_head.out_features, 1)
    return torch.cat([logits_of(model, chunk).argmax(1) for chunk in states.split(rows)])


def _embedded(model: Any, ids: Tensor) -> Tensor:
    table = model.get_decoder().embed_tokens
    return (step_tables(table)[0] or table)(ids)


def _loss(model: Any, batch: PackedPairs, states: Tensor) -> Tensor:
    return sums_from_states(model, model.cfe_settings, states, batch)["loss"]


def _means(sums: Parts, at: Context) -> Parts:
    return {name: total / at.tokens for name, total in sums.items()}


def _count(chosen: Tensor, batch: PackedPairs) -> Tensor:
    return (chosen & (batch.labels != IGNORE)).sum()


def _random_labels(batch: PackedPairs) -> Tensor:
    """For each position, a label of its own sentence."""
    positions = batch.decoder.positions
    starts = torch.arange(len(positions), device=positions.device) - positions
    lengths = torch.zeros_like(starts).index_add_(0, starts, torch.ones_like(starts))[starts]
    offsets = (torch.rand(len(starts), device=starts.device) * lengths).long()
    return batch.labels[starts + offsets].clamp(min=0)
