"""The whole CFE training step of Transformer base: forward, backward and the optimiser."""

import copy
import dataclasses
import functools

import numpy as np
import pytest
import torch

from bench import assembly
from bench.floors import bounds
from bench.gradients import check_step
from cfe_core.data.batches import Batches
from cfe_core.data.scores import Scores
from cfe_core.data.store import Sentences
from cfe_core.demo.comparison import our_step, padded, stock_loss, stock_step
from cfe_core.devices import default_device, dtype_name, fastest_dtype
from cfe_core.hf import patch
from cfe_core.train.models import transformer
from cfe_core.train.recipe import Recipe
from cfe_core.train.step import Step

DEVICE = default_device()
SPECIAL_IDS = {"pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}


def corpus(lengths, tokens, vocabulary):
    """Random ids, in sentences of these source and target lengths."""
    generator = np.random.default_rng(0)
    source, target = (
        Sentences(generator.integers(3, vocabulary, x.sum()), np.cumsum([0, *x])) for x in lengths
    )
    # Half of the hinges are closed.
    nll = generator.choice(np.float32([1, 40]), len(target.tokens))
    return Batches(source, target, tokens, 2, Scores("random", nll))


def sorted_batch(lengths, tokens):
    """The lengths in a typical batch of a corpus sorted by length, with `tokens` on both sides together."""
    lengths = lengths[:, np.lexsort(lengths)]
    ends = lengths.sum(0).cumsum()
    # The median source among the pairs with the median target.
    middle = np.median(ends[lengths[1] == lengths[1, len(ends) // 2]])
    return lengths[:, slice(*ends.searchsorted([middle - tokens / 2, middle + tokens / 2]))]


def layers_of(model, data, pairs):
    """The step's matrix products, for `bounds`. Closed hinges have no gradients."""
    source, target = (int(side.lengths[pairs].sum()) for side in (data.source, data.target))
    open_hinges = sum(int((data.scores.nll[data.target.span(pair)] < 10).sum()) for pair in pairs)
    shapes = [(*model.lm_head.weight.shape, 2 * target, target + open_hinges)]
    for name, module in model.model.named_modules():
        if isinstance(module, torch.nn.Linear):
            reads_source = name.startswith("encoder") or name.endswith(
                ("encoder_attn.k_proj", "encoder_attn.v_proj")
            )
            rows = source if reads_source else target if "encoder_attn" in name else 2 * target
            shapes.append((*module.weight.shape, rows, rows))
    return shapes


def check_gradients(model, recipe, data, pairs, batch):
    twin = patch(copy.deepcopy(model), label_smoothing=recipe.label_smoothing, margin=recipe.margin)
    step = Step(twin, dataclasses.replace(recipe, objective="cfe"))
    ours = step, data.load(pairs, DEVICE), data.labels_in(pairs)
    check_step(*ours, model, lambda: stock_loss(model, recipe, **batch))


def test_cfe_step(race, tiny, lengths, step):
    kind, tokens, precision = step
    dtype = fastest_dtype(DEVICE) if precision == "fastest" else getattr(torch, precision)
    recipe, vocabulary = Recipe(precision=dtype_name(dtype), positions=256), 32000
    if tiny:
        recipe = dataclasses.replace(recipe, width=32, layers=1, feed_forward=32)
        vocabulary, tokens = 100, 128
    model = transformer(recipe, vocabulary, **SPECIAL_IDS).to(DEVICE)
    count = tokens // 8
    data = corpus(lengths(count)[:2] if kind == "random" else np.full((2, count), 32), tokens, vocabulary)
    pairs = data.epoch()[0]
    batch = padded(data, pairs, model)
    check_gradients(model, recipe, data, pairs, batch)
    one_pass = {name: x for name, x in batch.items() if name != "teacher_nll"}

    def patched():
        twin = patch(copy.deepcopy(model), label_smoothing=recipe.label_smoothing)
        return stock_step(twin, recipe, batch, lambda model, _, **batch: model(**batch).loss)

    def length_sorted():
        real = data.source.lengths[pairs].sum() + data.target.lengths[pairs].sum()
        alike = corpus(sorted_batch(lengths(100_000)[:2], real), tokens, vocabulary)
        return stock_step(model, recipe, padded(alike, np.arange(len(alike.source)), model))

    def agrees(name, loss, ours):
        # Loosely, since each draws its own dropout.
        other_work = name in ("stock, one pass without CFE", "stock, a length-sorted batch")
        return other_work or loss.item() == pytest.approx(ours.item(), rel=0.1 if tiny else 0.01)

    rivals = {
        "patched model in a plain loop": patched,
        "stock": lambda: stock_step(model, recipe, batch),
        "stock, one pass without CFE": lambda: stock_step(model, recipe, one_pass),
        **({"stock, a length-sorted batch": length_sorted} if kind == "random" else {}),
        **assembly.builders(model, recipe, batch),
        **bounds(layers_of(model, data, pairs), DEVICE, dtype),
    }

    # A step keeps weights, moments and perhaps a graph's pool.
    memory = dict.fromkeys(("ours", "stock"), "from its making")
    ours, rounds = functools.partial(our_step, model, recipe, data, pairs), 3 if kind == "random" else 5
    race(ours, rivals, agrees, rounds, close_rounds=0, memory=memory)
