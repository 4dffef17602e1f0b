import json
import math
import random
import re
from itertools import product

import numpy as np
import pytest
import torch
from sacrebleu import corpus_bleu, corpus_chrf, sentence_chrf
from transformers import AutoTokenizer

from cfe_core.evaluate.results import Counts, Row, Score, read_rows
from cfe_core.evaluate.systems import Metrics, compare
from cfe_core.evaluate.tables import table
from cfe_core.evaluate.tally import mean_tally
from tests.pretrained import language_model, write_lines
from tests.tokenizers import ENGLISH, published

REFERENCE = ENGLISH[:30]


def spoilt(seed, rate=0.2, lines=REFERENCE):
    draw = random.Random(seed).random
    return [" ".join("thing" if draw() < rate else word for word in line.split()) for line in lines]


@pytest.fixture(autouse=True)
def _fewer_trials(monkeypatch):
    monkeypatch.setattr("cfe_core.evaluate.tally.TRIALS", 1999)
    monkeypatch.setattr("cfe_core.evaluate.tally._DRAWS_AT_ONCE", 5000)


def test_seeds_give_a_mean_a_standard_error_and_a_difference():
    systems = {"new": [spoilt(seed, 0.05) for seed in range(3)], "old": [spoilt(3, 0.4), spoilt(4, 0.4)]}
    new, old = compare(systems, [REFERENCE], baseline="old")
    for metric, stock in (("bleu", corpus_bleu), ("chrf", corpus_chrf)):
        ours, theirs = ([stock(lines, [REFERENCE]).score for lines in seeds] for seeds in systems.values())
        score = new.scores[metric]
        assert score.seeds == tuple(ours)
        assert score.error == pytest.approx(np.std(ours, ddof=1) / math.sqrt(3))
        assert score.delta == pytest.approx(np.mean(ours) - np.mean(theirs))
        assert score.p == 1 / 2000
    assert (new.baseline, old.baseline, old.counts, old.scores["bleu"].p) == ("old", None, None, None)


def test_p_is_the_share_of_all_swaps_that_differ_as_much():
    reference = REFERENCE[:7]
    a, b = spoilt(0, 0.2, reference), spoilt(1, 0.2, reference)
    gaps = []
    for swaps in product((False, True), repeat=7):
        pairs = [(y, x) if swap else (x, y) for x, y, swap in zip(a, b, swaps, strict=True)]
        one, other = (corpus_bleu(side, [reference]).score for side in zip(*pairs, strict=True))
        gaps.append(abs(one - other))
    exact = np.mean(np.array(gaps) >= gaps[0])
    assert 0.05 < exact < 0.95
    p = compare({"a": [a], "b": [b]}, [reference], baseline="b")[0].scores["bleu"].p
    assert p == pytest.approx(exact, abs=4 * math.sqrt(exact * (1 - exact) / 2000))


@pytest.mark.parametrize("seeds", [(1, 1), (3, 3), (3, 1)])
def test_systems_that_are_alike_are_seldom_called_different(seeds, monkeypatch):
    monkeypatch.setattr("cfe_core.evaluate.tally.TRIALS", 199)
    draw = np.random.default_rng(0).normal
    tallies = (mean_tally(draw(size=40) + draw(size=(sum(seeds), 40)), "") for _ in range(300))
    p = np.array([tally.p_value(range(seeds[0]), range(seeds[0], sum(seeds))) for tally in tallies])
    assert np.mean(p <= 0.05) < 0.1
    assert 0.4 < np.mean(p <= 0.5) < 0.6


def test_the_same_system_or_one_line_more_is_no_evidence():
    lines = spoilt(0)
    systems = {
        "base": [lines],
        "same": [lines, lines],
        "one": [["", *lines[1:]]],
        "two": [["", "", *lines[2:]]],
    }
    _, same, one, two = compare(systems, [REFERENCE], baseline="base")
    assert [(score.delta, score.p) for score in same.scores.values()] == [(0, 1), (0, 1)]
    assert same.counts == Counts("chrf", 0, 30, 0)
    assert one.scores["bleu"].p == 1
    assert two.scores["chrf"].p == pytest.approx(0.5, abs=0.05)


def test_lines_are_counted_seed_by_seed_or_else_over_all_pairs():
    seeds = [spoilt(0), spoilt(1)]
    systems = {"base": seeds, "same": seeds, "first": seeds[:1]}
    _, same, first = compare(systems, [REFERENCE], baseline="base")
    assert same.counts == Counts("chrf", 0, 30, 0)
    a, b = (np.array([sentence_chrf(x, [y]).score for x, y in zip(s, REFERENCE, strict=True)]) for s in seeds)
    assert first.counts == Counts("chrf", sum(a > b) / 2, 15 + sum(a == b) / 2, sum(a < b) / 2)


def test_fluency_is_a_mean_over_sentences_of_the_stock_models_loss(tmp_path):
    folder, model = published("gpt2", tmp_path), language_model(420)
    model.save_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)

    @torch.no_grad()
    def stock(line):
        ids = torch.tensor([[tokenizer.bos_token_id, *tokenizer(line + "\n")["input_ids"]]])
        return model(ids, labels=ids).loss.item()

    base, new = REFERENCE[:8], ["", *REFERENCE[1:3], *ENGLISH[50:55]]
    metrics = Metrics(llm=folder, dtype=torch.float32)
    row = compare({"base": [base], "new": [new]}, [base], metrics, baseline="base")[1]
    ours, theirs = (np.array([stock(line) for line in lines]) for lines in (new, base))
    assert row.scores["nll"].mean == pytest.approx(ours.mean(), rel=1e-5)
    assert row.scores["perplexity"].mean == pytest.approx(np.exp(ours).mean(), rel=1e-4)
    assert row.counts == Counts("nll", sum(ours < theirs), 2, sum(ours > theirs))
    assert row.counts.better != row.counts.worse


@pytest.mark.parametrize(
    ("systems", "options", "message"),
    [
        ({}, {}, "at least one system"),
        ({"a": REFERENCE}, {}, r"pass \[lines\]"),
        ({"a": [REFERENCE, REFERENCE[:3]]}, {}, "3 hypotheses of a"),
        ({"a": [REFERENCE]}, {"baseline": "b"}, "none of the systems: a"),
        ({"a": [REFERENCE]}, {"sources": ["x"]}, "1 source lines"),
    ],
)
def test_systems_that_do_not_line_up_are_refused(systems, options, message):
    with pytest.raises(ValueError, match=message):
        compare(systems, [REFERENCE], **options)


ROWS = [
    Row("tx", {"bleu": Score((26.0,), "a|b"), "nll": Score((4.25,), "llm")}),
    Row(
        "<b>|$x$_\n",
        {"bleu": Score((26.25, 26.75), "a|b", 0.5, 0.0123), "nll": Score((4.0, 4.2), "llm", -0.15, 1.0)},
        "tx",
        Counts("nll", 477.5, 95.0, 427.5),
    ),
]


def test_rows_come_back_from_json(tmp_path):
    lines = [row.to_json() for row in ROWS]
    assert read_rows(write_lines(tmp_path / "results", [*lines, ""])) == ROWS
    line = json.loads(lines[1])
    assert (line["bleu"], line["bleu_error"], line["signature"]) == (26.5, pytest.approx(0.25), "a|b")
    for damaged in (
        "[]",
        "3",
        "{}",
        lines[1][:-9],
        lines[1].replace("26.25", '"x"'),
        lines[1].replace("_p", ""),
    ):
        with pytest.raises(ValueError, match="line 2: expected"):
            read_rows(write_lines(tmp_path / "results", [lines[0], damaged]))


def test_tables_give_errors_and_differences_and_keep_names_as_text():
    cells = [re.split(r"  +", line) for line in table(ROWS).splitlines()]
    assert cells[:3] == [
        ["system", "seeds", "BLEU", "NLL"],
        ["tx", "1", "26.00", "4.250"],
        [r"<b>|$x$_\n", "2", "26.50 ± 0.25", "4.100 ± 0.100"],
    ]
    assert cells[5][1:] == ["+0.50 (0.0123)", "-0.150 (1.0000)", "477.5", "95", "427.5"]
    page = table(ROWS, markdown=True)
    assert r"| \<b\>\|\$x\$\_\\n | 2 | 26.50 ± 0.25 | 4.100 ± 0.100 |" in page.splitlines()
    assert "    BLEU signature: a|b" in page.splitlines()
