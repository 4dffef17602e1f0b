"""The pages' figures are those of the committed result files, or of the code that derives them."""

import json
import re

import pytest

from bench import result_file
from bench.sections import by_family
from cfe_core.devices import largest_batch
from cfe_core.evaluate.results import read_rows
from cfe_core.evaluate.tables import table
from cfe_kernels import cards
from experiments import e3
from tests.docs.pages import README, ROOT
from tests.docs.stand_ins import write_files

EXPERIMENTS = ROOT / "experiments"


def text_of(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def records(file):
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def test_the_cfe_comparisons_tables_and_the_readmes_bleu_are_its_results():
    rows, page = read_rows(EXPERIMENTS / "cfe.jsonl"), text_of("cfe.md")
    scores, differences, _ = table(rows, markdown=True).split("\n\n")
    assert f"\n\n{scores}\n\n{differences}\n\n" in page
    bleu = next(row.scores["bleu"] for row in rows if row.system == "tx")
    assert bleu.signature in page
    assert f"BLEU {bleu.mean:.2f}" in README.read_text(encoding="utf-8")


def test_the_readmes_headlines_are_the_benchmarks_results():
    results = result_file.read(result_file.COMMITTED / "amd-epyc-with-avx2-2-threads-float32.json")
    cases, readme = result_file.cases_of(results), README.read_text(encoding="utf-8")
    rows = [
        ("cfe_step[random-2048-float32]", "stock, a length-sorted batch"),
        ("cfe_step[random-2048-float32]", "stock"),
        ("e3_step[20M-2048-1-1]", "stock, a length-sorted batch"),
        ("cfe_loss[tokens-2048]", "compiled"),
        ("seq2seq_trainer[marian-mle-random-16-float32]", "stock"),
        ("score[35M-4000]", "stock, file order"),
    ]
    times = [(by_family(cases[case]["figures"]["ms"]), peer) for case, peer in rows]
    assert re.findall(r"([\d.]+)×", readme) == [f"{x[peer] / x['ours']:.1f}" for x, peer in times]
    workspace = cases["workspace[16384]"]["figures"]["MiB"]
    assert re.findall(r"([\d,]+) MiB", readme) == [f"{workspace[x]:,.0f}" for x in ("ours", "eager")]


@pytest.mark.parametrize("name", ["table3", "ratios", "domain", "context"])
def test_an_e3_experiments_table_and_hardware_are_its_results(name):
    assert e3.table(records(EXPERIMENTS / f"e3-{name}.jsonl")) in text_of("e3.md")


def test_an_e3_experiments_results_name_the_hardware_that_trained_them(tmp_path, monkeypatch, capsys):
    write_files(tmp_path)
    monkeypatch.setattr(e3, "PIECES", 150)
    settings = (f"--set={x}" for x in ("width=16", "layers=1", "max_steps=1", "precision=float32"))
    command = ["domain", str(tmp_path), str(tmp_path), f"--out={tmp_path / 'out'}", "--lines=1", *settings]
    monkeypatch.setattr(e3.Prompted, "translate", lambda _, lines, **task: lines)
    for machine in ("the first machine", "a later machine"):
        monkeypatch.setattr(e3, "describe", lambda _, machine=machine: machine)
        e3.main(command)
        rows = records(tmp_path / "out/results.jsonl")
        assert [row["hardware"] for row in rows] == [["the first machine, float32"]] * 8
        assert capsys.readouterr().out == f"{e3.table(rows)}\n"


@pytest.mark.parametrize(
    ("row", "cell"),
    [
        ("memory, multiprocessors", lambda card: f"{card.memory >> 30} GiB, {card.multiprocessors}"),
        ("peak", lambda card: f"{card.flops / 1e12:g} TFLOP/s, {card.bandwidth / 1e9:,.0f} GB/s"),
        ("loss workspace", lambda card: f"{card.workspace >> 20} MiB"),
        ("fewest rows in a chunk", lambda card: f"{card.fewest_rows:,}"),
        ("largest `base-cfe` batch", lambda card: f"{largest_batch(card):,} tokens"),
    ],
)
def test_the_cards_profiles_are_the_codes(row, cell):
    assert f"| {' | '.join([row, *map(cell, cards.PROFILES)])} |" in text_of("cards.md")
