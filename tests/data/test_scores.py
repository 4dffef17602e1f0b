import hashlib
import json
import shutil

import numpy as np
import pytest

from cfe_core.data.scores import Origin, Scores, usable_scores
from cfe_core.data.store import Pair, Store
from tests.tokenizers import vocabulary

PAIRS = [Pair([5, 2], [6, 7, 2], "ab"), Pair([8, 2], [9, 2], "c")]
NLL, STARTS = np.float32([np.inf, 1.5, 1.5, 3, 0.25]), np.array([1, 1, 0, 1, 1], bool)
ORIGIN = Origin("a" * 64, "b" * 64, "bfloat16")


@pytest.fixture
def store(tmp_path):
    written = Store.write(tmp_path / "data", vocabulary("gpt2", tmp_path), [PAIRS])
    return written.add_scores(Scores("teacher", NLL, STARTS, ORIGIN))


def rewrite(store, **fields):
    file = store.path / "scores/scores.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | fields))


def test_the_files_of_version_1_are_as_documented(store):
    files = {"nll.bin": NLL.astype("<f4").tobytes(), "starts.bin": bytes([1, 1, 0, 1, 1])}
    assert {name: (store.path / "scores" / name).read_bytes() for name in files} == files
    assert json.loads((store.path / "scores/scores.json").read_text()) == {
        "version": 1,
        "teacher": "teacher",
        "origin": {"weights": "a" * 64, "tokenizer": "b" * 64, "dtype": "bfloat16"},
        "data": {
            "ids": store.fingerprint,
            "text": hashlib.sha256(b"abc").hexdigest(),
            "tokenizer": store.vocabulary.fingerprint,
        },
        "files": {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    assert Store.open(store.path).scores.origin == ORIGIN


@pytest.mark.parametrize(
    ("family", "pairs", "message"),
    [
        ("gpt2", PAIRS[::-1], "other data"),
        ("gpt2", [PAIRS[0], PAIRS[1]._replace(text="C")], "other data"),
        ("bart", PAIRS, "another tokenizer"),
    ],
)
def test_scores_are_refused_for_anything_else(family, pairs, message, store, tmp_path):
    other = Store.write(tmp_path / "other", vocabulary(family, tmp_path), [pairs])
    shutil.copytree(store.path / "scores", other.path / "scores")
    with pytest.raises(ValueError, match=f"made for {message}"):
        Store.open(other.path)
    assert usable_scores(other) is None


@pytest.mark.parametrize("fields", [{"origin": "x"}, {"data": None}, {"files": {}}, {"files": ["nll.bin"]}])
def test_a_damaged_manifest_is_named(fields, store):
    rewrite(store, **fields)
    with pytest.raises(ValueError, match=r"scores\.json is damaged"):
        Store.open(store.path)


def test_scores_of_a_later_version_are_not_taken_for_damaged_ones(store):
    rewrite(store, version=2)
    with pytest.raises(ValueError, match="format version 2"):
        usable_scores(store)
