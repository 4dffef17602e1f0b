import numpy as np
import pytest
import torch
from huggingface_hub import try_to_load_from_cache
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from cfe_core.data.store import Store
from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.scoring import score
from tests.pretrained import language_model, store_of, translator
from tests.tokenizers import BUILDERS, ENGLISH, published, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
SMOL = "HuggingFaceTB/SmolLM2-135M"
AWKWARD = [
    "1 ﬁne  cafe\u0301 ½",
    " 你好, Привет\u200b! ",
    "the </s> de_DE cook",
    ">>Yes<< said the king",
    "x",
]
TEXTS = [*ENGLISH[:12], *AWKWARD]


def teacher_of(family, folder, model_type="llama", **settings):
    tokenizer = AutoTokenizer.from_pretrained(published(family, folder))
    return Teacher(language_model(len(tokenizer), model_type, **settings), tokenizer, family)


@torch.no_grad()
def stock_nll(teacher, text, end="\n"):
    """One sentence through the model's own forward."""
    tokenizer = teacher.splitter.tokenizer
    ids = tokenizer(text + (end or ""), add_special_tokens=False, split_special_tokens=True)["input_ids"]
    ids = torch.tensor([tokenizer.bos_token_id, *ids] + ([] if end else [tokenizer.eos_token_id]))
    logits = teacher.model(ids[None]).logits[0, :-1]
    return torch.nn.functional.cross_entropy(logits.double(), ids[1:], reduction="none").numpy()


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
    monkeypatch.setattr("cfe_core.teacher.scoring.WINDOW", 7)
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


@settings(max_examples=15)
@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\n"), min_size=1), min_size=1))
def test_no_nll_is_lost_on_any_text(mismatched, tmp_path_factory, texts):
    students, teacher = mismatched
    for student in students:
        store = score(store_of(tmp_path_factory.mktemp("data"), student, texts, texts), teacher)
        for index, text in enumerate(texts):
            assert sentence_nll(store, index).sum() == pytest.approx(stock_nll(teacher, text).sum(), rel=1e-4)


def test_a_plain_head_makes_no_logits(tmp_path):
    teacher, sizes = teacher_of("llama", tmp_path), []
    teacher.model.register_forward_hook(lambda _, __, output: sizes.append(output.logits.shape[:-1].numel()))
    score(store_of(tmp_path / "data", vocabulary("llama", tmp_path), TEXTS, TEXTS), teacher)
    assert sum(sizes) == 1  # the one position that shows the head to be plain


def test_a_sentence_too_long_for_the_teacher_is_named(tmp_path):
    teacher = teacher_of("gpt2", tmp_path, "gpt2", n_positions=16)
    store = store_of(tmp_path / "data", vocabulary("gpt2", tmp_path), ["a", "b"], ["#" * 15, "#" * 16])
    with pytest.raises(ValueError, match=r"pair 2 is 17 tokens .* reads 16"):
        score(store, teacher)


def test_scores_that_are_not_finite_are_not_saved(tmp_path):
    teacher = teacher_of("llama", tmp_path)
    torch.nn.init.constant_(teacher.model.model.norm.weight, float("inf"))
    store = store_of(tmp_path / "data", vocabulary("llama", tmp_path), TEXTS, TEXTS)
    with pytest.raises(ValueError, match="--dtype float32"):
        score(store, teacher)
    assert Store.open(store.path).scores is None


def test_a_translation_model_is_no_teacher(tmp_path):
    translator(vocabulary("learnt", tmp_path)).save_pretrained(tmp_path / "learnt")
    with pytest.raises(ValueError, match="not a causal language model"):
        Teacher.load(tmp_path / "learnt")


def test_a_checkpoint_without_a_head_is_no_teacher(tmp_path):
    teacher_of("llama", tmp_path).model.model.save_pretrained(tmp_path / "llama")
    with pytest.raises(ValueError, match=r"lacks 1 weights, such as lm_head\.weight"):
        Teacher.load(tmp_path / "llama")


def test_code_that_comes_with_a_model_is_never_run(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(ValueError, match="custom code"):
        Teacher.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not try_to_load_from_cache(SMOL, "model.safetensors"), reason=f"{SMOL} is not downloaded")
def test_a_real_teacher_gives_the_stock_nll_and_expects_the_newline(tmp_path):
    teacher = Teacher.load(SMOL, dtype=torch.float32, device_map="cpu")
    store = score(
        store_of(tmp_path / "data", vocabulary("learnt", tmp_path), ENGLISH[:3], ENGLISH[:3]), teacher
    )
    for index, text in enumerate(ENGLISH[:3]):
        assert sentence_nll(store, index).sum() == pytest.approx(stock_nll(teacher, text).sum(), rel=1e-4)
        assert sentence_nll(store, index)[-1] < 3
