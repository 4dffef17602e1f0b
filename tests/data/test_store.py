import hashlib
import json
import shutil

import numpy as np
import pytest

from cfe_core.data.scores import Scores
from cfe_core.data.store import Pair, Store
from cfe_core.data.vocabulary import Vocabulary
from tests.tokenizers import TEXTS

PAIRS = [
    Pair([5, 6, 3], [7, 3], "schön\r"),
    Pair([8, 3], [9, 10, 11, 3], "\ufeff你"),
    Pair([4, 3], [12, 3], "c"),
]
NLL = np.array([1, 2, np.inf, 4, 5, 6, 7, 8], np.float32)
STARTS = np.array([1, 0, 1, 1, 0, 1, 1, 1], bool)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary.train(TEXTS, 100)


@pytest.fixture
def store(vocabulary, tmp_path):
    written = Store.write(tmp_path / "data", vocabulary, [PAIRS[:2], [], PAIRS[2:]])
    return written.add_scores(Scores("teacher", NLL, STARTS))


def test_a_copy_holds_what_was_written(store, vocabulary, tmp_path):
    copy = Store.open(shutil.copytree(store.path, tmp_path / "elsewhere"))
    shutil.rmtree(store.path)
    assert [Pair(list(copy.source[i]), list(copy.target[i]), copy.text(i)) for i in range(len(copy))] == PAIRS
    assert (list(copy.target.lengths), list(copy.target[-1])) == ([2, 4, 2], [12, 3])
    assert (copy.scores.teacher, list(copy.scores.nll), list(copy.scores.starts)) == (
        "teacher",
        [*NLL],
        [*STARTS],
    )
    assert (copy.fingerprint, copy.vocabulary.fingerprint) == (store.fingerprint, vocabulary.fingerprint)


def test_the_files_of_version_1_are_as_documented(store):
    assert json.loads((store.path / "store.json").read_text()) == {
        "version": 1,
        "pairs": 3,
        "fingerprint": "ff4ce7979092177c61692bb64a911d8cb3375dbfebe5e5346fb8f7f779ef630a",
        "files": {
            name: hashlib.sha256((store.path / name).read_bytes()).hexdigest()
            for name in (
                *(
                    f"{column}.{kind}"
                    for column in ("source", "target", "text")
                    for kind in ("bin", "offsets")
                ),
                *("tokenizer.json", "tokenizer_config.json"),
            )
        },
    }
    assert list(np.fromfile(store.path / "source.bin", "<i4")) == [5, 6, 3, 8, 3, 4, 3]
    assert list(np.fromfile(store.path / "source.offsets", "<i8")) == [0, 3, 5, 7]
    assert list(np.fromfile(store.path / "scores/nll.bin", "<f4")) == list(NLL)
    assert (store.path / "text.bin").read_bytes() == "schön\r\ufeff你c".encode()


def test_new_scores_replace_the_old_whole(store):
    store.add_scores(Scores("another", NLL + 1))
    scores = Store.open(store.path).scores
    assert (scores.teacher, scores.starts, scores.nll[0]) == ("another", None, 2)


@pytest.mark.parametrize(
    ("name", "dtype", "index", "value", "message"),
    [
        ("source.bin", "<i4", 1, 100, "ids outside its vocabulary of 100"),
        ("target.bin", "<i4", 1, -1, "ids outside"),
        ("target.bin", "<i4", 0, 8, "not those that were written"),
        ("text.bin", "u1", 0, 0, "text.bin are not those that were written"),
        ("scores/nll.bin", "<f4", 3, 0, "nll.bin are not those that were written"),
        ("source.offsets", "<i8", 2, 2, "offsets must start at 0 and increase"),
        ("target.offsets", "<i8", 3, 9, "32 bytes where 36 are expected"),
        ("scores/nll.bin", "<f4", 3, np.nan, "NaN"),
        ("scores/nll.bin", "<f4", 3, -np.inf, "-inf"),
        ("scores/starts.bin", "?", 2, False, "across two sentences"),
        ("store.json", "u1", 0, 0, "store.json is damaged"),
    ],
)
def test_a_bad_value_raises_on_load(store, name, dtype, index, value, message):
    values = np.fromfile(store.path / name, dtype)
    values[index] = value
    values.tofile(store.path / name)
    with pytest.raises(ValueError, match=message):
        Store.open(store.path)


def test_another_tokenizer_in_the_folder_is_refused(store):
    Vocabulary.train(TEXTS, 101).save(store.path)
    with pytest.raises(ValueError, match=r"tokenizer\.json are not those that were written"):
        Store.open(store.path)


def test_an_unknown_version_is_refused(store):
    (store.path / "store.json").write_text('{"version": 2}')
    with pytest.raises(ValueError, match="format version 2"):
        Store.open(store.path)


@pytest.mark.parametrize(
    "change", [{"pairs": "3"}, {"files": []}, {"files": {"target.bin": 1}}, {"fingerprint": "0" * 64}]
)
def test_a_manifest_with_a_wrong_field_is_refused(store, change):
    manifest = store.path / "store.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    with pytest.raises(ValueError, match=r"store\.json is damaged"):
        Store.open(store.path)


def test_scores_of_other_data_are_refused_and_can_be_replaced(store, vocabulary, tmp_path):
    other = Store.write(tmp_path / "other", vocabulary, [PAIRS[::-1]])
    shutil.copytree(store.path / "scores", other.path / "scores")
    with pytest.raises(ValueError, match="made for other data"):
        Store.open(other.path)
    Store.open(other.path, with_scores=False).add_scores(Scores("teacher", NLL))
    assert Store.open(other.path).scores is not None


def test_scores_of_the_wrong_length_are_not_saved(store):
    with pytest.raises(ValueError, match="each of its 8 target tokens"):
        store.add_scores(Scores("short", NLL[:-1]))
    assert Store.open(store.path).scores.teacher == "teacher"


def test_an_interrupted_write_leaves_the_old_store_and_nothing_else(store, vocabulary):
    def chunks():
        yield PAIRS[:1]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store.write(store.path, vocabulary, chunks())
    assert len(Store.open(store.path)) == 3
    assert list(store.path.parent.iterdir()) == [store.path]
