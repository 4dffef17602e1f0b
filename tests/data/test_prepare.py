import gzip
import json
import os
import subprocess
import sys
import threading
import unicodedata
from collections import Counter
from importlib.metadata import version

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from packaging.version import Version
from transformers import AutoTokenizer

from cfe_core.data.lexicon import Lexicon
from cfe_core.data.prepare import Filter, prepare
from cfe_core.data.scores import Scores
from cfe_core.data.store import Store
from cfe_core.data.vocabulary import Vocabulary
from tests.pretrained import translator, write_lines
from tests.tokenizers import ENGLISH, GERMAN, published


@pytest.fixture(scope="module")
def lossless(tmp_path_factory):
    return published("gpt2", tmp_path_factory.mktemp("tokenizers"))


def files(folder, sources=GERMAN, targets=ENGLISH, name="train"):
    return [write_lines(folder / f"{name}.de", sources)], [write_lines(folder / f"{name}.en", targets)]


def texts(store):
    return [(store.vocabulary.source.text(store.source[i]), store.text(i)) for i in range(len(store))]


def test_repeated_files_follow_each_other_and_the_store_serves_as_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr("cfe_core.data.entries.CHUNK", 4000)
    first, second = (
        files(tmp_path, GERMAN[:99], ENGLISH[:99], "a"),
        files(tmp_path, GERMAN[99:], ENGLISH[99:], "b"),
    )
    store = prepare(first[0] + second[0], first[1] + second[1], tmp_path / "train", vocab_size=200).store
    assert texts(store) == list(zip(GERMAN, ENGLISH, strict=True))
    assert [list(ids) for ids in store.target] == AutoTokenizer.from_pretrained(store.path)(ENGLISH)[
        "input_ids"
    ]
    valid = prepare(*first, tmp_path / "valid", tokenizer=store.path).store
    assert valid.vocabulary.fingerprint == store.vocabulary.fingerprint


LINE = st.text(
    st.sampled_from(' \t\r\x0c\x85\u2028"e\u0301')
    | st.characters(codec="utf-8", exclude_characters="\n\ufeff")
).map(lambda line: line.rstrip("\r"))


@settings(max_examples=30)
@given(
    st.lists(st.tuples(LINE, LINE)),
    st.sampled_from(["\n", "\r\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([bytes, gzip.compress]),
    st.lists(st.integers(0, 3), min_size=2, max_size=2),
)
def test_pair_n_is_line_n_of_both_files_or_is_dropped_whole(
    lossless, tmp_path_factory, pairs, end, encoding, pack, last_ends
):
    pairs, folder = [("Anfang", "start"), *pairs, ("Ende", "end")], tmp_path_factory.mktemp("corpus")
    for name, side, ends in zip("ab", zip(*pairs, strict=True), last_ends, strict=True):
        (folder / name).write_bytes(pack((end.join(side) + end * ends).encode(encoding)))
    options = {"tokenizer": lossless, "encoding": encoding.removesuffix("-sig")}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cfe_core.data.entries.CHUNK", 50)
        prepared = prepare([folder / "a"], [folder / "b"], folder / "data", **options)
    expected = [
        [unicodedata.normalize("NFC", x) for x in pair] for pair in pairs if all(map(str.strip, pair))
    ]
    assert list(map(list, texts(prepared.store))) == expected
    assert prepared.dropped.total() == len(pairs) - len(expected)


def piped(file, content):
    os.mkfifo(file)
    threading.Thread(target=file.write_bytes, args=(content,), daemon=True).start()
    return file


@pytest.mark.parametrize("options", [{"vocab_size": 150, "sample": 200}, {}])
def test_every_form_of_a_corpus_gives_the_same_store(lossless, tmp_path, options):
    options = options or {"tokenizer": lossless}
    pairs = [(unicodedata.normalize("NFD", de), en) for de, en in zip(GERMAN, ENGLISH, strict=True)]
    assert pairs != list(zip(GERMAN, ENGLISH, strict=True))
    table = "\r\n".join(map("\t".join, [("source", "target"), *pairs])).encode("utf-8-sig")
    objects = [json.dumps({"source": de, "target": en}) for de, en in pairs]
    (source,), (target,) = files(tmp_path)

    def made(sources=(), targets=(), pairs=()):
        store = prepare(sources, targets, tmp_path / "data", pairs=pairs, **options).store
        return (store.path / "store.json").read_text()  # which holds every other file's digest

    assert (
        made([source], [target])
        == made([piped(tmp_path / "pipe", source.read_bytes())], [target])
        == made(pairs=[piped(tmp_path / "table", gzip.compress(table))])
        == made(*files(tmp_path, GERMAN[:9], ENGLISH[:9], "a"), [write_lines(tmp_path / "rest", objects[9:])])
    )


def test_a_target_is_stored_with_composed_accents_for_the_teacher(lossless, tmp_path):
    store = prepare(*files(tmp_path, ["café"], ["cafe\u0301"]), tmp_path / "data", tokenizer=lossless).store
    assert (store.text(0), list(store.target[0])) == ("caf\xe9", list(store.source[0]))
    assert store.vocabulary.source.encode(["cafe\u0301"]) == [list(store.source[0])]  # as `translate` does


def test_each_filter_drops_just_past_its_limit_and_says_so(lossless, tmp_path):
    lengths = [(2, 4), (2, 5), (5, 2), (1, 2), (8, 8), (8, 9), (0, 3)]  # each "#" is a token
    sides = (["#" * length for length in side] for side in zip(*lengths, strict=True))
    keep = Filter(min_length=2, max_length=9, max_ratio=2)
    prepared = prepare(*files(tmp_path, *sides), tmp_path / "data", tokenizer=lossless, keep=keep)
    assert texts(prepared.store) == [("##", "####"), ("#" * 8, "#" * 8)]
    assert prepared.dropped == Counter(
        {"with a length ratio over 2": 2, "under 2 tokens": 1, "over 9 tokens": 1, "with an empty side": 1}
    )
    assert f"dropped 2 with a length ratio over 2 (first: {tmp_path}/train.de, line 2)" in str(prepared)
    assert f"dropped 1 over 9 tokens ({tmp_path}/train.de, line 6)" in str(prepared)


def test_the_papers_filter_follows_a_sample_of_all_the_corpora(lossless, tmp_path):
    lengths = np.random.default_rng(0).integers(1, [40, 330], (400, 2))
    corpora = [
        files(tmp_path, *([mark * n for n in side] for side in half.T), name)
        for half, mark, name in zip(np.split(lengths, 2), "#$", "ab", strict=True)
    ]
    options = {"tokenizer": lossless, "sample": 200}
    sides = [first + second for first, second in zip(*corpora, strict=True)]
    drawn = texts(prepare(*sides, tmp_path / "data", **options).store)
    kept = texts(prepare(*sides, tmp_path / "data", keep=Filter(5, 300, 5), **options).store)
    sizes = [sorted(map(len, pair)) for pair in drawn]
    assert kept == [
        x for x, (a, b) in zip(drawn, sizes, strict=True) if a >= 5 and b + 1 <= 300 and b <= 5 * a
    ]
    assert {source[0] for source, _ in kept} == {"#", "$"}


def test_by_default_only_what_cannot_be_trained_on_is_dropped(lossless, tmp_path):
    corpus = files(tmp_path, ["#", "#", " "], ["#" * 1023, "#" * 1024, "#"])
    assert list(prepare(*corpus, tmp_path / "data", tokenizer=lossless).store.target.lengths) == [1024]


def test_a_huge_side_is_dropped_without_being_tokenized(lossless, tmp_path, monkeypatch):
    seen, ids = [], Lexicon.ids
    monkeypatch.setattr(Lexicon, "ids", lambda self, texts: seen.extend(texts) or ids(self, texts))
    prepared = prepare(*files(tmp_path, ["#" * 200_000, "a"], "bc"), tmp_path / "data", tokenizer=lossless)
    assert (prepared.dropped, max(map(len, seen))) == ({"over 1024 tokens": 1}, 1)


def test_a_sample_is_exact_seeded_in_order_and_spread_over_the_corpus(lossless, tmp_path):
    def drawn(seed, sample=100):
        store = prepare(
            *files(tmp_path), tmp_path / "data", tokenizer=lossless, sample=sample, seed=seed
        ).store
        assert all(ENGLISH[GERMAN.index(source)] == target for source, target in texts(store))
        return [GERMAN.index(source) for source, _ in texts(store)]

    lines = drawn(0)
    assert lines == sorted(set(lines)) == drawn(0) != drawn(1)
    assert len(lines) == 100
    assert abs(np.mean(lines) - 149.5) < 30  # four standard errors
    assert drawn(0, sample=1000) == list(range(300))


def test_nothing_is_written_when_no_pair_is_left(lossless, tmp_path):
    corpus = files(tmp_path, ["a", ""], ["", "b"])
    with pytest.raises(ValueError, match="no pair is left: dropped 2 with an empty side"):
        prepare(*corpus, tmp_path / "data", tokenizer=lossless)
    assert {file.name for file in tmp_path.iterdir()} == {"train.de", "train.en"}


def test_a_surplus_in_one_pair_of_files_is_not_evened_out_by_the_next(tmp_path):
    first, second = (
        files(tmp_path, GERMAN[:2], ENGLISH[:3], "a"),
        files(tmp_path, GERMAN[:3], ENGLISH[:2], "b"),
    )
    with pytest.raises(ValueError, match=r"a\.de has 2"):
        prepare(first[0] + second[0], first[1] + second[1], tmp_path / "data", vocab_size=50)


def test_scores_are_replaced_only_when_asked(lossless, tmp_path):
    corpus, out = files(tmp_path), tmp_path / "data"
    store = prepare(*corpus, out, tokenizer=lossless).store
    store.add_scores(Scores("teacher", np.ones(len(store.target.tokens), np.float32)))
    with pytest.raises(ValueError, match="--overwrite"):
        prepare(*corpus, out, tokenizer=lossless)
    assert Store.open(out).scores is not None
    assert prepare(*corpus, out, tokenizer=out, overwrite=True).store.scores is None


@pytest.mark.parametrize("name", ["scores.partial", ".scores.partial-1"])
def test_so_are_unfinished_scores(lossless, tmp_path, name):
    corpus, out = files(tmp_path), tmp_path / "data"
    (prepare(*corpus, out, tokenizer=lossless).store.path / name).mkdir()
    with pytest.raises(ValueError, match="--overwrite"):
        prepare(*corpus, out, tokenizer=lossless)
    assert not (prepare(*corpus, out, tokenizer=lossless, overwrite=True).store.path / name).exists()


def test_other_folders_are_never_replaced(lossless, tmp_path):
    (tmp_path / "thesis").mkdir()
    draft = write_lines(tmp_path / "thesis" / "draft.txt", ["..."])
    with pytest.raises(ValueError, match="is not prepared data"):
        prepare(*files(tmp_path), draft.parent, tokenizer=lossless, overwrite=True)
    store = prepare(*files(tmp_path), tmp_path / "data", tokenizer=lossless).store
    with pytest.raises(ValueError, match="holds the input"):
        prepare(*files(store.path), store.path, tokenizer=lossless)
    assert draft.exists()


@pytest.mark.parametrize("is_store", [True, False])
def test_nothing_that_prepare_did_not_write_is_deleted(tmp_path, is_store):
    files, out = [write_lines(tmp_path / name, ENGLISH[:40]) for name in "ab"], tmp_path / "out"
    prepare(files[:1], files[1:], out, vocab_size=100)
    (out / "notes.txt").write_text("mine")
    if not is_store:
        (out / "store.json").write_text('{"name": "a shop"}')
    with pytest.raises(ValueError, match="also holds notes.txt" if is_store else "is not prepared data"):
        prepare(files[:1], files[1:], out, vocab_size=100, overwrite=True)
    assert (out / "notes.txt").read_text() == "mine"


def test_a_small_vocabulary_keeps_every_character_of_its_text(tmp_path):
    lines = [*ENGLISH[:40], "a </s> dog", "the " * 1100 + "ж"]
    files = [write_lines(tmp_path / name, lines) for name in "ab"]
    store = prepare(
        files[:1], files[1:], tmp_path / "out", vocab_size=120, keep=Filter(max_length=9999)
    ).store
    assert store.vocabulary.decode(store.target[i].tolist() for i in range(len(store))) == lines


def test_documents_survive_dropped_lines_and_end_with_their_file(lossless, tmp_path):
    (source,), (target,) = files(tmp_path, ["", "b", "c", "", "e"], list("ABCDE"))
    names = write_lines(tmp_path / "names", list("xxxyx"))
    options = {"tokenizer": lossless, "documents": [names] * 2}
    store = prepare([source] * 2, [target] * 2, tmp_path / "data", **options).store
    assert [store.text(i) for i in range(len(store))] == list("BCEBCE")
    assert (
        list(np.fromfile(store.path / "documents.offsets", "<i8")) == list(store.documents) == [0, 2, 3, 5, 6]
    )
    bare = prepare([source] * 2, [target] * 2, tmp_path / "bare", tokenizer=lossless).store
    assert (bare.documents, bare.fingerprint == store.fingerprint) == (None, False)


def test_documents_are_named_line_for_line_beside_a_file_of_pairs(lossless, tmp_path):
    table = write_lines(tmp_path / "table", ["de\ten", "a\tA", "", "b\tB", "c\t", "d\tD"])
    options = {"tokenizer": lossless, "documents": [write_lines(tmp_path / "names", list("-xxxyy"))]}
    prepared = prepare([], [], tmp_path / "data", pairs=[table], **options)
    assert list(prepared.store.documents) == [0, 2, 3]
    assert prepared.drops.first == {"with an empty side": f"{table}, line 5"}


def test_a_document_past_the_limit_is_refused_where_it_passes_it(lossless, tmp_path, monkeypatch):
    monkeypatch.setattr("cfe_core.data.entries.MAX_DOCUMENT", 5)
    text, names = write_lines(tmp_path / "text", ["ab"] * 6), write_lines(tmp_path / "names", list("xxyyyy"))
    with pytest.raises(ValueError, match="text, line 5: the document 'y' passes 5 characters"):
        prepare([], [], tmp_path / "data", texts=[text], documents=[names], tokenizer=lossless)


def test_plain_text_has_no_length_limit_and_documents_join_its_lines(lossless, tmp_path):
    lines = ["#" * 2000, "", "b </s>", "c"]
    text, names = write_lines(tmp_path / "text", lines), write_lines(tmp_path / "names", list("xyzz"))
    for documents, expected in [([], [lines[0], *lines[2:]]), ([names], [lines[0], "b </s>\nc"])]:
        prepared = prepare([], [], tmp_path / "data", texts=[text], documents=documents, tokenizer=lossless)
        assert prepared.store.vocabulary.decode(ids.tolist() for ids in prepared.store.target) == expected
        assert (prepared.store.kind, prepared.dropped) == ("text", {"empty": 1})


def test_plain_text_in_json_lines_is_its_text_key(lossless, tmp_path):
    def read(name, lines, **options):
        texts = [write_lines(tmp_path / name, lines)]
        store = prepare([], [], tmp_path / "data", texts=texts, tokenizer=lossless, **options).store
        return store.vocabulary.decode(ids.tolist() for ids in store.target)

    lines = ['{"id": 1, "text": "a\\nb"}', "", '{"text": "c"}']
    assert read("crawl", lines) == ["a\nb", "c"]
    assert read("crawl.jsonl", lines, documents=[write_lines(tmp_path / "names", "xxx")]) == ["a\nb\n\nc"]
    assert read("code.txt", lines) == lines[::2]
    with pytest.raises(ValueError, match=r"crawl.jsonl, line 4: no key 'text', only \['body'\]"):
        read("crawl.jsonl", [*lines, '{"body": "d"}'])


def test_a_run_serves_as_a_tokenizer(tmp_path):
    translator(vocabulary := Vocabulary.train(ENGLISH, 99)).save_pretrained(tmp_path / "run/best")
    vocabulary.save(tmp_path / "run/best")
    store = prepare(*files(tmp_path), tmp_path / "data", tokenizer=tmp_path / "run").store
    assert store.vocabulary.fingerprint == vocabulary.fingerprint


def test_a_vocabulary_is_learnt_from_long_texts(tmp_path):
    text = write_lines(tmp_path / "text", [" ".join(ENGLISH)])
    assert (
        "▁the"
        in prepare([], [], tmp_path / "data", texts=[text], vocab_size=100).store.vocabulary.target.pieces
    )


def test_a_learnt_vocabulary_loads_as_transformers_would_load_it_and_needs_no_torch(tmp_path):
    files = write_lines(tmp_path / "de", GERMAN), write_lines(tmp_path / "en", ENGLISH)
    first = prepare(files[:1], files[1:], tmp_path / "first", vocab_size=200).store
    Vocabulary.wrap(AutoTokenizer.from_pretrained(first.path)).save(tmp_path / "stock")
    code = "import sys; from cfe_core.data.prepare import prepare; "
    code += "prepare(['de'], ['en'], 'second', tokenizer='first'); print('torch' in sys.modules)"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    for file in (tmp_path / "stock").iterdir():
        assert (tmp_path / "second" / file.name).read_text() == file.read_text()
    if Version(version("transformers")) < Version("5.27"):
        pytest.skip("an older transformers imports torch for any tokenizer")
    assert loaded == "False\n"
