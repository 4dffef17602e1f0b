"""What a run does between its steps: validating, saving and resuming, beside stock parts."""

import copy
import dataclasses
import os
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from transformers import AutoModelForSeq2SeqLM

from bench.translators import prepared, translator
from cfe_core.data.batches import Batches
from cfe_core.data.store import Sentences
from cfe_core.demo.comparison import padded, stock_loss
from cfe_core.hf import patch
from cfe_core.train.models import saved_model
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.run import Run, claimed
from cfe_core.train.step import Step, autocast
from cfe_core.train.validation import validate_translator


@pytest.fixture
def store(lengths, tiny, tmp_path):
    return prepared(tmp_path, lengths(50 if tiny else 3000), tiny)


def our_step(model, recipe):
    return Step(patch(model, label_smoothing=recipe.label_smoothing), recipe)


def first_pairs(store, count, recipe):
    def first(side):
        offsets = np.cumsum([0, *side.lengths[:count]])
        return Sentences(side.tokens[: offsets[-1]], offsets)

    sides = map(first, (store.source, store.target))
    return Batches(*sides, recipe.batch_tokens, store.vocabulary.start_id, one_shape=False)


def test_validate(race, preset, tiny, store, held_out):
    name, count = held_out
    recipe, model = translator(name, store.vocabulary, tiny)
    recipe = dataclasses.replace(recipe, bleu_pairs=0)  # translating has its own benchmark
    step, data = our_step(copy.deepcopy(model), recipe), first_pairs(store, count, recipe)
    tokens, order = int(data.target.lengths.sum()), np.lexsort((data.source.lengths, data.target.lengths))
    model.eval()

    def loss_and_hits(labels, **source):
        shifted = model.prepare_decoder_input_ids_from_labels(labels)
        logits = model(**source, decoder_input_ids=shifted, use_cache=False).logits.flatten(0, 1)
        labels, smoothing = labels.flatten(), recipe.label_smoothing
        loss = F.cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing)
        return torch.stack([loss, (logits.argmax(1) == labels).sum()])

    @torch.no_grad()
    def stock(size):
        with autocast(step.device, step.dtype):
            batches = np.split(order, range(size, len(order), size))
            return (sum(loss_and_hits(**padded(data, x, model)) for x in batches) / tokens).tolist()

    def ours():
        figures = validate_translator(step, store, data)
        return [figures["valid_loss"], figures["valid_accuracy"]]

    def agrees(name, theirs, ours):
        close = 1e-4 if step.dtype == torch.float32 else 1e-2
        return theirs == pytest.approx(ours, rel=close, abs=10 * close)  # a near tie can turn a hit

    sizes = preset.by_length[-2:]
    peers = {f"stock, length-sorted, {n} a batch": lambda n=n: lambda: stock(n) for n in sizes}
    race(lambda: ours, peers, agrees, close_rounds=5, memory="of a call")


@pytest.fixture
def stepped(tiny, store, tmp_path, saved):
    """A run after one step, and a stock model with the same weights and an optimiser as large."""
    recipe, model = translator(saved, store.vocabulary, tiny)
    step, data = our_step(copy.deepcopy(model), recipe), first_pairs(store, 2, recipe)
    path, stock = tmp_path / "run", tmp_path / "stock"
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    stock_loss(model, recipe, **padded(data, np.arange(2), model)).backward()
    optimizer.step()

    def export(model, folder):
        model.save_pretrained(folder)
        store.vocabulary.save(folder)

    def save_ours():
        run.save(step, meter, lambda folder: export(step.model, folder))
        return run.last

    def save_stock():
        export(model, stock)
        torch.save(optimizer.state_dict(), stock / "optimizer.pt")
        return stock

    with claimed(path, Ranks()):
        run = Run(path, recipe, {})
        meter = run.start(step)
        step([data.load(np.arange(2), step.device)], data.labels_in(np.arange(2)), 1)
        run.position.step = 1
        model.load_state_dict(step.model.state_dict())
        yield SimpleNamespace(recipe=recipe, path=path, step=step, save_ours=save_ours, save_stock=save_stock)


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[x], second[x]) for x in first)


def test_save(race, stepped):
    def flushed():
        for file in (folder := stepped.save_stock()).iterdir():
            with file.open("r+b") as opened:
                os.fsync(opened.fileno())
        return folder

    def agrees(name, theirs, ours):
        return same(*(load_file(folder / "model.safetensors") for folder in (theirs, ours)))

    peers = {"stock": lambda: stepped.save_stock, "stock, flushed to the disk": lambda: flushed}
    race(lambda: stepped.save_ours, peers, agrees, rounds=5)


def test_resume(race, stepped):
    recipe, device = stepped.recipe, stepped.step.device
    stepped.save_ours()
    folder = stepped.save_stock()

    def ours():
        run = Run(stepped.path, recipe, {})
        step = our_step(saved_model(run.last, recipe).to(device), recipe)
        run.start(step)
        return step

    def stock():
        model = AutoModelForSeq2SeqLM.from_pretrained(folder).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        optimizer.load_state_dict(torch.load(folder / "optimizer.pt", weights_only=True))
        return model

    def agrees(name, model, step):
        moments = same(step.optimizer.state, stepped.step.optimizer.state)
        return moments and same(model.state_dict(), step.model.state_dict())

    race(lambda: ours, {"stock": lambda: stock}, agrees, rounds=5)
