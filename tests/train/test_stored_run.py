"""A run of format version 1, written once and kept in `stored/`, opens and resumes.

It was stopped by its time limit after step 3, between two log lines. `expected.jsonl` is the log of the same
run unbroken. `python -m tests.train.test_stored_run FOLDER` writes both, for a new version's sample.
"""

import json
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoModelForSeq2SeqLM

from cfe_core.data.store import Pair, Store
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.train import Recipe, Stopped, train
from tests.train.toy_runs import log_of, weights

STORED = Path(__file__).with_name("stored") / "version-1"
# Without dropout, whose masks differ between devices.
RECIPE = Recipe(width=4, layers=1, heads=1, feed_forward=4, positions=16, dropout=0.0, precision="float32")
RECIPE = replace(RECIPE, learning_rate=0.05, warmup_steps=2, batch_tokens=16, max_steps=8, valid_every=2)


def data(folder, vocabulary):
    end = vocabulary.eos_id
    pairs = [Pair([4 + n, 4 + n % 3, end], [4 + n % 5, 4 + n // 2, end], "a") for n in range(12)]
    return Store.write(folder, vocabulary, [pairs]).path


def test_a_stored_run_opens_whole_and_resumes(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    for name in ("best", "last"):
        model, report = AutoModelForSeq2SeqLM.from_pretrained(run / name, output_loading_info=True)
        assert not any(report.values())
        assert model.model.shared.weight.equal(weights(run / name)["model.shared.weight"])
    recipe = Recipe(**json.loads((run / "recipe.json").read_text()) | {"max_minutes": 0})

    pairs = data(tmp_path / "data", Vocabulary.load(run / "last"))
    at = train(replace(recipe, max_steps=3), pairs, run, valid=pairs)
    assert (at.step, at.best_step, [line["step"] for line in log_of(run)]) == (3, 2, [1, 2])
    train(recipe, pairs, run, valid=pairs)
    expected = map(json.loads, (STORED / "expected.jsonl").read_text().splitlines())
    for line, wanted in zip(log_of(run), expected, strict=True):
        assert {key: line[key] for key in wanted} == pytest.approx(wanted, rel=1e-4)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as scratch:
        pairs = data(Path(scratch, "data"), Vocabulary.train(["ab cd ef gh ij kl mn"], 22))
        train(RECIPE, pairs, Path(scratch, "run"), valid=pairs)
        for _ in range(3):
            with suppress(Stopped):
                train(replace(RECIPE, max_minutes=1e-9), pairs, out / "run", valid=pairs)
        lines = (json.dumps(line) + "\n" for line in log_of(Path(scratch, "run")))
        (out / "expected.jsonl").write_text("".join(lines))
