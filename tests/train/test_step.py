import copy
import dataclasses
import math

import numpy as np
import pytest
import torch

from cfe_core.data.batches import Batches
from cfe_core.data.scores import Scores
from cfe_core.data.store import Sentences
from cfe_core.demo.comparison import padded, stock_loss
from cfe_core.hf import patch
from cfe_core.train import Recipe
from cfe_core.train.step import Step
from tests.hf.test_patch import VOCABULARY, build, gradients
from tests.oracle import DEVICE

RECIPE = Recipe(
    "cfe", precision="float32", learning_rate=0.01, warmup_steps=2, weight_decay=0.1, clip_norm=0.5
)


def corpus():
    generator = np.random.default_rng(0)
    lengths = generator.integers(1, 12, (2, 10))
    source, target = (
        Sentences(generator.integers(3, VOCABULARY, x.sum()), np.cumsum([0, *x])) for x in lengths
    )
    return Batches(
        source, target, 99, 2, Scores("teacher", generator.choice(np.float32([0.5, 200]), lengths[1].sum()))
    )


def stock_model(family):
    model = build(family).float()
    model.prepare_decoder_input_ids_from_labels = lambda labels: (
        labels.roll(1, 1).clamp(min=1).index_fill(1, labels.new_zeros(1), 2)
    )
    return model


@pytest.mark.parametrize("family", ["marian", "bart", "m2m_100"])
def test_steps_over_unequal_batches_follow_a_stock_loop_on_the_merged_batch(family):
    stock, data, pairs = stock_model(family), corpus(), np.arange(10)
    step = Step(patch(copy.deepcopy(stock), label_smoothing=0.1), RECIPE)
    groups = [{"params": [x], "weight_decay": 0.1 * (x.dim() > 1)} for x in stock.parameters()]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98))
    for number, rate in enumerate([0.005, 0.01, 0.01 * math.sqrt(2 / 3), 0.01 * math.sqrt(2 / 4)], start=1):
        ours = step((data.load(x, DEVICE) for x in (pairs[:2], pairs[2:])), data.labels_in(pairs), number)
        loss = stock_loss(stock, RECIPE, **padded(data, pairs, stock))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        assert norm > 0.5
        torch.testing.assert_close((ours["loss"], ours["grad_norm"]), (loss, norm), rtol=2e-4, atol=0)
        assert ours["open_share"].item() == pytest.approx((data.scores.nll < 1).mean())


def test_a_step_that_is_not_finite_changes_nothing():
    model, data, pairs = patch(build("marian").float()), corpus(), np.arange(10)
    step = Step(model, dataclasses.replace(RECIPE, cuda_graph=False))
    step([data.load(pairs, DEVICE)], 50, 1)
    before = copy.deepcopy((model.state_dict(), step.optimizer.state))
    step.weights.working.model.encoder.layers[0].fc1.bias.register_hook(lambda gradient: gradient * math.inf)
    assert not step([data.load(pairs, DEVICE)], 50, 2)["grad_norm"].isfinite()
    torch.testing.assert_close((model.state_dict(), step.optimizer.state), before, rtol=0, atol=0)


def test_a_dropped_layer_is_not_updated_from_an_earlier_step():
    model, data, pairs = patch(build("marian").float()), corpus(), np.arange(10)
    step, weight = (
        Step(model, dataclasses.replace(RECIPE, cuda_graph=False)),
        model.model.encoder.layers[0].fc1.weight,
    )
    step([data.load(pairs, DEVICE)], 50, 1)
    step.weights.working.model.encoder.layerdrop, before = 1.0, weight.clone()
    step([data.load(pairs, DEVICE)], 50, 2)
    assert torch.equal(weight, before)


@pytest.mark.parametrize("family", ["marian", "m2m_100"])
def test_in_bfloat16_the_gradients_follow_the_latest_weights_as_closely_as_stock_autocast(family):
    stock, data, pairs = stock_model(family), corpus(), np.arange(10)
    recipe = dataclasses.replace(RECIPE, precision="bfloat16", clip_norm=0.0)
    step = Step(patch(copy.deepcopy(stock), label_smoothing=0.1), recipe)
    for number in (1, 2, 3):
        stock.load_state_dict(step.model.state_dict())
        step((data.load(x, DEVICE) for x in np.split(pairs, [2, 5])), data.labels_in(pairs), number)
    exact, batch = copy.deepcopy(stock).double(), padded(data, pairs, stock)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        loss = stock_loss(stock, recipe, **batch)
    (loss + stock_loss(exact, recipe, **batch)).backward()
    assert step.weights.working.model.decoder.layers[0].fc1.weight.dtype == torch.bfloat16
    ours, theirs, wanted = (
        torch.cat([x.flatten() for x in found.values()])
        for found in (step.weights.gradients, gradients(stock), gradients(exact))
    )
    assert (ours - wanted).norm() <= 2 * (theirs - wanted).norm()
