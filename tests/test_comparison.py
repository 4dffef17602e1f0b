"""`cfe compare` gives what the single commands give, and does nothing twice."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from sacrebleu import corpus_chrf
from transformers import AutoTokenizer

from cfe_core.cli import main
from cfe_core.comparison import Comparison, experiment
from cfe_core.comparison.systems import chosen
from cfe_core.data.prepare import prepare
from cfe_core.evaluate import report, tally
from cfe_core.evaluate.streaming import load_search, translations
from cfe_core.teacher import Teacher
from cfe_core.train import Recipe
from tests.pretrained import language_model, write_lines
from tests.teacher.test_refine import CHAT
from tests.tokenizers import ENGLISH, GERMAN, published

RECIPE = """
width = 32
layers = 1
heads = 2
feed_forward = 32
positions = 64
learning_rate = 0.02
warmup_steps = 5
batch_tokens = 256
beam = 3
"""
SOURCES, REFERENCES = GERMAN[:4], ENGLISH[:4]
SYSTEMS = ["tx", "tx-on", "cfe=2", "rerank", "cfe+rerank=2", "refine", "ss", "cass", "tfn", "no-cl"]


@pytest.fixture(scope="module", autouse=True)
def quick():
    """Plots and p-values have tests of their own, and would take a third of the time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "plot", lambda _, file: file.touch())
        patch.setattr(tally, "TRIALS", 10)
        yield


@pytest.fixture(scope="module")
def done(tmp_path_factory):
    """A comparison that the command has run."""
    folder = tmp_path_factory.mktemp("comparison")
    for name, lines in {"de": GERMAN[:60], "en": ENGLISH[:60], "src": SOURCES, "ref": REFERENCES}.items():
        write_lines(folder / name, lines)
    prepare([folder / "de"], [folder / "en"], folder / "data", vocab_size=200)
    prepare([folder / "src"], [folder / "ref"], folder / "valid", tokenizer=folder / "data")
    llm = published("gpt2", folder)
    tokenizer = AutoTokenizer.from_pretrained(llm, chat_template=CHAT)
    tokenizer.save_pretrained(llm)
    language_model(len(tokenizer), max_position_embeddings=512).save_pretrained(llm)
    (folder / "first.toml").write_text(f"{RECIPE}max_steps = 40")
    (folder / "then.toml").write_text(f"{RECIPE}max_steps = 4\nbleu_pairs = 2")

    paths = {"pretrain": "first.toml", "data": "data", "valid": "valid", "source": "src", "reference": "ref"}
    options = [f"--{option}={folder / name}" for option, name in (paths | {"out": "out"}).items()]
    options += [f"--teacher={llm}", "--seeds=1", *(f"--system={name}" for name in SYSTEMS)]
    with pytest.raises(SystemExit) as end:
        main(["compare", str(folder / "then.toml"), *options])
    assert end.value.code == 0
    recipes = (Recipe.load(folder / name) for name in ("then.toml", "first.toml"))
    data = folder / "data", folder / "valid"
    return Comparison(*recipes, *data, SOURCES, [REFERENCES], str(llm), folder / "out", SYSTEMS, seeds=1)


@pytest.fixture
def again(done, tmp_path):
    return replace(done, out=shutil.copytree(done.out, tmp_path / "out"))


def lines_of(comparison, name):
    return (comparison.out / "translations" / f"{name}.txt").read_text("utf-8").split("\n")[:-1]


def results(comparison):
    rows = map(json.loads, (comparison.out / "results.jsonl").read_text().splitlines())
    return {row["system"]: row for row in rows}


def test_each_run_has_its_objective_its_seed_and_the_one_pretrained_model(done):
    found, initial = {}, set()
    for run in (done.out / "runs").iterdir():
        recipe = json.loads((run / "recipe.json").read_text())
        found[run.name] = recipe["objective"], recipe["seed"]
        initial.add(json.loads((run / "last/trainer/state.json").read_text())["identity"]["initial model"])
    expected = {f"{name}-1": (name, 1) for name in ("cfe", "ss", "cass", "tfn", "no-cl")}
    assert found == expected | {"cfe-2": ("cfe", 2), "tx-on-1": ("mle", 1)}
    assert len(initial) == 1


def test_scheduled_sampling_runs_its_course_in_a_run_that_is_shorter_than_the_horizon(done):
    first, *_, last = map(json.loads, (done.out / "runs/ss-1/log.jsonl").read_text().splitlines())
    assert first["gold_share"] > 0.9 > 0.5 > last["gold_share"]  # the mean of steps 2 to 4
    assert "were gold" not in (done.out / "report.md").read_text("utf-8")


def test_the_report_says_if_scheduled_sampling_ended_before_it_began(again):
    shutil.rmtree(again.out / "runs")
    tables = replace(again, systems=["ss"], recipe=replace(again.recipe, max_steps=0, max_epochs=1)).run()
    assert "horizon of 300,000, while over 99% of its inputs were gold" in tables


def test_each_system_is_what_cfe_translate_makes_of_its_model(done):
    llm, found = Teacher.load(done.teacher), set()
    for name, run, options in [
        ("tx", "pretrained", {}),
        ("rerank", "pretrained", {"reranker": llm}),
        ("refine", "pretrained", {"refiner": llm}),
        ("cfe-2", "runs/cfe-2", {}),
        ("cfe+rerank-1", "runs/cfe-1", {"reranker": llm}),
        ("cfe+rerank-2", "runs/cfe-2", {"reranker": llm}),
    ]:
        expected = list(translations(load_search(done.out / run), SOURCES, **options))
        assert lines_of(done, name) == expected
        found.add(tuple(expected))
    assert len(found) >= 4  # or a mix-up would not show


def test_the_results_are_those_of_the_translations_against_the_control(done):
    rows = results(done)
    assert list(rows) == [name.partition("=")[0] for name in SYSTEMS]
    seeds = [corpus_chrf(lines_of(done, f"cfe-{seed}"), [REFERENCES]).score for seed in (1, 2)]
    assert rows["cfe"]["chrf_seeds"] == pytest.approx(seeds)
    assert rows["cfe"]["chrf_delta"] == pytest.approx(sum(seeds) / 2 - rows["tx-on"]["chrf"])
    assert rows["cfe"]["counted_by"] == "nll"
    assert "Refine: of 4 answers" in (done.out / "report.md").read_text("utf-8")


def test_run_again_it_computes_nothing(done, again, monkeypatch):
    for name in ("n_best", "rerank", "refine", "compare"):
        monkeypatch.setattr(experiment, name, lambda *_, name=name, **__: pytest.fail(f"it called {name}"))
    weights = again.out / "runs/cfe-1/last/model.safetensors"
    written = weights.stat().st_mtime_ns
    again.run()
    assert (results(again), weights.stat().st_mtime_ns) == (results(done), written)


def test_a_longer_run_or_another_test_set_is_translated_anew(done, again):
    longer = replace(again, systems=["cfe"], recipe=replace(again.recipe, max_steps=30))
    for comparison in (longer, replace(longer, sources=GERMAN[4:8])):
        before = lines_of(again, "cfe-1")
        comparison.run()
        expected = list(translations(load_search(again.out / "runs/cfe-1"), comparison.sources))
        assert lines_of(again, "cfe-1") == expected != before


def test_a_run_that_has_gone_past_a_lowered_limit_is_not_reported_under_it(again):
    with pytest.raises(ValueError, match=r"cfe-1 has trained on past max_steps = 3"):
        replace(again, systems=["cfe"], recipe=replace(again.recipe, max_steps=3)).run()


def test_new_weights_under_an_llms_old_name_are_another_llm(again, tmp_path, monkeypatch):
    folder = shutil.copytree(again.teacher, tmp_path / "llm")
    comparison = replace(again, systems=["tx-on", "rerank", "refine"], teacher=str(folder))
    comparison.run()
    before, reranked, model = results(comparison), lines_of(comparison, "rerank"), Teacher.load(folder).model
    model.lm_head.weight.data *= -1
    model.save_pretrained(folder)
    monkeypatch.setattr(experiment, "refine", lambda _, drafts, seed: (["anew"] * len(drafts), 0, 0))
    comparison.run()
    llm = Teacher.load(folder)
    expected = list(translations(load_search(again.out / "pretrained"), SOURCES, reranker=llm))
    assert lines_of(comparison, "rerank") == expected != reranked
    assert lines_of(comparison, "refine") == ["anew"] * 4
    nll = llm.mean_nll(lines_of(comparison, "tx-on-1")).mean()
    assert results(comparison)["tx-on"]["nll"] == pytest.approx(nll) != before["tx-on"]["nll"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"systems": ["cfee"]}, "the nearest is 'cfe'"),
        ({"systems": ["cfe=0"]}, "NAME=SEEDS"),
        ({"systems": ["cfe", "rerank=2"]}, "has no seeds"),
        ({"systems": ["tx"]}, "needs a system that is fine-tuned"),
        ({"baseline": "cfe-printed"}, "none of the systems"),
        ({"references": [REFERENCES[:3]]}, "3"),
        ({"recipe": Recipe(beam=1, patience=1)}, "several candidates"),
        ({"recipe": Recipe()}, "nothing would end"),
        ({"start": Recipe.load("e3-tiny")}, "encoder-decoders"),
        ({"start": Recipe(row_length=64)}, "row_length does nothing"),
        ({"start": "./absent/model"}, "cannot load"),
        ({"valid": Path("absent")}, "not a folder of prepared data"),
    ],
)
def test_what_would_fail_later_is_refused_before_any_work(done, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        replace(done, out=tmp_path / "out", **changes).run()
    assert not (tmp_path / "out").exists()


def test_a_refiner_must_chat_a_model_must_fit_and_a_folder_of_other_files_is_left_alone(done, tmp_path):
    with pytest.raises(ValueError, match=r"no chat template.* as --refiner"):
        replace(done, refiner=str(published("llama", tmp_path))).run()
    with pytest.raises(ValueError, match="different tokenizers"):
        replace(done, start=tmp_path / "llama", out=tmp_path / "out").run()
    assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="holds no comparison"):
        replace(done, out=tmp_path).run()


def test_by_default_the_systems_are_the_papers_and_the_control():
    tuned = dict.fromkeys(["tx-on", "ss", "cass", "tfn", "no-cl", "cfe", "cfe+rerank"], 5)
    assert chosen([], 5) == tuned | dict.fromkeys(["tx", "refine", "rerank"], 1)
