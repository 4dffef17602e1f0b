"""Kept checkpoints, and their mean."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from cfe_core.cli import main
from cfe_core.train import averaging, train
from cfe_core.train.averaging import average
from tests.hf.test_causal import build
from tests.tokenizers import GERMAN, published
from tests.train.toy_runs import RECIPE, names_in, weights


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kept")
    recipe = replace(RECIPE, max_steps=10, valid_every=2, save_every=7, keep_checkpoints=3)
    train(recipe, corpus / "train", folder, valid=corpus / "valid")
    return folder


def assert_is_the_mean(kind, folder, models):
    mean, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert mean.lm_head.weight is mean.get_input_embeddings().weight
    states = [kind.from_pretrained(model).state_dict() for model in models]
    for name, x in mean.state_dict().items():
        assert x.equal(torch.stack([state[name] for state in states]).double().mean(0).to(x.dtype)), name
    assert AutoTokenizer.from_pretrained(folder)(GERMAN) == AutoTokenizer.from_pretrained(models[0])(GERMAN)
    return mean


def test_a_run_keeps_its_last_validated_models_and_the_command_averages_them(run, tmp_path, capsys):
    kept = [run / f"checkpoints/step-{step}" for step in (6, 8, 10)]
    assert set((run / "checkpoints").iterdir()) == set(kept)
    assert set(names_in(kept[2])) == set(names_in(run / "last")) - {"trainer"}
    torch.testing.assert_close(weights(kept[2]), weights(run / "last"), rtol=0, atol=0)
    for options, models in ([], kept), (["--last=2"], kept[1:]):  # the second replaces the first
        with pytest.raises(SystemExit, match="0"):
            main(["average", str(run), f"--out={tmp_path / 'mean'}", *options])
        assert capsys.readouterr().out == f"{tmp_path / 'mean'}: the mean of {', '.join(map(str, models))}\n"
        mean = assert_is_the_mean(AutoModelForSeq2SeqLM, tmp_path / "mean", models)
    assert mean.generation_config.num_beams == RECIPE.beam


def test_resuming_without_the_setting_removes_none(run, corpus, tmp_path):
    shutil.copytree(run, tmp_path, dirs_exist_ok=True)
    train(replace(RECIPE, max_steps=11, valid_every=2), corpus / "train", tmp_path, valid=corpus / "valid")
    assert names_in(tmp_path / "checkpoints") == ["step-10", "step-6", "step-8"]


def test_bfloat16_models_in_any_number_of_files_are_rounded_once(tmp_path, monkeypatch):
    monkeypatch.setattr(averaging, "_BLOCK", 1000)
    tokenizer, models = published("gpt2", tmp_path), [tmp_path / size for size in ("1GB", "9kB", "20kB")]
    for seed, folder in enumerate(models):
        model = build("llama", tie_word_embeddings=True, attention_dropout=seed / 10).bfloat16()
        for x in model.parameters():
            x.data.normal_(generator=torch.Generator(x.device).manual_seed(seed + x.numel()))
        model.save_pretrained(shutil.copytree(tokenizer, folder), max_shard_size=folder.name)
    average(models, tmp_path / "mean")
    assert len(list((tmp_path / "mean").glob("*.safetensors"))) > 1
    assert assert_is_the_mean(AutoModelForCausalLM, tmp_path / "mean", models).dtype == torch.bfloat16


def test_what_cannot_be_averaged_is_refused_and_nothing_is_overwritten(run, tmp_path):
    def changed(name, file, old, new):
        file = shutil.copytree(run / "best", tmp_path / name) / file
        assert old in file.read_bytes()
        file.write_bytes(file.read_bytes().replace(old, new))
        return [run / "last", file.parent]

    def with_weights(name, change):
        folder = shutil.copytree(run / "best", tmp_path / name)
        save_file(change(weights(run / "best")), folder / "model.safetensors")
        return [run / "last", folder]

    renamed = shutil.copytree(run / "best", tmp_path / "tokens")
    tokenizer = AutoTokenizer.from_pretrained(renamed)
    tokenizer.add_tokens("a new token")
    tokenizer.save_pretrained(renamed)
    for models, message in [
        ([run / "best"], "needs two models or more"),
        ([tmp_path / "absent"], "neither a model's folder nor a run's"),
        ([run / "last", renamed], "differ in tokenizer"),
        (changed("gelu", "config.json", b'"relu"', b'"gelu"'), r"in activation_function \(relu and gelu\)"),
        (changed("cut", "model.safetensors", b"F32", b"F16"), "model.safetensors is damaged"),
        (with_weights("less", lambda x: dict(list(x.items())[1:])), "differ in the shape of"),
        (
            with_weights("nan", lambda x: {k: v * torch.nan for k, v in x.items()}),
            "nan/model.safetensors has NaN",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            average(models, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="has kept 3 checkpoints: train with --set keep_checkpoints=4"):
        average([run], tmp_path / "out", last=4)
    average([run], tmp_path / "out")
    (tmp_path / "out/notes.txt").touch()
    for out in (tmp_path / "out", renamed, renamed / "config.json"):
        with pytest.raises(ValueError, match="holds something other than an earlier average"):
            average([run], out)
