import math

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import cfe_core as cfe
from cfe_core.teacher import Teacher, add_scores, score
from tests.pretrained import store_of
from tests.teacher.teachers import TEXTS, saved, stock_nll, teacher_of
from tests.tokenizers import BUILDERS, ENGLISH, LANGUAGES, published, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
PLAIN = [*ENGLISH[:6], ENGLISH[0], ENGLISH[1].replace(" ", "")]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return teacher_of("gpt2", tmp_path_factory.mktemp("teacher"))


def student(family, folder):
    """As its user loads it."""
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES.get(family, ()), strict=False))
    return AutoTokenizer.from_pretrained(published(family, folder), **languages)


def rows_of(tokenizer, texts, **options):
    labels = tokenizer(text_target=texts, **options)["input_ids"]
    return [{"labels": ids, "text": text} for ids, text in zip(labels, texts, strict=True)]


def total(row):
    return sum(filter(math.isfinite, row["teacher_nll"]))


def left_out(row):
    return [place for place, nll in enumerate(row["teacher_nll"]) if nll == math.inf]


@pytest.mark.parametrize("family", sorted(BUILDERS.keys() - {"learnt", "llama", "gpt2"}))
def test_the_columns_are_the_stored_scores_with_tags_and_padding_left_out(family, teacher, tmp_path):
    store = score(store_of(tmp_path / "data", vocabulary(family, tmp_path), PLAIN, PLAIN), teacher)
    starts = np.ones(len(store.scores.nll)) if store.scores.starts is None else store.scores.starts
    tokenizer = student(family, tmp_path)
    plain, padded = rows_of(tokenizer, PLAIN), rows_of(tokenizer, PLAIN, padding=True)
    masked = [{"labels": torch.tensor([-100, *row["labels"], -100, -100])} for row in plain]
    fresh = AutoTokenizer.from_pretrained(tmp_path / family)  # knows no target language
    for rows, column, first in ((plain, "text", 0), (padded, None, 0), (masked, None, 1)):
        for index, row in enumerate(add_scores(rows, teacher, fresh, text_column=column)):
            span = store.target.span(index)
            stop = first + span.stop - span.start
            assert len(row["teacher_nll"]) == len(row["groups"]) == len(row["labels"])
            assert row["teacher_nll"][first:stop] == pytest.approx(store.scores.nll[span].tolist(), abs=1e-4)
            assert list(np.diff(row["groups"][first:stop])) == list(starts[span][1:])
            assert set(row["teacher_nll"][:first] + row["teacher_nll"][stop:]) <= {math.inf}
            assert total(row) == pytest.approx(stock_nll(teacher, PLAIN[index]).sum(), rel=1e-4)
    assert "teacher_nll" not in plain[0]


@pytest.mark.parametrize("family", ["marian", "nllb", "bart"])
def test_given_the_text_the_teacher_reads_what_the_labels_lost(family, teacher, tmp_path):
    tokenizer = student(family, tmp_path)
    rows = add_scores(rows_of(tokenizer, TEXTS), teacher, tokenizer, text_column="text")
    for row in rows:
        assert len(row["teacher_nll"]) == len(row["labels"])
        if "</s>" not in row["text"] and "\u0301" not in row["text"]:
            assert total(row) == pytest.approx(stock_nll(teacher, row["text"]).sum(), rel=1e-4)


def test_without_it_an_unknown_token_is_left_out_and_the_rest_is_aligned(teacher, tmp_path):
    tokenizer = student("nllb", tmp_path)
    (row,) = add_scores(rows_of(tokenizer, ["the cook 你 the king"]), teacher, tokenizer)
    unknown, opening = row["labels"].index(tokenizer.unk_token_id), len(tokenizer.tokenize("the cook"))
    assert unknown in left_out(row)
    assert set(left_out(row)) <= {0, unknown - 1, unknown}  # the tag, and a bare "▁"
    assert sum(row["teacher_nll"][1 : 1 + opening]) == pytest.approx(
        stock_nll(teacher, "the cook")[:-1].sum(), rel=1e-4
    )


@pytest.mark.parametrize("kept", range(3, 9))
def test_a_truncated_row_keeps_its_scores_and_its_end_token_is_left_out(kept, teacher, tmp_path):
    tokenizer, text = student("bart", tmp_path), "the 你 the cook sees the king"  # the teacher's pieces
    rows = rows_of(tokenizer, [text], truncation=True, max_length=kept + 2)
    (row,) = add_scores(rows, teacher, tokenizer, text_column="text")
    values, expected = np.array(row["teacher_nll"][1:-1]), stock_nll(teacher, text)[:kept]
    whole = len(teacher.encode([tokenizer.decode(row["labels"][1:-1]).rstrip("\ufffd")])[0]) - 1
    assert row["teacher_nll"][-1] == math.inf
    assert values[:whole].sum() == pytest.approx(expected[:whole].sum(), rel=1e-4)
    assert np.isinf(values[whole:]).all()


def test_labels_without_an_end_token_or_padded_with_it(teacher):
    tokenizer, expected = teacher.splitter.tokenizer, stock_nll(teacher, ENGLISH[0])
    ids, end = tokenizer(ENGLISH[0])["input_ids"], tokenizer.eos_token_id
    rows = [{"labels": labels} for labels in (ids, [*ids, end, end], [], [-100, -100], [end])]
    assert [row["teacher_nll"] for row in add_scores(rows, teacher, tokenizer)] == [
        pytest.approx(values, abs=1e-4)
        for values in (list(expected[:-1]), [*expected, math.inf], [], [math.inf] * 2, [math.inf])
    ]
    assert add_scores([], teacher, tokenizer) == []


def test_a_data_set_keeps_its_order_and_format_and_a_teacher_may_be_a_folder(teacher, tmp_path):
    datasets = pytest.importorskip("datasets")
    tokenizer = student("mbart25", tmp_path)
    data = datasets.Dataset.from_list(rows_of(tokenizer, PLAIN)).shuffle(seed=0).select(range(6))
    data = data.add_column("groups", range(6)).with_format("torch", columns=["labels"])
    scored = cfe.teacher.add_scores(
        data, saved(teacher, tmp_path / "teacher"), tokenizer, dtype=torch.float32
    )
    for row, text in zip(scored, data.with_format(None)["text"], strict=True):
        assert row.keys() == {"labels", "teacher_nll", "groups"}
        assert row["labels"].shape == row["teacher_nll"].shape == row["groups"].shape
        assert row["teacher_nll"][:-1].sum().item() == pytest.approx(stock_nll(teacher, text).sum(), rel=1e-4)
    with pytest.raises(ValueError, match="got DatasetDict: give one split"):
        add_scores(datasets.DatasetDict(train=data), teacher, tokenizer)
    with pytest.raises(ValueError, match="no column target, only labels, text"):
        add_scores(data, teacher, tokenizer, text_column="target")


def test_a_cache_serves_only_the_same_teacher_and_rows(teacher, tmp_path, monkeypatch):
    tokenizer = student("learnt", tmp_path)
    rows, other = rows_of(tokenizer, PLAIN), teacher_of("gpt2", tmp_path, "gpt2")
    first = add_scores(rows, teacher, tokenizer, cache=tmp_path / "cache")
    for some, by in ((rows, other), (rows[::-1], teacher)):
        assert add_scores(some, by, tokenizer, cache=tmp_path / "cache") == add_scores(some, by, tokenizer)
    monkeypatch.delattr(Teacher, "nll")
    assert add_scores(rows, teacher, tokenizer, cache=tmp_path / "cache") == first


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"text": "a"}, "labels must be a list"),
        ({"labels": "the cook", "text": "a"}, "labels must be a list"),
        ({"labels": [50, 9999], "text": "a"}, "label 9999 is not among"),
        ({"labels": [50, -100, 50], "text": "a"}, "-100 stands inside"),
        ({"labels": [50, 51]}, "text must be a string"),
        ({"labels": [50, 51], "text": "the cook"}, "the text is 'the cook'"),
    ],
)
def test_a_bad_row_is_named_before_a_teacher_is_loaded(row, message, teacher):
    tokenizer = teacher.splitter.tokenizer
    with pytest.raises(ValueError, match=f"row 1: .*{message}"):
        add_scores([*rows_of(tokenizer, ["a"]), row], "/no/such/teacher", tokenizer, text_column="text")
