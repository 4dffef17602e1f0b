import unicodedata

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoTokenizer, MarianConfig

from cfe_core.data.vocabulary import Vocabulary
from tests.tokenizers import BUILDERS, ENGLISH, GERMAN, LANGUAGES, TEXTS, published, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
every_family = pytest.mark.parametrize("family", BUILDERS)


@pytest.mark.parametrize("family", ["bart", "marian", "marian-two", "nllb", "m2m100", "mbart50"])
def test_ids_are_those_of_the_tokenizer_itself(family, tmp_path):
    ours = vocabulary(family, tmp_path)
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES.get(family, ()), strict=False))
    stock = AutoTokenizer.from_pretrained(tmp_path / family, **languages)(
        GERMAN[:20], text_target=ENGLISH[:20]
    )
    assert ours.source.encode(GERMAN[:20]) == stock["input_ids"]
    assert ours.target.encode(ENGLISH[:20]) == stock["labels"]


@pytest.mark.parametrize(
    ("family", "pad", "start", "forced"),
    [
        ("learnt", "<pad>", "<s>", None),
        ("llama", "<unk>", "<s>", None),
        ("gpt2", "<|endoftext|>", "<|endoftext|>", None),
        ("bart", "<pad>", "</s>", "<s>"),
        ("marian", "<pad>", "</s>", None),
        ("nllb", "<pad>", "</s>", "fra_Latn"),
        ("m2m100", "<pad>", "</s>", "__fr__"),
        ("mbart25", "<pad>", "fr_XX", None),
        ("mbart50", "<pad>", "</s>", "fr_XX"),
    ],
)
def test_special_ids_follow_each_family(family, pad, start, forced, tmp_path):
    ours = vocabulary(family, tmp_path)
    to_id = ours.tokenizer.convert_tokens_to_ids
    assert (ours.pad_id, ours.start_id) == (to_id(pad), to_id(start))
    assert ours.forced_bos_id == (forced and to_id(forced))


@every_family
def test_a_saved_vocabulary_works_in_plain_transformers_beside_a_marian_model(family, tmp_path):
    ours, folder = vocabulary(family, tmp_path), tmp_path / "model"
    ours.save(folder)
    MarianConfig().save_pretrained(folder)
    plain = AutoTokenizer.from_pretrained(folder)

    batch = plain(GERMAN[:8], padding=True)
    assert set(batch) == {"input_ids", "attention_mask"}
    for row, expected in zip(batch["input_ids"], ours.source.encode(GERMAN[:8]), strict=True):
        assert ours.eos_id in expected
        assert row == expected + [ours.pad_id] * (len(row) - len(expected))
    targets = ours.target.encode(ENGLISH[:8])
    assert {row[-1] for row in targets} == {ours.eos_id}
    generated = [[ours.start_id, *row, ours.pad_id] for row in targets]
    assert plain.batch_decode(generated, skip_special_tokens=True) == ours.decode(generated) == ENGLISH[:8]

    again = Vocabulary.load(folder)  # with no languages given
    for name in (
        "fingerprint",
        "pad_id",
        "start_id",
        "forced_bos_id",
        "source_size",
        "target_size",
        "shared",
    ):
        assert getattr(again, name) == getattr(ours, name)


@every_family
def test_text_that_spells_a_special_token_stays_text(family, tmp_path):
    ours = vocabulary(family, tmp_path)
    text = f"the {ours.tokenizer.eos_token} <s> <pad> de_DE cook"
    (ids,) = ours.target.encode([text])
    assert ids.count(ours.eos_id) == 1
    if family not in ("marian", "marian-two"):  # whose English pieces lack some of these letters
        assert ours.decode([ids])[0].replace("E", "") == text.replace("E", "")


def test_an_llm_tokenizer_gains_an_end_token_and_no_piece(tmp_path):
    ours = vocabulary("llama", tmp_path)
    stock = AutoTokenizer.from_pretrained(tmp_path / "llama")
    start, *text = stock(ENGLISH[0])["input_ids"]
    assert ours.target.encode(ENGLISH[:1]) == [[*text, stock.eos_token_id]]
    assert (ours.start_id, ours.target_size) == (start, len(stock))
    as_it_is = Vocabulary.load(tmp_path / "llama", end_sources=False)
    assert as_it_is.source.encode(ENGLISH[:1]) == [[start, *text]]


def test_a_marian_with_two_vocabularies_has_two_sizes(tmp_path):
    two, one = vocabulary("marian-two", tmp_path), vocabulary("marian", tmp_path)
    sizes = [
        len(sentencepiece.SentencePieceProcessor(str(tmp_path / "marian-two" / name)))
        for name in ("source.spm", "target.spm")
    ]
    assert [two.source_size, two.target_size] == sizes
    assert (two.shared, one.shared) == (False, True)


@pytest.mark.parametrize("family", LANGUAGES)
def test_a_tokenizer_with_tags_needs_both_languages_and_knows_them(family, tmp_path):
    folder, (source, target) = published(family, tmp_path), LANGUAGES[family]
    with pytest.raises(ValueError, match="give --source-lang"):
        Vocabulary.load(folder, None, target)
    with pytest.raises(ValueError, match="give --target-lang"):
        Vocabulary.load(folder, source)
    with pytest.raises(ValueError, match="--target-lang e is not among them"):  # though "e" is a piece
        Vocabulary.load(folder, source, "e")
    assert (
        Vocabulary.load(folder, source, target).fingerprint
        != Vocabulary.load(folder, target, source).fingerprint
    )


def test_the_fingerprint_sees_merges_as_well_as_pieces(tmp_path):
    stock = AutoTokenizer.from_pretrained(published("gpt2", tmp_path))
    unmerged = type(stock)(vocab=stock.get_vocab(), merges=[])
    assert Vocabulary.wrap(stock).fingerprint != Vocabulary.wrap(unmerged).fingerprint


@pytest.mark.parametrize("model_type", [None, "marian", "gpt2", "llama", "mbart"])
def test_a_folder_without_a_tokenizer_is_refused(model_type, tmp_path):
    if model_type:
        AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"cannot load a tokenizer from {tmp_path}"):
        Vocabulary.load(tmp_path)


def test_training_gives_exactly_the_size_asked_for_and_the_same_each_time():
    first, second = Vocabulary.train(TEXTS, 333), Vocabulary.train(TEXTS, 333)
    assert first.source_size == first.target_size == len(first.tokenizer) == 333
    assert first.fingerprint == second.fingerprint != Vocabulary.train(TEXTS, 334).fingerprint


def test_learnt_pieces_split_text_as_sentencepiece_does(tmp_path):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS),
        model_prefix=str(tmp_path / "stock"),
        model_type="bpe",
        vocab_size=300,
        pad_id=3,
        character_coverage=1.0,
        minloglevel=2,
    )
    stock = sentencepiece.SentencePieceProcessor(str(tmp_path / "stock.model"))
    assert [ids[:-1] for ids in Vocabulary.train(TEXTS, 300).source.encode(TEXTS)] == stock.encode(TEXTS)


@pytest.mark.parametrize(("size", "advice"), [(20, "characters alone need"), (50_000, "enough for at most")])
def test_an_impossible_size_says_what_is_possible(size, advice):
    with pytest.raises(ValueError, match=rf"{size} pieces: .*{advice} \d+"):
        Vocabulary.train(TEXTS, size)


@pytest.fixture(scope="module")
def large():
    return Vocabulary.train([*TEXTS, *(text.replace(" ", "") for text in TEXTS)], 2048)


@settings(max_examples=100)
@given(st.lists(st.text(st.characters(categories=["L", "N", "P", "S"], exclude_characters="▁"), min_size=1)))
def test_a_large_vocabulary_returns_characters_that_it_never_saw(large, words):
    text = unicodedata.normalize("NFC", " ".join([*words, "½ … ﬁ <0x41> </s>"]))
    assert large.decode(large.target.encode([text])) == [text]
