"""`cfe train` beside the bare step: what batching, logging and the progress bar cost."""

import json
import statistics
import subprocess
import sys
import time

import numpy as np
import torch

from bench.translators import prepared
from cfe_core.data.batches import Batches
from cfe_core.devices import default_device
from cfe_core.hf import patch
from cfe_core.train import Recipe
from cfe_core.train.models import new_model
from cfe_core.train.step import Step

DEVICE = default_device()
LINES = 3  # logged after the first, which holds the warm-up


def bare_rates(recipe, store):
    """Tokens a second of the same steps, on batches that are already on the device."""
    step = Step(patch(new_model(recipe, store.vocabulary), label_smoothing=0.1).to(DEVICE), recipe)
    data = Batches(store.source, store.target, recipe.batch_tokens, store.vocabulary.start_id)
    epoch = data.epoch((recipe.seed, 0))[: recipe.max_steps]
    for pairs in np.arange(len(epoch)).reshape(-1, recipe.log_every):
        batches = [(data.load(epoch[n], DEVICE), data.labels_in(epoch[n])) for n in pairs]
        start = time.perf_counter()
        losses = [step([batch], tokens, 1)["loss"] for batch, tokens in batches]
        assert torch.stack(losses).isfinite().all()
        yield sum(tokens for _, tokens in batches) / (time.perf_counter() - start)


def test_train_command(benchmark, report, preset, tiny, lengths, tmp_path, trained):
    name, every = trained, 1 if tiny else preset.log_every
    settings = [f"log_every={every}", f"max_steps={every * (1 + LINES)}"] + ["batch_tokens=64"] * tiny
    recipe = Recipe.load(name, settings)
    store = prepared(tmp_path, lengths(recipe.max_steps * recipe.batch_tokens // 16), tiny)
    rates = {"ours": [], "the bare step": []}

    def both():
        run = tmp_path / f"run{len(rates['ours'])}"
        command = [sys.executable, "-m", "cfe_core.cli", "train", name, "--data", store.path, "--out", run]
        subprocess.run([*command, *(f"--set={x}" for x in settings)], check=True, capture_output=True)
        log = (run / "log.jsonl").read_text(encoding="utf-8").splitlines()
        rates["ours"] += [json.loads(line)["tokens_per_second"] for line in log[-LINES:]]
        rates["the bare step"] += list(bare_rates(recipe, store))[1:]

    benchmark.pedantic(both, rounds=1 if tiny else 3)
    report("µs", {name: 1e6 / statistics.median(x) for name, x in rates.items()})
