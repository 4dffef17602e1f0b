"""Looking words up must never give other ids than the tokenizer's own."""

import json
import random
import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import Qwen2Tokenizer, TokenizersBackend

from cfe_core.data.lexicon import Lexicon
from cfe_core.data.sentences import Sentences
from cfe_core.data.splitting import Splitter, composed
from tests.tokenizers import BUILDERS, TEXTS, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
ODD = [*" \t\n\r\xa0\u3000\u200b▁Ġ\ufffd\u0301\u0308¨…ﬁ你😀1.", "'s", "12345", "<x>", ">>fr<<", "x" * 70]
WORDS = sorted({word for text in TEXTS for word in text.split()})


def lines(count, extra=()):
    generator = random.Random(0)

    def word():
        parts = generator.choices([*ODD, *extra, *WORDS[:40]], k=generator.randint(0, 2))
        return generator.choice(WORDS) if generator.random() < 0.8 else "".join(parts)

    return [" ".join(word() for _ in range(generator.randint(0, 6))) for _ in range(count)]


def check(splitter, texts):
    lexicon, stock = Lexicon(splitter), splitter.tokenizer
    found = [row.tolist() for at in range(0, len(texts), 50) for row in lexicon.ids(texts[at : at + 50])]
    texts = {"text_target" if splitter.target else "text": [unicodedata.normalize("NFC", x) for x in texts]}
    assert found == stock(**texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    return lexicon


@pytest.mark.parametrize("family", BUILDERS)
def test_ids_are_those_of_each_familys_own_tokenizer(family, tmp_path, monkeypatch):
    monkeypatch.setattr("cfe_core.data.lexicon.MEMORY", 20_000)  # so that it forgets, too
    ours = vocabulary(family, tmp_path)
    for side in (ours.source, ours.target):
        assert (check(side.splitter, lines(400)).lead is not None) == ours.tokenizer.is_fast


def _qwen(backend):
    backend.normalizer, backend.pre_tokenizer = normalizers.NFC(), Qwen2Tokenizer()._tokenizer.pre_tokenizer


def _older_llama(backend):
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.pre_tokenizer = None


def _digits(spaced):
    steps = pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=spaced)
    return lambda backend: setattr(backend, "pre_tokenizer", pre_tokenizers.Sequence([*steps]))


def _phrase(backend):
    state = json.loads(backend.to_str())
    state["model"]["vocab"]["e▁"] = backend.get_vocab_size()
    state["model"]["merges"].insert(0, ["e", "▁"])
    backend.model = Tokenizer.from_str(json.dumps(state)).model


def _normalizer(step):
    return lambda backend: setattr(backend, "normalizer", step)


@pytest.mark.parametrize(
    ("family", "change", "by_words"),
    [
        ("gpt2", _qwen, True),
        ("gpt2", _digits(spaced=False), True),
        ("gpt2", _digits(spaced=True), False),
        ("gpt2", _normalizer(normalizers.NFKC()), True),
        ("gpt2", lambda backend: backend.add_tokens([AddedToken("<x>", lstrip=True, rstrip=True)]), True),
        ("llama", lambda backend: backend.add_tokens(["<x>", "▁▁"]), True),
        ("llama", _older_llama, True),
        ("llama", _phrase, False),
        ("learnt", lambda backend: backend.add_tokens(["the cook"]), False),
        ("learnt", _normalizer(normalizers.Replace(Regex("e [a-m]"), " ")), False),
    ],
)
def test_a_tokenizer_that_looks_across_words_gets_whole_lines(family, change, by_words, tmp_path):
    backend = BUILDERS[family](tmp_path).backend_tokenizer
    change(backend)
    tokenizer = TokenizersBackend(tokenizer_object=backend, unk_token=backend.model.unk_token)
    lexicon = check(Splitter(tokenizer), lines(400, ["the cook"]))
    assert (lexicon.lead is not None) == by_words


def test_a_known_word_is_not_tokenized_again(tmp_path, monkeypatch):
    lexicon = Lexicon(vocabulary("learnt", tmp_path).source.splitter)
    lexicon.ids([""])
    expected = lexicon.ids(TEXTS)
    monkeypatch.delattr(Splitter, "ids")
    assert lexicon.ids(TEXTS[::-1])[0].tolist() == expected[-1].tolist()
    assert lexicon.ids([f" {TEXTS[0].replace(' ', '  ')} "])[0].tolist() == expected[0].tolist()


def test_padding_that_another_call_left_set_is_not_applied(tmp_path):
    splitter = vocabulary("learnt", tmp_path).source.splitter
    expected = splitter.ids(TEXTS[:9])
    splitter.tokenizer(TEXTS[:9], padding=True, truncation=True, max_length=3)
    assert splitter.ids(TEXTS[:9]) == expected


@given(st.text(st.sampled_from("ae\u0301\u0323\u0345\u0f73ǘ한\u1100\u1161Å") | st.characters(), min_size=1))
def test_a_long_text_is_composed_as_a_short_one_is(text):
    assert composed(text * 1001) == unicodedata.normalize("NFC", text * 1001)


ROWS = st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=5)


@given(ROWS, ROWS, st.lists(st.just(-1), max_size=2), st.lists(st.just(-2), max_size=2))
def test_sentences_join_reorder_and_frame_as_lists_do(first, second, prefix, suffix):
    both = Sentences.of(first) + Sentences.of(second)
    result = both.take(np.arange(len(both))[::-1]).framed(prefix, suffix)
    assert [row.tolist() for row in result] == [prefix + row + suffix for row in (first + second)[::-1]]
