import gzip
import io
import json
import sys
from pathlib import Path

import pytest
from sacrebleu import corpus_bleu

from cfe_core.cli import main
from tests.pretrained import write_lines
from tests.public import WMT21, needs
from tests.tokenizers import ENGLISH

REFERENCE = ENGLISH[:20]
ONE, TWO = ([line.replace(word, "ünd") for line in REFERENCE] for word in ("the", "a"))


@pytest.fixture
def cfe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("cfe_core.evaluate.tally.TRIALS", 99)
    for name, lines in {"en": REFERENCE, "one": ONE, "lr=2": TWO}.items():
        write_lines(tmp_path / name, lines)

    def run(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        return stop.value.code, *capsys.readouterr()

    return run


def rows(result):
    assert result[0] == 0, result[2]
    return [json.loads(line) for line in result[1].splitlines()]


def test_files_of_one_name_are_seeds_and_a_baseline_is_a_name_or_a_file(cfe):
    one, two = (corpus_bleu(lines, [REFERENCE]).score for lines in (ONE, TWO))
    named, plain = rows(cfe("evaluate new=one lr=2 new=lr=2 new=./one --reference en --baseline new --json"))
    assert (named["system"], named["bleu_seeds"], named["bleu"]) == ("new", [one, two], (one + two) / 2)
    assert (plain["system"], plain["bleu_delta"]) == ("lr=2", pytest.approx((two - one) / 2))
    added, compared = rows(cfe("evaluate one --reference en --baseline lr=2 --json"))
    assert (added["system"], compared["bleu_delta"]) == ("lr=2", one - two)
    assert f"| one | {one:.2f} |" in cfe("evaluate one --reference en --markdown")[1]


def test_standard_input_gzip_an_encoding_and_blank_lines_at_the_end(cfe, monkeypatch):
    data = gzip.compress("\n".join([*ONE, "", ""]).encode("cp1252"))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(data)))
    (row,) = rows(cfe("evaluate - --reference en --encoding cp1252 --json"))
    assert row["bleu"] == corpus_bleu(ONE, [REFERENCE]).score


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("evaluate one --reference en --baseline tx", "none of the systems: one"),
        ("evaluate one --reference en --dtype float32", "give --llm"),
        ("evaluate one --reference en --meteor meteor-1.5.jar", "unpack meteor-1.5.tar.gz"),
        ("evaluate a=absent --reference en", "absent: No such file"),
        ("report . --results en", "en, line 1: expected"),
    ],
)
def test_a_mistake_is_one_line(cfe, command, message):
    status, out, err = cfe(command)
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_report_prints_what_evaluate_measured(cfe, tmp_path):
    Path("results").write_text(cfe("evaluate one --reference en --baseline en --json")[1])
    write_lines(tmp_path / "log.jsonl", ['{"step": 7, "loss": 1.5}'])
    status, out, _ = cfe("report . --results results")
    assert status == 0
    assert out.endswith(cfe("evaluate one --reference en --baseline en")[1])
    assert sorted(file.name for file in Path("report").iterdir()) == ["report.md", "report.png"]


@needs(WMT21)
@pytest.mark.parametrize(
    ("references", "published"),
    [
        ("A", {"bleu": [34.00, 33.97, 33.84], "chrf": [62.47, 62.55, 61.90]}),
        ("B", {"bleu": [41.89, 39.60, 40.16]}),
        ("AB", {"bleu": [53.34, 51.62, 51.92]}),
    ],
)
def test_wmt21s_published_scores(cfe, references, published, monkeypatch):
    monkeypatch.chdir(WMT21)
    systems = " ".join(f"de-en.hyp.{name}.en" for name in ("Facebook-AI", "Online-A", "Online-B"))
    options = " ".join(f"--reference de-en.ref.{name}.en" for name in references)
    results = rows(cfe(f"evaluate {systems} {options} --json"))
    assert {metric: [round(row[metric], 2) for row in results] for metric in published} == published
