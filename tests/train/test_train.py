"""Whole runs, on the toy corpus."""

import os
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from cfe_core.cli import main
from cfe_core.devices import default_device
from cfe_core.evaluate.decoding import load_translator, translate
from cfe_core.train import train, validation
from cfe_core.train.step import Step
from tests.hf.test_patch import build
from tests.tokenizers import ENGLISH, GERMAN, LANGUAGES, published
from tests.train.toy_runs import RECIPE, SMALL, log_of, prepared, weights


def test_plain_transformers_loads_a_run_and_gives_its_loss_and_translations(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("cfe_core.train.validation._LOGITS", 0)
    monkeypatch.setattr("cfe_core.train.validation._FEWEST_ROWS", 50)
    recipe = replace(RECIPE, max_steps=40, precision="float32", smoothing="torch")
    end = train(recipe, corpus / "train", tmp_path, valid=corpus / "valid")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "best").to(default_device())
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "best")
    batch = tokenizer(GERMAN[60:80], text_target=ENGLISH[60:80], padding=True, return_tensors="pt").to(
        model.device
    )
    labels = batch.pop("labels")
    labels[labels == tokenizer.pad_token_id] = -100
    logits = model(**batch, labels=labels).logits
    loss = torch.nn.functional.cross_entropy(logits.transpose(1, 2), labels, label_smoothing=0.1)
    assert end.best_loss == pytest.approx(loss.item(), rel=1e-4)
    assert end.best_loss < log_of(tmp_path)[0]["loss"] - 1
    (best,) = (line for line in log_of(tmp_path) if line["step"] == end.best_step)
    hits = (logits.argmax(2) == labels)[labels >= 0].double()
    assert 0 < best["valid_accuracy"] == pytest.approx(hits.mean().item())
    saved = model.generation_config
    assert (saved.num_beams, saved.length_penalty, saved.early_stopping, saved.max_length) == (
        2,
        0.6,
        True,
        96,
    )
    plain = tokenizer.batch_decode(model.generate(**batch), skip_special_tokens=True)
    assert translate(*load_translator(tmp_path), GERMAN[60:80]) == plain


def test_a_validation_translates_as_the_saved_model_does_whatever_the_precision(
    corpus, tmp_path, monkeypatch
):
    types = set()

    def watched(model, *arguments, generate=validation.generate_rows):
        with model.lm_head.register_forward_hook(lambda head, _, x: types.add((x.dtype, head.training))):
            return generate(model, *arguments)

    monkeypatch.setattr(validation, "generate_rows", watched)
    recipe = replace(RECIPE, max_steps=1, precision="bfloat16", bleu_pairs=1)
    train(recipe, corpus / "train", tmp_path, valid=corpus / "valid")
    assert types == {(torch.float32, False)}


def test_files_that_a_user_adds_to_a_model_outlive_its_next_save(corpus, tmp_path):
    train(replace(RECIPE, max_steps=1), corpus / "train", tmp_path)
    for name in ("best", "last"):
        (tmp_path / name / "mine").mkdir()
        (tmp_path / name / "mine" / "test.en").write_text(name)
    (tmp_path / "last" / "notes").write_text("only here")
    before = weights(tmp_path / "best")
    train(replace(RECIPE, max_steps=2), corpus / "train", tmp_path)
    assert not weights(tmp_path / "best")["model.shared.weight"].equal(before["model.shared.weight"])
    assert [(tmp_path / name / "mine/test.en").read_text() for name in ("best", "last")] == ["best", "last"]
    assert [file.parent.name for file in tmp_path.glob("*/notes")] == ["last"]


def test_cfe_fine_tuning_starts_from_the_model_and_lowers_the_hinge(corpus, tmp_path):
    train(replace(RECIPE, max_steps=30), corpus / "train", tmp_path / "base")
    train(
        replace(RECIPE, max_steps=30, objective="cfe"),
        corpus / "train",
        tmp_path / "cfe",
        init=tmp_path / "base",
    )
    base, tuned = log_of(tmp_path / "base"), log_of(tmp_path / "cfe")
    assert "hinge" not in base[0]
    assert tuned[0]["mle"] == pytest.approx(base[-1]["mle"], abs=0.3)
    assert tuned[-1]["hinge"] < tuned[0]["hinge"] - 0.3
    assert tuned[-1]["loss"] == pytest.approx(tuned[-1]["mle"] + tuned[-1]["hinge"])


@pytest.fixture
def scripted(corpus, tmp_path, monkeypatch):
    """Trains with the validation losses that it is given, one every two steps and one at the end."""

    def run(losses, **changes):
        losses = iter(losses)
        monkeypatch.setattr(Step, "measure", lambda *_: {"loss": next(losses), "hits": 0})
        recipe = replace(RECIPE, **{"max_steps": 0, "valid_every": 2, "patience": 2} | changes)
        return train(recipe, corpus / "train", tmp_path / "run", valid=corpus / "valid")

    return run


def test_patience_ends_the_run_and_best_keeps_the_best(scripted, tmp_path):
    scripted([5.0, 6.0, 4.0], max_steps=6)
    at_six = weights(tmp_path / "run/last")
    at_six = {name: x.clone() for name, x in at_six.items()}
    end = scripted([4.5, 4.0, 3.0])
    assert (end.step, end.best_step, end.best_loss) == (10, 6, 4.0)
    torch.testing.assert_close(weights(tmp_path / "run/best"), at_six, rtol=0, atol=0)
    assert not torch.equal(
        weights(tmp_path / "run/last")["model.shared.weight"], at_six["model.shared.weight"]
    )


def test_stopping_between_validations_costs_no_patience(scripted):
    scripted([5.0, 9.0], max_steps=3)
    scripted([4.0, 1.0], max_steps=5)
    assert scripted([3.0, 6.0, 6.0]).step == 10


@pytest.mark.parametrize(("limit", "epochs"), [("min_epochs", 4), ("max_epochs", 1)])
def test_limits_on_epochs(scripted, limit, epochs):
    end = scripted(range(99), **{limit: epochs})
    assert (end.epoch, end.done) == (epochs, 0)


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(corpus, tmp_path):
    with pytest.raises(ValueError, match="not finite by step"):
        train(replace(RECIPE, learning_rate=1e30, save_every=1), corpus / "train", tmp_path)
    assert all(x.isfinite().all() for x in weights(tmp_path / "last").values())


def test_another_run_or_other_files_are_never_overwritten(corpus, tmp_path):
    train(RECIPE, corpus / "train", tmp_path / "run")
    with pytest.raises(ValueError, match=r"holds another run \(learning_rate was 0.01, is 0.02\)"):
        train(replace(RECIPE, learning_rate=0.02), corpus / "train", tmp_path / "run")
    with pytest.raises(ValueError, match=r"holds another run \(data was"):
        train(RECIPE, corpus / "valid", tmp_path / "run")
    with pytest.raises(ValueError, match="is not empty and holds no run"):
        train(RECIPE, corpus / "train", tmp_path / "run/best")
    train(RECIPE, corpus / "valid", tmp_path / "other")
    train(RECIPE, corpus / "train", tmp_path / "tuned", init=tmp_path / "run")
    assert train(RECIPE, corpus / "train", tmp_path / "tuned", init=tmp_path / "run/last").step == 6
    with pytest.raises(ValueError, match=r"holds another run \(initial model was"):
        train(RECIPE, corpus / "train", tmp_path / "tuned", init=tmp_path / "other")
    shutil.rmtree(tmp_path / "run/last")
    with pytest.raises(ValueError, match="is not empty and holds no run"):
        train(RECIPE, corpus / "train", tmp_path / "run")


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_runs_no_code_and_names_its_version(corpus, tmp_path):
    train(RECIPE, corpus / "train", tmp_path)
    assert {file.suffix for file in (tmp_path / "last/trainer").iterdir()} == {".json", ".safetensors"}
    for file in ("optimizer-00-000.safetensors", "state.json"):
        torch.save(Payload(tmp_path / "ran"), tmp_path / "last/trainer" / file)
        with pytest.raises(ValueError, match=f"{file} is damaged"):
            train(replace(RECIPE, max_steps=7), corpus / "train", tmp_path)
    assert not (tmp_path / "ran").exists()
    (tmp_path / "last/trainer/state.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="has format version 2"):
        train(RECIPE, corpus / "train", tmp_path)


def test_inputs_that_do_not_belong_together_are_refused_before_anything_is_written(corpus, tmp_path):
    other, out = prepared(tmp_path, "other", slice(60), vocab_size=180).path, tmp_path / "out"
    train(RECIPE, other, tmp_path / "init")
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    build("marian").save_pretrained(shutil.copytree(other, tmp_path / "small"))
    for recipe, data, options, message in [
        (replace(RECIPE, objective="cfe"), other, {}, "CFE needs a teacher's scores"),
        (RECIPE, corpus / "train", {"valid": other}, "prepare the validation data with --tokenizer"),
        (RECIPE, corpus / "train", {"init": tmp_path / "init"}, "prepare the data with --tokenizer"),
        (RECIPE, other, {"init": tmp_path / "t5"}, "is a t5 model, and training supports marian"),
        (RECIPE, other, {"init": tmp_path / "small"}, "has embeddings for 53 tokens"),
        (replace(RECIPE, positions=8), other, {}, "prepare it with --max-length 8"),
        (replace(RECIPE, max_steps=0, patience=3), other, {}, "nothing would end this run"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(recipe, data, out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("layout", "family"),
    [
        *((layout, None) for layout in ("llama", "gpt2", "nllb", "mbart25", "marian-two")),
        *(("nllb", "m2m_100"), ("mbart25", "mbart"), ("mbart50", "mbart"), ("bart", "bart")),
    ],
)
def test_any_tokenizer_learns_a_pair_by_heart_from_scratch_or_from_its_model(layout, family, tmp_path):
    folder = published(layout, tmp_path)
    languages = dict(zip(("source_lang", "target_lang"), LANGUAGES.get(layout, ()), strict=False))
    store = prepared(tmp_path, "data", slice(2), tokenizer=folder, **languages)
    if family:
        ids = {"pad_token_id": store.vocabulary.pad_id, "eos_token_id": store.vocabulary.eos_id}
        build(
            family, vocab_size=store.vocabulary.source_size, max_position_embeddings=96, **ids
        ).save_pretrained(folder)
    recipe = replace(RECIPE, max_steps=120, decay_steps=150, dropout=0.0, log_every=50, beam=1)
    recipe = replace(recipe, valid_every=120)  # or each step would end an epoch, and save
    train(recipe, store.path, tmp_path / "run", init=folder if family else None)
    assert translate(*load_translator(tmp_path / "run"), GERMAN[:2]) == ENGLISH[:2]


def test_the_commands(corpus, tmp_path, capsys):
    def cfe(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        return stop.value.code, *capsys.readouterr()

    settings = " ".join(f"--set {key}={value}" for key, value in SMALL.items())
    data = f"--data {corpus / 'train'} --max-steps 3 --seed 5 {settings}"
    command = f"train tiny {data} --out {tmp_path / 'base'}"
    assert cfe(command)[:2] == cfe(command)[:2] == (0, f"{tmp_path / 'base/best'}: step 3 of 3\n")
    hinges = []
    for hinge in ("token", "sentence"):
        options = f"--valid {corpus / 'valid'} --init {tmp_path / 'base'} --save-every 2 --set hinge={hinge}"
        assert (
            "validation loss"
            in cfe(f"train tiny-cfe {data} {options} --set margin=50 --out {tmp_path / hinge}")[1]
        )
        assert [line["step"] for line in log_of(tmp_path / hinge)] == [1, 3]
        hinges.append(log_of(tmp_path / hinge)[0]["hinge"])
    assert hinges[0] > 50 > 10 > hinges[1]  # a margin for each token, or for each sentence
    status, _, error = cfe(f"{command} --set hinge=word")
    assert (status, error) == (1, "error: the recipe's hinge must be one of token, sentence; got 'word'\n")
    assert "back end" in cfe("info")[1]
