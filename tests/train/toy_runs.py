"""The toy corpus as data, a small recipe, and what runs are compared by."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from cfe_core.data.prepare import prepare
from cfe_core.data.scores import Scores
from cfe_core.train import Recipe
from tests.pretrained import write_lines
from tests.tokenizers import ENGLISH, GERMAN

SMALL = {"width": 32, "layers": 1, "heads": 2, "feed_forward": 32, "positions": 96, "batch_tokens": 400}
RECIPE = Recipe(**SMALL, learning_rate=0.01, warmup_steps=4, max_steps=6, log_every=1, beam=2)
on_the_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="bit for bit is promised on the CPU only")


def prepared(folder, name, lines, **tokenizer):
    write_lines(folder / "de", GERMAN[lines])
    write_lines(folder / "en", ENGLISH[lines])
    return prepare([folder / "de"], [folder / "en"], folder / name, **tokenizer).store


def write_corpus(folder):
    """Scored pairs in `train`, and others in `valid`."""
    store = prepared(folder, "train", slice(60), vocab_size=200)
    store.add_scores(Scores("a teacher", np.full(len(store.target.tokens), 2, np.float32)))
    prepared(folder, "valid", slice(60, 80), tokenizer=store.path)
    return folder


def log_of(run):
    lines = map(json.loads, (run / "log.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in lines]


def names_in(folder):
    return sorted(x.name for x in folder.iterdir())


def weights(folder):
    return load_file(folder / "model.safetensors")


def all_of(run):
    """Every entry, hidden ones too: weights and moments as bytes, the log and the state without timings."""
    entries = {str(x.relative_to(run)): x.suffix == ".safetensors" and x.read_bytes() for x in run.rglob("*")}
    state = json.loads((run / "last/trainer/state.json").read_text())
    return entries | {"log.jsonl": log_of(run), "last/trainer/state.json": state | {"log_bytes": None}}


def assert_same_runs(run, expected, note=None):
    found = all_of(run)
    assert [name for name in found | expected if found.get(name) != expected.get(name)] == [], note
