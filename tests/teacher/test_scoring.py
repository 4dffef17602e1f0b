import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from cfe_core.data.store import Store
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.teacher import Teacher, job, score
from tests.pretrained import language_model, store_of
from tests.public import NTREX, needs
from tests.teacher.teachers import TEXTS, stock_nll, teacher_of
from tests.tokenizers import BUILDERS, ENGLISH, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
SMOL = "HuggingFaceTB/SmolLM2-135M"
needs_smol = pytest.mark.skipif(
    not try_to_load_from_cache(SMOL, "model.safetensors"), reason=f"{SMOL} is not downloaded"
)


def sentence_nll(store, index):
    return store.scores.nll[store.target.span(index)]


@pytest.mark.parametrize(
    ("family", "end", "model_type", "settings"),
    [
        ("llama", "\n", "llama", {}),
        ("gpt2", "\n", "gpt2", {}),
        ("learnt", None, "llama", {}),  # has no newline
        ("llama", "\n", "gemma2", {"final_logit_softcapping": 3.0}),
        ("llama", "\n", "granite", {"logits_scaling": 4.0}),
        ("llama", "\n", "phi", {}),  # has a bias
    ],
)
def test_with_one_tokenizer_each_token_gets_the_stock_nll(
    family, end, model_type, settings, tmp_path, monkeypatch
):
    monkeypatch.setattr(job, "PIECE", 7)
    teacher = teacher_of(family, tmp_path, model_type, **settings)
    if (bias := teacher.model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    texts = [text.strip() for text in TEXTS]
    store = score(store_of(tmp_path / "data", vocabulary(family, tmp_path), texts, texts), teacher)
    assert store.scores.starts is None
    for index, text in enumerate(texts):
        assert sentence_nll(store, index) == pytest.approx(stock_nll(teacher, text, end), abs=1e-3)


@pytest.mark.parametrize("teacher_family", ["gpt2", "llama"])
@pytest.mark.parametrize("family", BUILDERS)
def test_across_tokenizers_groups_sum_to_the_sentence_and_tags_stay_out(family, teacher_family, tmp_path):
    student, teacher = vocabulary(family, tmp_path), teacher_of(teacher_family, tmp_path)
    store = score(store_of(tmp_path / "data", student, TEXTS, TEXTS), teacher)
    tags = int(student.forced_bos_id is not None)
    for index, text in enumerate(TEXTS):
        nll = sentence_nll(store, index)
        assert np.isinf(nll[:tags]).all()
        assert nll[tags:].sum() == pytest.approx(stock_nll(teacher, text).sum(), rel=1e-4)


@pytest.mark.parametrize("family", ["learnt", "marian-two", "m2m100", "mbart50"])
def test_each_group_holds_the_teacher_tokens_that_spell_the_same_text(family, tmp_path):
    student, teacher = vocabulary(family, tmp_path), teacher_of("gpt2", tmp_path)
    texts = [*ENGLISH[:10], *(text.replace(" ", "").rstrip(".") for text in ENGLISH[:10])]  # split unalike
    store = score(store_of(tmp_path / "data", student, texts, texts), teacher)
    for index, text in enumerate(texts):
        span, tags = store.target.span(index), len(student.target.prefix)
        pieces = [*student.target.tokens(store.target[index])[tags:-1], "\n"]
        ends = np.cumsum([len(piece) for piece in pieces]) - 1  # less the opening "▁"
        teacher_ends = np.cumsum([len(piece) for piece in teacher.splitter.tokenizer.tokenize(f"{text}\n")])
        closes = np.append(store.scores.starts[span][tags + 1 :], True)
        assert list(ends[closes]) == sorted({*ends} & {*teacher_ends})
        assert store.scores.nll[span][tags:].cumsum()[closes] == pytest.approx(
            stock_nll(teacher, text).cumsum()[np.isin(teacher_ends, ends)], rel=1e-4
        )


@pytest.fixture(scope="module")
def mismatched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizers")
    return [vocabulary(family, folder) for family in ("marian", "learnt")], teacher_of("gpt2", folder)


@settings(max_examples=10)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n"), min_size=1), min_size=1))
def test_no_nll_is_lost_on_any_text(mismatched, tmp_path_factory, texts):
    students, teacher = mismatched
    for student in students:
        store = score(store_of(tmp_path_factory.mktemp("data"), student, texts, texts), teacher)
        for index, text in enumerate(texts):
            assert sentence_nll(store, index).sum() == pytest.approx(stock_nll(teacher, text).sum(), rel=1e-4)


def test_each_distinct_sentence_of_the_corpus_is_read_once(mismatched, tmp_path, monkeypatch):
    (student, _), teacher = mismatched
    read, nll = [], teacher.nll
    monkeypatch.setattr(job, "PIECE", 4)
    monkeypatch.setattr(teacher, "nll", lambda rows: read.extend(rows) or nll(rows))
    distinct = [*TEXTS, *(f"One long opening, and then {word}" for word in "abcdefghi")]
    texts = np.random.default_rng(0).permutation(distinct * 5).tolist()
    store = score(store_of(tmp_path / "data", student, texts, texts), teacher)
    assert sorted(read) == sorted(teacher.encode(distinct))
    expected = {text: stock_nll(teacher, text).sum() for text in distinct}
    totals = np.add.reduceat(store.scores.nll, store.target.offsets[:-1])
    assert totals == pytest.approx([expected[text] for text in texts], rel=1e-4)


def test_a_sentence_too_long_for_the_teacher_is_named(tmp_path):
    teacher = teacher_of("gpt2", tmp_path, "gpt2", n_positions=16)
    store = store_of(tmp_path / "data", vocabulary("gpt2", tmp_path), ["a", "b"], ["#" * 15, "#" * 16])
    with pytest.raises(ValueError, match=r"pair 2 is 17 tokens .* reads 16"):
        score(store, teacher)


def test_scores_that_are_not_finite_are_not_saved(tmp_path):
    teacher = teacher_of("llama", tmp_path)
    torch.nn.init.constant_(teacher.model.model.norm.weight, float("inf"))
    teacher.model.half()
    store = store_of(tmp_path / "data", vocabulary("llama", tmp_path), TEXTS, TEXTS)
    with pytest.raises(ValueError, match="--dtype float32"):
        score(store, teacher)
    assert Store.open(store.path).scores is None


class Unigram:
    """A token's NLL is a number of its own, which shows where it went, and costs no product."""

    def __init__(self, teacher):
        self.cost = np.random.default_rng(0).uniform(1, 9, len(teacher.splitter.tokenizer)).astype(np.float32)

    def nll(self, rows):
        yield {index: self.cost[row] for index, row in enumerate(rows)}


@needs_smol
@needs(NTREX)
def test_on_real_news_in_four_languages_groups_sum_to_the_sentence(tmp_path, monkeypatch):
    files = (NTREX / f"news.{language}" for language in ("en", "de", "ru", "zh"))
    texts = [line for file in files for line in file.read_bytes().decode().split("\r\n")[:-1]]
    tokenizer, student = AutoTokenizer.from_pretrained(SMOL), Vocabulary.train(texts[::8], 4000)
    teacher = Teacher(language_model(len(tokenizer)), tokenizer, SMOL)
    monkeypatch.setattr(teacher, "nll", (model := Unigram(teacher)).nll)
    store = score(store_of(tmp_path / "data", student, ["a"] * len(texts), texts), teacher)
    rows = tokenizer([store.text(pair) + "\n" for pair in range(4 * 1997)])["input_ids"]
    totals = np.add.reduceat(store.scores.nll, store.target.offsets[:-1], dtype=np.float64)
    assert totals == pytest.approx([model.cost[row].sum(dtype=np.float64) for row in rows], rel=1e-6)
    for starts in np.split(store.scores.starts, store.target.offsets[1997:-1:1997]):
        assert starts.mean() > 0.3  # the sums would hold with one group a sentence, too


@needs_smol
def test_a_real_teacher_gives_the_stock_nll_and_expects_the_newline(tmp_path):
    teacher = Teacher.load(SMOL, dtype=torch.float32, device_map="cpu")
    store = score(
        store_of(tmp_path / "data", vocabulary("learnt", tmp_path), ENGLISH[:3], ENGLISH[:3]), teacher
    )
    for index, text in enumerate(ENGLISH[:3]):
        assert sentence_nll(store, index).sum() == pytest.approx(stock_nll(teacher, text).sum(), rel=1e-4)
        assert sentence_nll(store, index)[-1] < 3
