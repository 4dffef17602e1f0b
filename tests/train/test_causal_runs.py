"""Whole runs of causal models, on the toy corpus."""

import io
import json
import re
import sys
from contextlib import suppress
from itertools import pairwise

import pytest
import torch
from sacrebleu import corpus_bleu
from transformers import AutoModelForCausalLM, AutoTokenizer, BartConfig

from cfe_core.cli import main
from cfe_core.data.examples import examples_of
from cfe_core.data.prepare import prepare
from cfe_core.data.store import Store
from cfe_core.evaluate.prompting import Prompted
from cfe_core.train import Recipe, Stopped, train
from cfe_core.train.step import Step
from experiments import e3
from tests.pretrained import language_model, write_lines
from tests.tokenizers import ENGLISH, GERMAN, published
from tests.train.toy_runs import all_of, assert_same_runs, log_of, on_the_cpu

SMALL = ["width=32", "layers=1", "heads=2", "key_value_heads=1", "feed_forward=32", "precision=float32"]
DOCUMENTS = list("aaabcc")


def recipe(*settings):
    return Recipe.load("e3-tiny", [*SMALL, "log_every=1", *settings])


def prepared(folder, count, documents=None, **tokenizer):
    de, en = write_lines(folder / "de", GERMAN[:count]), write_lines(folder / "en", ENGLISH[:count])
    names = [write_lines(folder / "names", documents)] if documents else []
    languages = {"source_lang": "de", "target_lang": "en"}
    return prepare([de], [en], folder / "pairs", documents=names, **languages, **tokenizer).store.path


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    pairs = prepared(folder, 30, vocab_size=200)
    return {
        "pairs": pairs,
        "text": prepare([], [], folder / "text", texts=[folder / "en"], tokenizer=pairs).store.path,
    }


@on_the_cpu
def test_a_run_stopped_at_every_step_of_every_stage_resumes_bit_for_bit(data, tmp_path):
    settings = "steps=3", "accumulate=2", "stages.mix.row_length=96", "attention_dropout=0.1", "log_every=2"
    named = data | {"closing": data["pairs"]}
    unbroken = train(recipe(*settings), named, tmp_path / "unbroken", valid=data["pairs"])
    for _ in range(9):
        with suppress(Stopped):
            end = train(recipe(*settings, "max_minutes=1e-9"), named, tmp_path / "run", valid=data["pairs"])
    assert end == unbroken
    assert_same_runs(tmp_path / "run", all_of(tmp_path / "unbroken"))
    stages = {line["step"]: line["stage"] for line in log_of(tmp_path / "run")}
    assert stages == {1: "ntp", 2: "ntp", 3: "ntp", 4: "mix", 6: "mix", 8: "closing", 9: "closing"}


@on_the_cpu
def test_a_run_that_has_ended_takes_a_further_stage_and_no_other_change(data, tmp_path):
    named = data | {"closing": data["pairs"]}
    train(recipe("steps=2"), named, tmp_path / "unbroken")
    assert train(recipe("steps=2"), data, tmp_path / "run").step == 4
    assert train(recipe("steps=2"), named, tmp_path / "run").step == 6
    assert_same_runs(tmp_path / "run", all_of(tmp_path / "unbroken"))
    other = prepared(tmp_path, 29, tokenizer=data["pairs"])
    for setting, given, message in [
        ("steps=2", data, "the stages were ntp, mix, closing, are ntp, mix"),
        ("steps=2", named | {"closing": other}, "in the stage closing, data closing was"),
        ("stages.mix.learning_rate=1", named, "in the stage mix, learning_rate was 0.0015, is 1"),
        ("stages.mix.data.text.weight=3", named, "in the stage mix, the span of pairs was rows 0 to 8, is"),
        ("data.pairs.direction=backward", named, "pairs was de en forward sentence, is de en backward"),
        ("batch_rows=4", named, "batch_rows × accumulate was 8, is 4"),
        ("clip_norm=1", named, "clip_norm was 0.5, is 1"),
    ]:
        with pytest.raises(ValueError, match=f"holds another run .*{message}"):
            train(recipe("steps=2", setting), given, tmp_path / "run")


def test_after_the_advice_on_memory_each_step_reads_the_same_rows(data, tmp_path, monkeypatch):
    settings = "steps=3", "batch_rows=9"
    train(recipe(*settings), data, tmp_path / "unbroken")
    train(recipe(*settings, "max_steps=4"), data, tmp_path / "run")
    with monkeypatch.context() as full, pytest.raises(OSError, match="out of memory") as error:
        full.setattr(Step, "__call__", lambda *_: torch.empty(1 << 58))
        train(recipe(*settings), data, tmp_path / "run")
    advice = re.findall(r"--set (\S+=\w+)", str(error.value))[:2]
    assert advice == ["stages.mix.batch_rows=3", "stages.mix.accumulate=3"]
    train(recipe(*settings, *advice), data, tmp_path / "run")
    found, wanted = ([line["loss"] for line in log_of(tmp_path / x)] for x in ("run", "unbroken"))
    assert found == pytest.approx(wanted, rel=1e-5)


def test_plain_transformers_loads_a_run_and_gives_its_loss_and_translations(data, tmp_path):
    end = train(recipe("steps=15", "learning_rate=0.02", "beam=2"), data, tmp_path, valid=data["pairs"])
    model, tokenizer = (x.from_pretrained(tmp_path / "best") for x in (AutoModelForCausalLM, AutoTokenizer))
    prompts = [[*tokenizer(f"en: {line}").input_ids, tokenizer.eos_token_id] for line in GERMAN[:30]]
    total = count = 0
    for prompt, line in zip(prompts, ENGLISH, strict=False):
        target = [*tokenizer(line, add_special_tokens=False).input_ids, tokenizer.eos_token_id]
        labels = torch.tensor([[-100] * len(prompt) + target])
        total += model(torch.tensor([prompt + target]), labels=labels).loss.item() * len(target)
        count += len(target)
    assert end.best_loss == pytest.approx(total / count, rel=1e-4)
    assert end.best_loss < log_of(tmp_path)[0]["loss"] - 1
    plain = [model.generate(torch.tensor([x]))[0, len(x) :] for x in prompts[:3]]
    ours = Prompted.load(tmp_path).translate(GERMAN[:3])
    assert ours == [tokenizer.decode(x, skip_special_tokens=True) for x in plain]


@pytest.mark.parametrize(("layout", "family"), [("gpt2", "gpt2"), ("llama", "llama"), ("gpt2", None)])
def test_a_checkpoint_or_a_new_model_learns_both_directions_by_heart_and_stops(layout, family, tmp_path):
    folder = published(layout, tmp_path)
    own = AutoTokenizer.from_pretrained(folder)
    if family:
        model = language_model(len(own), family)
        model.config.initializer_range = 0.02
        AutoModelForCausalLM.from_config(model.config).save_pretrained(folder)
    pairs = prepared(tmp_path, 2, tokenizer=folder)
    settings = recipe(
        "schedule=sup", "data.pairs.direction=both", "steps=100", "batch_rows=2", "learning_rate=0.02"
    )
    train(settings, pairs, tmp_path / "run", init=folder if family else None)
    translator = Prompted.load(tmp_path / "run")
    assert translator.translate([GERMAN[0], " ", GERMAN[1]]) == [ENGLISH[0], "", ENGLISH[1]]
    assert translator.translate(ENGLISH[:2], target_lang="de", beam=2) == GERMAN[:2]
    if family:
        assert AutoTokenizer.from_pretrained(tmp_path / "run/best")(GERMAN[0]) == own(GERMAN[0])
    with pytest.raises(ValueError, match="translates de to en, en to de; got any to fr"):
        translator.translate(GERMAN[:1], target_lang="fr")


@pytest.mark.parametrize("template", ["sentence", "context", "document"])
@pytest.mark.parametrize("layout", ["gpt2", "learnt"])
def test_translation_reads_the_prompts_that_training_read(layout, template, tmp_path):
    pairs = prepared(tmp_path, 6, DOCUMENTS, tokenizer=published(layout, tmp_path))
    settings = recipe(
        "schedule=sup", f"data.pairs.template={template}", "row_length=512", "steps=1", "batch_rows=1"
    )
    train(settings, pairs, tmp_path / "run")
    (examples,) = examples_of(Store.open(pairs), settings.prompts, "forward", template)
    taught = [examples.ids(index)[:-labels].tolist() for index, labels in enumerate(examples.labels)]
    translator = Prompted.load(tmp_path / "run")
    task = translator.task(in_documents=template != "sentence")
    asked = translator.inputs([GERMAN[0], "", *GERMAN[1:6]], task, ["a", *DOCUMENTS])
    assert [ids for line in asked for ids in line] == taught

    long = translator.inputs([" ".join(GERMAN[:60]), GERMAN[0]], task, ["a", "a"])
    assert len(long[0]) > 1
    assert max(len(ids) for line in long for ids in line) < 512


def test_inputs_that_do_not_belong_together_are_refused_before_anything_is_written(data, tmp_path):
    other = prepared(tmp_path, 30, tokenizer=(gpt2 := published("gpt2", tmp_path)))
    language_model(420, "gpt2", n_positions=128).save_pretrained(gpt2)
    BartConfig().save_pretrained(tmp_path / "bart")
    unnamed = prepare([tmp_path / "de"], [tmp_path / "en"], tmp_path / "unnamed", tokenizer=gpt2).store.path
    for settings, named, init, message in [
        (recipe("schedule=sup"), {"pairs": other, "closing": unnamed}, None, "names its languages and"),
        (recipe(), data | {"pairs": other}, None, "different tokenizers"),
        (recipe(), data, gpt2, "prepare the data with --tokenizer"),
        (recipe("row_length=129", "concat=plain"), data, gpt2, "stages.ntp.row_length=128"),
        (recipe(), data, tmp_path / "bart", "is a bart model"),
        (recipe(), data["pairs"], None, "give --data text=DATA"),
        (recipe(), data | {"text": data["pairs"]}, None, "--data text must be text"),
        (recipe(), [(None, other), (None, other)], None, "both called pairs"),
        (recipe("needs_init=true"), data, None, "give --init"),
        (recipe("dropout=0.1"), data, None, "a llama model has no dropout"),
        (recipe("batch_tokens=99"), data, None, "batch_tokens does nothing"),
        (Recipe.load("tiny", ["concat=none"]), other, None, "concat does nothing"),
        (Recipe.load("tiny"), data, None, "takes one --data"),
        (Recipe.load("tiny"), data["text"], None, "is plain text"),
    ]:
        with pytest.raises(ValueError, match=message):
            train(settings, named, tmp_path / "out", init=init)
    assert not (tmp_path / "out").exists()


def test_the_commands(tmp_path, monkeypatch, capsys):
    def cfe(command, lines=()):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        return stop.value.code, *capsys.readouterr()

    monkeypatch.chdir(tmp_path)
    for name, lines in {"de": GERMAN[:6], "en": ENGLISH[:6], "names": DOCUMENTS}.items():
        write_lines(tmp_path / name, lines)
    assert (
        "6 pairs in 3 documents"
        in cfe("prepare --source de --target en --documents names --vocab-size 90 --out p")[1]
    )
    assert "6 texts" in cfe("prepare --text en --tokenizer p --out t")[1]
    assert json.loads(cfe("show t --json --limit 1")[1])["text"] == ENGLISH[0]
    assert json.loads(cfe("show p --json")[1].splitlines()[3])["document"] == 1
    assert "is plain text" in cfe("score t --teacher absent")[2]

    settings = " ".join(f"--set {x}" for x in [*SMALL, "data.pairs.template=context", "row_length=150"])
    status, _, report = cfe(f"train e3-tiny --data t --data pairs=p --out run {settings}")
    assert status == 0
    assert "of 6 context pairs do not fit a row of 150" in report
    assert cfe("translate run --documents names", GERMAN[:6])[1].count("\n") == 6
    assert "has no line 6" in cfe("translate run --documents names", GERMAN[:5])[2]

    moved = [" ".join(ENGLISH[:2]), "", ENGLISH[2], ENGLISH[4], ENGLISH[3], ENGLISH[5]]
    write_lines(tmp_path / "moved", moved)
    whole = [[" ".join(lines[a:b]) for a, b in pairwise([0, 3, 4, 6])] for lines in (moved, ENGLISH)]
    scores = json.loads(cfe("evaluate moved --reference en --documents names --json")[1])
    assert scores["bleu"] < scores["d_bleu"] == corpus_bleu(whole[0], whole[1:]).score < 100


def test_table_3_runs_and_resumes(tmp_path, monkeypatch, capsys):
    for name, lines in {
        "train.de": GERMAN[:40],
        "train.en": ENGLISH[:40],
        "test.de": [""],
        "test.en": ["a"],
    }.items():
        write_lines(tmp_path / name, lines)
    monkeypatch.setattr(e3, "PIECES", 150)
    command = ["table3", str(tmp_path), f"--out={tmp_path / 'out'}", *(f"--set={x}" for x in SMALL)]
    tables = []
    for limit in (1, 0, 0):
        e3.main([*command, f"--set=max_steps={limit}"])
        tables.append([line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:8]])
    assert [row[3] for row in tables[0]] == ["1"] * 6
    steps = [int(row[3]) for row in tables[1]]
    assert all(alone > packed > 1 for alone, packed in zip(steps[::2], steps[1::2], strict=True))
    assert tables[2] == tables[1]


def test_validation_pairs_that_outgrow_the_models_window_are_refused_before_training(tmp_path):
    folder = published("llama", tmp_path)
    language_model(len(AutoTokenizer.from_pretrained(folder)), "mistral", sliding_window=100).save_pretrained(
        folder
    )
    pairs = prepared(tmp_path, 2, tokenizer=folder)
    de, en = (
        write_lines(tmp_path / name, [" ".join(lines[:8])]) for name, lines in (("a", GERMAN), ("b", ENGLISH))
    )
    valid = prepare(
        [de], [en], tmp_path / "valid", tokenizer=folder, source_lang="de", target_lang="en"
    ).store
    with pytest.raises(ValueError, match=r"the validation data has segments of .* sliding_window is 100"):
        train(
            recipe("schedule=sup", "row_length=1024"), pairs, tmp_path / "run", init=folder, valid=valid.path
        )
    assert not (tmp_path / "run").exists()
