"""Result files, the targets' verdicts, and the docs that are written from them. The figures are made up."""

import re

import pytest
import torch

from bench import docs, floors, printing, result_file
from bench.memory import peak_mib
from bench.presets import PRESETS, label
from bench.sections import SECTIONS
from bench.targets import verdicts

SCORE, LOSS = "score[35M-4000]", "cfe_loss[tokens-2048]"


def results(cases, kind="cpu", precision="bfloat16", mode="full", text="made up", skipped=None):
    hardware = {"kind": kind, "name": "Some Chip", "threads": 2, "precision": precision}
    run = {"commit": "abc", "dirty": False, "versions": {"torch": "2"}, "preset": "cpu", "mode": mode}
    cases = {name: {"figures": {"ms": x}, "skipped": skipped or {}} for name, x in cases.items()}
    return result_file.new(hardware, run | {"text": {"name": text}, "cases": cases})


def verdict(claim, *arguments, **options):
    (row,) = (x for x in verdicts(results(*arguments, **options)) if x.claim == claim)
    return row.verdict


@pytest.fixture
def page(tmp_path):
    places = (f"<!-- results: {name} -->\nby hand: {name}\n<!-- end -->\n" for name in ("targets", *SECTIONS))
    (tmp_path / "page.md").write_text("".join(places), encoding="utf-8")
    return tmp_path / "page.md"


def test_the_docs_are_those_of_the_committed_results():
    assert docs.update(write=False) == [], "run `python -m bench docs`"


@pytest.mark.parametrize(
    ("figures", "options", "expected"),
    [
        ({"eager": 20}, {}, "met"),
        ({"eager": 19.9, "floor": 8.6}, {}, "missed"),
        ({"eager": 19.9, "floor": 8.7}, {}, "met at the floor"),
        ({"compiled": 30}, {}, "not measured"),
        ({"eager": 10}, {"precision": "float32"}, "not applicable without bfloat16; would be missed"),
    ],
)
def test_a_verdict(figures, options, expected):
    assert verdict("cfe_loss: 2× eager", {LOSS: {"ours": 10} | figures}, **options) == expected


def test_a_target_is_held_to_the_best_peer_in_the_worst_case():
    claim, good = "cfe_loss: 2× Liger and Cut Cross-Entropy", {"ours": 10, "Liger": 30, "floor": 10}
    assert verdict(claim, {LOSS: good}, "gpu", skipped={"Cut": "absent"}) == "met, with 1 peer skipped"
    assert verdict(claim, {LOSS: good, "cfe_loss[groups]": good | {"Cut": 19}}, "gpu") == "missed"


def test_a_partial_run_replaces_its_own_cases_alone(tmp_path):
    result_file.add(results({SCORE: {"ours": 1}, LOSS: {"ours": 2}}, text="first"), tmp_path)
    file = result_file.add(results({SCORE: {"ours": 3}}, text="second"), tmp_path)
    kept = result_file.cases_of(result_file.read(file))
    found = {name: (x["figures"]["ms"]["ours"], x["run"]["text"]["name"]) for name, x in kept.items()}
    assert found == {LOSS: (2, "first"), SCORE: (3, "second")}
    assert result_file.add(results({SCORE: {"ours": 3}}, precision="float32"), tmp_path) != file


def test_what_proves_nothing_is_not_kept(tmp_path):
    failed = results({SCORE: {"ours": 1}})
    failed["runs"][0]["cases"][SCORE]["failed"] = True
    for unfit, words in ((results({SCORE: {"ours": 1}}, mode="tiny"), "tiny run"), (failed, "failed")):
        with pytest.raises(ValueError, match=words):
            result_file.add(unfit, tmp_path)
    assert not list(tmp_path.iterdir())
    failed["runs"][0]["cases"] |= results({LOSS: {"ours": 2}})["runs"][0]["cases"]
    assert list(result_file.cases_of(result_file.read(result_file.add(failed, tmp_path)))) == [LOSS]


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"format": "cfe-bench", "version": 2}'])
def test_another_file_is_refused(tmp_path, text):
    (tmp_path / "other.json").write_text(text)
    with pytest.raises(ValueError, match=r"other\.json"):
        result_file.read(tmp_path / "other.json")


def test_a_comparison_shows_changes_and_what_is_not_alike():
    first = results({SCORE: {"ours": 10, "stock": 20}, LOSS: {"ours": 1}})
    text = "\n".join(printing.comparison(first, results({SCORE: {"ours": 5, "stock": 20}}, text="other")))
    assert re.search(r"ours .* -50\.0%.*\n  stock .* 2\.00× → 4\.00×", text)
    assert "the text differs" in text
    assert f"Only in the first: {LOSS}" in text


def test_the_docs_follow_the_results(page, tmp_path):
    figures = {"ours": 10, "stock, file order, 2 a batch": 50, "stock, file order, 8 a batch": 30}
    step = {"cfe_step[random-2048-float32]": {"ours": 10, "stock": 25}}
    file = result_file.add(results({SCORE: figures} | step, text="<!-- end --> | x"), tmp_path)
    plot = tmp_path / "plots" / "bench-step.png"
    assert docs.update(page, tmp_path) == [page, plot]
    text = page.read_text(encoding="utf-8")
    assert "| 35M-4000 | 10 ms | 3.00× |" in text
    assert "by hand" not in text
    assert docs.update(page, tmp_path, write=False) == []

    result_file.add(results({name: x | {"ours": 11} for name, x in step.items()}), tmp_path)
    assert docs.update(page, tmp_path, write=False) == [page, plot]
    file.unlink()
    docs.update(page, tmp_path)
    assert "3.00×" not in page.read_text(encoding="utf-8")
    assert not plot.exists()


@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_every_preset_has_every_benchmark(preset):
    assert preset.quickly().cases.keys() == PRESETS["cpu"].cases.keys()
    assert all(len(set(map(label, cases))) == len(cases) > 0 for cases in preset.cases.values())


def test_peak_memory_is_of_what_is_held_at_once():
    def work():
        held = torch.empty(3 << 20, dtype=torch.uint8)
        for mebibytes in (2, 4, 1):
            torch.empty(mebibytes << 20, dtype=torch.uint8)
        return held

    assert peak_mib(work, torch.device("cpu")) == 7


def test_the_peak_rate_is_taken_on_as_many_multiplications_as_the_floor(monkeypatch):
    counts, layers = [], [(16, 8, 40, 20), (32, 16, 24, 24)]
    monkeypatch.setattr(torch, "mm", lambda a, b, out: counts.append(len(a) * b.numel()))
    floors.products(layers, "cpu", torch.float32)()
    floors.at_the_peak_rate(layers, "cpu", torch.float32, side=16)()
    assert sum(counts[:6]) == sum(counts[6:]) > 0
