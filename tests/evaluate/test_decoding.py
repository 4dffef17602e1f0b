import unicodedata
from contextlib import nullcontext

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from cfe_core.data.vocabulary import Vocabulary
from cfe_core.evaluate.beam import Hypothesis
from cfe_core.evaluate.decoding import load_translator, n_best, translate
from tests.pretrained import translator
from tests.tokenizers import GERMAN, published, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
LINES = GERMAN[:6]


def plain(folder, lines, **options):
    """A sentence at a time, with nothing but transformers."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    model.config.vocab_size = model.lm_head.out_features  # which beam search needs in transformers 5.17
    rows = [model.generate(**tokenizer(line, return_tensors="pt"), **options)[0] for line in lines]
    return [tokenizer.decode(row, skip_special_tokens=True).replace("\n", " ") for row in rows]


def saved(family, folder):
    ours = vocabulary(family, folder)
    ours.save(folder / "run" / "best")
    translator(ours).save_pretrained(folder / "run" / "best")
    return folder / "run" / "best"


@pytest.mark.parametrize(
    ("family", "beam"), [("learnt", 2), ("llama", 2), ("gpt2", 2), ("marian-two", 2), ("marian", 1)]
)
def test_translations_are_those_of_plain_transformers_in_order(family, beam, tmp_path, monkeypatch):
    monkeypatch.setattr("cfe_core.evaluate.search.BATCH_TOKENS", 150)
    folder = saved(family, tmp_path)
    GenerationConfig.from_pretrained(folder, num_beams=beam).save_pretrained(folder)
    expected = plain(folder, LINES)
    assert len(set(expected)) > 3
    assert translate(*load_translator(folder.parent), ["", *LINES, " \t"]) == ["", *expected, ""]


def test_a_tokenizer_that_adds_no_end_token_is_used_as_it_is(tmp_path):
    folder = published("llama", tmp_path)
    translator(Vocabulary.load(folder)).save_pretrained(folder)
    assert translate(*load_translator(folder), LINES) == plain(folder, LINES)


def test_beam_and_length_penalty_override_the_generation_config(tmp_path):
    folder = saved("learnt", tmp_path)
    model, ours = load_translator(folder)
    model.final_logits_bias[0, ours.eos_id] = 8  # so that hypotheses differ in length
    model.save_pretrained(folder)
    results = [translate(model, ours, LINES, beam=4, length_penalty=penalty) for penalty in (0.0, 3.0)]
    assert results == [plain(folder, LINES, num_beams=4, length_penalty=penalty) for penalty in (0.0, 3.0)]
    assert results[0] != results[1] != plain(folder, LINES, length_penalty=3.0)


@pytest.mark.parametrize(
    ("family", "option", "tag"),
    [("nllb", "forced_bos_token_id", "fra_Latn"), ("mbart25", "decoder_start_token_id", "fr_XX")],
)
def test_the_target_language_is_forced(family, option, tag, tmp_path):
    folder = saved(family, tmp_path)
    model, ours = load_translator(folder)
    model.generation_config.decoder_start_token_id = ours.eos_id
    expected = plain(folder, LINES, **{option: ours.tokenizer.convert_tokens_to_ids(tag)})
    assert (
        translate(model, ours, LINES) == expected != plain(folder, LINES, decoder_start_token_id=ours.eos_id)
    )


def test_a_long_line_is_translated_in_parts_and_the_user_is_told(tmp_path, capsys):
    ours = vocabulary("learnt", tmp_path)
    first, second = sorted(GERMAN, key=len)[-2:]
    model = translator(ours, positions=max(map(len, ours.source.encode([first, second]))))
    whole, unbroken, *parts = translate(model, ours, [f"{first} {second}", "x" * 300, first, second])
    assert whole == " ".join(parts)
    assert unbroken
    told = capsys.readouterr().err
    assert "translated in parts: line 1, 2\n" in told
    assert "stopped at the model's limit of 9 tokens: line 1, 2" in told


def test_a_line_break_from_the_model_does_not_break_the_line(tmp_path):
    ours = vocabulary("llama", tmp_path)
    model = translator(ours)
    model.final_logits_bias[0, ours.tokenizer.convert_tokens_to_ids("<0x0A>")] = 1e3
    assert translate(model, ours, LINES[:1]) == [" "]


def test_a_model_in_training_decodes_without_dropout_and_stays_in_training(tmp_path):
    ours = vocabulary("learnt", tmp_path)
    model = translator(ours)
    expected = translate(model, ours, LINES)
    assert translate(model.train(), ours, LINES) == expected
    assert model.training


def test_a_checkpoint_in_half_precision_decodes_in_float32(tmp_path):
    folder = saved("learnt", tmp_path)
    load_translator(folder)[0].bfloat16().save_pretrained(folder)
    assert load_translator(folder)[0].dtype == torch.float32


def test_an_end_token_that_also_pads_is_not_masked(tmp_path):
    ours, masks = vocabulary("gpt2", tmp_path), []
    model = translator(ours)
    model.get_encoder().register_forward_pre_hook(
        lambda _, __, inputs: masks.append(inputs["attention_mask"].tolist()), with_kwargs=True
    )
    translate(model, ours, ["###", "#"])
    assert masks == [[[1, 1, 1, 1], [1, 1, 0, 0]]]


@pytest.fixture
def ending(tmp_path):
    """A model whose hypotheses differ in length, and its vocabulary."""
    ours = vocabulary("learnt", tmp_path)
    model = translator(ours)
    model.final_logits_bias[0, ours.eos_id] = 8
    return model, ours


def test_n_best_lists_are_the_beams_of_plain_transformers(ending):
    model, ours = ending
    lists = n_best(model, ours, ["", *LINES], 3, beam=4, length_penalty=0.6)
    assert lists[0] == [("", 0.0)]
    assert [x[0].text for x in lists[1:]] == translate(model, ours, LINES, beam=4, length_penalty=0.6)
    options = {"num_beams": 4, "num_return_sequences": 3, "length_penalty": 0.6, "output_scores": True}
    for line, candidates in zip(LINES, lists[1:], strict=True):
        stock = model.generate(
            **ours.tokenizer(line, return_tensors="pt"), **options, return_dict_in_generate=True
        )
        assert [x.text for x in candidates] == ours.decode(stock.sequences)
        assert [x.score for x in candidates] == pytest.approx(stock.sequences_scores.tolist(), rel=1e-4)


@pytest.mark.parametrize("beam", [1, 2])
def test_a_score_is_the_log_probability_over_a_power_of_the_length(ending, beam):
    model, ours = ending
    lengths = set()
    for line, (best,) in zip(
        LINES, n_best(model, ours, LINES, 1, beam=beam, length_penalty=0.6), strict=True
    ):
        source = ours.tokenizer(line, return_tensors="pt")
        labels = model.generate(**source, num_beams=beam, length_penalty=0.6)[:, 1:]
        lengths.add(length := labels.shape[1])
        assert best.score == pytest.approx(
            -model(**source, labels=labels).loss.item() * length**0.4, rel=1e-4
        )
    assert len(lengths) > 1


def test_a_config_that_samples_several_sequences_gives_the_one_of_plain_search(ending):
    model, ours = ending
    expected = translate(model, ours, LINES, beam=2)
    model.generation_config.update(do_sample=True, top_k=1, num_beams=4, num_return_sequences=4)
    assert translate(model, ours, LINES, beam=2) == expected


@pytest.mark.parametrize(
    ("name", "value", "refused_with"),
    [
        ("num_beam_groups", 2, {2}),
        ("num_beam_groups", 1, set()),
        ("penalty_alpha", 0.6, {1}),
        ("dola_layers", "high", {1}),
        ("force_words_ids", [[5]], {1, 2}),
        ("stop_strings", ["."], {1, 2}),
        ("token_healing", True, {1, 2}),
    ],
)
def test_another_kind_of_search_is_refused_by_name(name, value, refused_with, ending):
    model, ours = ending
    setattr(model.generation_config, name, value)
    for beam in (1, 2):
        with pytest.raises(ValueError, match=f"sets {name}, ") if beam in refused_with else nullcontext():
            translate(model, ours, LINES[:1], beam=beam)


@pytest.mark.parametrize(("name", "value"), [("max_time", 1e-9), ("cache_implementation", "quantized")])
def test_a_setting_that_would_spoil_translations_is_ignored_and_named(name, value, ending, capsys):
    model, ours = ending
    expected = translate(model, ours, LINES[:1])
    assert "ignored" not in capsys.readouterr().err
    setattr(model.generation_config, name, value)
    assert translate(model, ours, LINES[:1]) == expected
    assert f"{name} is ignored" in capsys.readouterr().err


def test_only_the_models_own_beam_is_widened(ending):
    assert n_best(*ending, LINES, 5) == n_best(*ending, LINES, 5, beam=5)
    with pytest.raises(ValueError, match="a beam of 2 gives 1 to 2 candidates, not 5"):
        n_best(*ending, LINES, 5, beam=2)


def test_a_line_without_text_is_not_shown_to_the_model_and_accents_may_be_decomposed(tmp_path):
    ours = vocabulary("llama", tmp_path)
    lines = ["\0", "\u200b\ufeff", "\u2028", "Bäcker", unicodedata.normalize("NFD", "Bäcker"), "Backer"]
    *blank, one, other, third = n_best(translator(ours), ours, lines, 2)
    assert blank == [[("", 0.0)]] * 3
    assert one == other != third


@pytest.fixture
def doubling(tmp_path, monkeypatch):
    """A stand-in for a model that writes each word twice, as far as its limit lets it."""
    ours = vocabulary("learnt", tmp_path)
    model = translator(ours, positions=512)

    def generate(input_ids, max_new_tokens, **_):
        texts = [" ".join(f"{word} {word}" for word in text.split()) for text in ours.decode(input_ids)]
        return [[Hypothesis(tuple(ids[:max_new_tokens]), -1.0)] for ids in ours.target.encode(texts)]

    monkeypatch.setattr(model, "generate", generate)
    return model, ours


@pytest.mark.parametrize("limit", [128, None])
@pytest.mark.parametrize("ends", [".", ""])
@pytest.mark.parametrize("sentences", [8, 20, 300])
def test_no_word_is_lost_to_the_limit_on_a_source_or_on_a_translation(
    doubling, sentences, ends, limit, capsys
):
    model, ours = doubling
    model.generation_config.max_length = limit
    line = " ".join(sentence.replace(".", ends) for sentence in GERMAN[:sentences])
    assert translate(model, ours, [line])[0].split() == [word for word in line.split() for _ in range(2)]
    assert "stopped" not in capsys.readouterr().err


def test_a_model_that_overflows_is_refused(ending):
    model, ours = ending
    model.final_logits_bias[0, 5] = torch.inf
    for beam in (1, 2):
        with pytest.raises(ValueError, match="try --dtype float32"):
            translate(model, ours, LINES, beam=beam)
