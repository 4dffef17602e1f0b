"""Each script in examples/ runs, on tiny models, and trains on our kernels."""

import runpy
from pathlib import Path

import pytest
import torch
import transformers

from tests.hf import test_causal, test_patch
from tests.hf.calls import ATTENTION
from tests.tokenizers import published
from tests.trainers import runs

pytestmark = [runs.on_the_cpu, pytest.mark.filterwarnings("ignore:.*(does not have many workers|LeafSpec)")]
EXAMPLES = Path(__file__).parents[2] / "examples"
# The packages that each needs, and the models that it is given.
SCRIPTS = {
    "seq2seq_trainer": (["datasets"], ["translator", "language model"]),
    "trainer": (["datasets"], ["language model"]),
    "sft_trainer": (["datasets", "trl"], ["language model"]),
    "lightning_module": (["lightning"], ["translator", "language model"]),
    "accelerate_loop": ([], ["translator"]),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent, shape = tmp_path_factory.mktemp("models"), {"vocab_size": 420, "max_position_embeddings": 256}
    folders = {"translator": published("bart", parent), "language model": published("gpt2", parent)}
    test_patch.build("bart", **shape).float().save_pretrained(folders["translator"])
    test_causal.build("llama", **shape).save_pretrained(folders["language model"])
    return folders


def test_none_is_left_out():
    assert {file.stem for file in EXAMPLES.glob("*.py")} == {*SCRIPTS, "own_model"}


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_trains_and_saves_a_stock_model(script, folders, calls, tmp_path, monkeypatch, capsys):
    packages, models = SCRIPTS[script]
    for package in packages:
        pytest.importorskip(package)
        monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path) if package == "datasets" else None
    arguments = [*(folders[model] for model in models), EXAMPLES / "pairs.jsonl", tmp_path / "out"]
    monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
    runpy.run_path(str(EXAMPLES / f"{script}.py"))
    assert calls[ATTENTION]
    assert ("hinge" in capsys.readouterr().out) == (len(models) == 2)
    kind = transformers.AutoModelForSeq2SeqLM if "translator" in models else transformers.AutoModelForCausalLM
    before, after = (kind.from_pretrained(folder) for folder in (arguments[0], arguments[-1]))
    assert not torch.equal(before.lm_head.weight, after.lm_head.weight)


def test_a_model_of_ones_own(calls):
    with torch.compiler.set_stance(force_backend="aot_eager"):  # all of the tracing, and no C++
        assert runpy.run_path(str(EXAMPLES / "own_model.py"))["loss"] < 0.5
    assert calls.keys() == runs.KERNELS["marian"]
