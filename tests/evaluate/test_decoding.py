import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, GenerationConfig

from cfe_core.data.vocabulary import Vocabulary
from cfe_core.evaluate.decoding import load_translator, translate
from tests.pretrained import translator
from tests.tokenizers import GERMAN, published, vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")
LINES = GERMAN[:6]


def plain(folder, lines, **options):
    """A sentence at a time, with nothing but transformers."""
    model, tokenizer = AutoModelForSeq2SeqLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    rows = [model.generate(**tokenizer(line, return_tensors="pt"), **options)[0] for line in lines]
    return [tokenizer.decode(row, skip_special_tokens=True).replace("\n", " ") for row in rows]


def saved(family, folder):
    ours = vocabulary(family, folder)
    ours.save(folder / "run" / "best")
    translator(ours).save_pretrained(folder / "run" / "best")
    return folder / "run" / "best"


# Beam search in transformers 5.17 fails on a Marian whose vocabularies differ in size.
@pytest.mark.parametrize(("family", "beam"), [("learnt", 2), ("llama", 2), ("gpt2", 2), ("marian-two", 1)])
def test_translations_are_those_of_plain_transformers_in_order(family, beam, tmp_path, monkeypatch):
    monkeypatch.setattr("cfe_core.evaluate.decoding.BATCH_TOKENS", 300)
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
    assert "line 1 is over" in told
    assert "line 2 is over" in told
    assert "stopped at the generation config's limit of 10 tokens" in told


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
