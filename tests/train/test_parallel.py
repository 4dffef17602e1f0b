"""On two and four CPU ranks, every layout trains as one process does."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from cfe_core.data.prepare import prepare
from cfe_core.data.scores import Scores
from cfe_core.train import Recipe, train
from tests.hf.test_causal import build
from tests.pretrained import write_lines
from tests.tokenizers import ENGLISH, GERMAN

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="its ranks run on the CPU")
SMALL = {"width": 32, "layers": 2, "heads": 4, "feed_forward": 48, "precision": "float32", "log_every": 1}
# Five batches of unequal pairs a step, so that ranks get unequal tokens and some have a turn without work.
E3 = SMALL | {"key_value_heads": 2, "tied_embeddings": False, "steps": 2, "warmup_steps": 1}
E3 |= {"accumulate": 5, "batch_rows": 1, "row_length": 64, "label_smoothing": 0.1}
CFE = SMALL | {"layers": 1, "batch_tokens": 200, "accumulate": 4, "max_steps": 4, "warmup_steps": 2}
INITIAL = {
    "deep": {"family": "llama", "num_hidden_layers": 3, "attention_bias": True},  # stages of unequal depth
    "qwen3": {"tie_word_embeddings": True},  # norms that the heads share
    "gemma": {},
    "gpt2": {},
}
# The ranks, the model, and the settings.
LAYOUTS = {
    "replicas": (2, "llama", {}),
    "shards": (2, "llama", {"shards": 2}),
    "tensor": (2, "llama", {"tensor_parallel": 2}),
    "pipeline": (2, "llama", {"pipeline_parallel": 2}),
    "tensor-compiled": (2, "llama", {"tensor_parallel": 2, "compile": True}),
    "cfe-replicas": (2, "cfe", {}),
    "gemma-tensor": (2, "gemma", {"tensor_parallel": 2}),
    "gpt2-shards": (2, "gpt2", {"shards": 0, "activation_checkpointing": True}),
    "four-cfe-replicas": (4, "cfe", {}),
    "replicas-shards": (4, "llama", {"shards": 2}),
    "replicas-pipeline": (4, "llama", {"pipeline_parallel": 2}),
    "shards-tensor": (4, "qwen3", {"shards": 2, "tensor_parallel": 2}),
    "shards-pipeline": (4, "llama", {"shards": 2, "pipeline_parallel": 2, "activation_checkpointing": True}),
    "tensor-pipeline": (4, "deep", {"tensor_parallel": 2, "pipeline_parallel": 2}),
}


def prepare_inputs(folder):
    de, en = write_lines(folder / "de", GERMAN[:60]), write_lines(folder / "en", ENGLISH[:60])
    store = prepare([de], [en], folder / "pairs", vocab_size=201, source_lang="de", target_lang="en").store
    nll = np.random.default_rng(0).choice(np.float32([0.5, 99]), len(store.target.tokens))
    store.add_scores(Scores("a teacher", nll))
    prepare([], [], folder / "text", texts=[en], tokenizer=store.path)
    run(folder, "llama", "llama")
    for family, settings in INITIAL.items():
        initial = shutil.copytree(folder / "llama/best", folder / f"initial-{family}")
        build(**{"family": family} | settings, vocab_size=store.vocabulary.target_size).save_pretrained(
            initial
        )


def job(folder, model, out, **settings):
    arguments = {"out": str(folder / out), "valid": str(folder / "pairs")}
    if model == "cfe":  # with dropout
        return "tiny-cfe", CFE | {"needs_init": False} | settings, arguments | {"data": str(folder / "pairs")}
    arguments["data"] = {name: str(folder / name) for name in ("pairs", "text")}
    return (
        "e3-tiny",
        E3 | settings,
        arguments | ({"init": str(folder / f"initial-{model}")} if model in INITIAL else {}),
    )


def run(*arguments, **settings):
    name, settings, arguments = job(*arguments, **settings)
    train(Recipe.load(name, **settings), **arguments)


def run_on(ranks, folder, jobs):
    (folder / "jobs.json").write_text(json.dumps(jobs))
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
    command = [*launcher, "--local-addr=127.0.0.1", "-m", "tests.train.parallel_worker", folder / "jobs.json"]
    result = subprocess.run(
        command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-8000:]


@functools.cache
def outcome(out, model):
    log = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    kind = AutoModelForSeq2SeqLM if model == "cfe" else AutoModelForCausalLM
    loaded, report = kind.from_pretrained(out / "last", output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(loaded).__name__]
    return [
        {key: x for key, x in line.items() if key not in ("tokens_per_second", "stage")} for line in log
    ], loaded.state_dict()


def assert_same_run(folder, out, model):
    run(folder, model, model)  # which resumes, and has ended, if an earlier case made it
    (log, weights), (expected_log, expected) = outcome(folder / out, model), outcome(folder / model, model)
    assert len(log) == 4
    for line, wanted in zip(log, expected_log, strict=True):
        # A run also validates wherever it stops.
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=2e-5), out
    for name, wanted in expected.items():
        # Attention ignores a key's bias, whose gradient is thus rounding, which Adam makes as large as any.
        if not name.endswith(("k_proj.bias", "c_attn.bias")):
            assert (weights[name] - wanted).norm() <= 1e-4 * wanted.norm(), (out, name)


def test_every_layout_gives_one_processs_losses_and_weights_and_resumes_on_any_other(tmp_path):
    """One test, since starting the ranks takes longer than all the training."""
    prepare_inputs(tmp_path)
    run(tmp_path, "deep", "relay", max_steps=1)
    relay = {
        2: {"shards": 2, "max_steps": 2},
        4: {"tensor_parallel": 2, "pipeline_parallel": 2, "max_steps": 3},
    }
    for ranks, settings in relay.items():
        chosen = {out: case[1:] for out, case in LAYOUTS.items() if case[0] == ranks}
        jobs = [job(tmp_path, model, out, **layout) for out, (model, layout) in chosen.items()]
        run_on(ranks, tmp_path, [*jobs, job(tmp_path, "deep", "relay", **settings)])
        for out, (model, _) in chosen.items():
            assert_same_run(tmp_path, out, model)
    run(tmp_path, "deep", "relay")
    assert_same_run(tmp_path, "relay", "deep")
    assert len(list((tmp_path / "tensor-pipeline/last").glob("model-*.safetensors"))) > 2
