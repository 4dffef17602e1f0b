"""Our loop beside `generate`'s own, on models whose sentences end at different steps."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForSeq2SeqLM, GenerationConfig

from cfe_core.evaluate.beam import beam_search
from tests.pretrained import language_model

SIZE, PAD, END = 12, 1, 2
SOURCES = [[5, 6, 7, 8, 9, END], [3, END], [11, 4, 4, END], [10, 9, 3, END], [7, END], [8, 3, 11, 6, END]]
OPTIONS = [
    {"num_beams": 1},
    {"num_beams": 1, "repetition_penalty": 1.5, "eos_token_id": [END, 5]},
    {"num_beams": 1, "encoder_repetition_penalty": 3.0},
    {"num_beams": 3, "early_stopping": True},
    {"num_beams": 3, "early_stopping": False, "length_penalty": 0.6, "eos_token_id": [END, 5]},
    {"num_beams": 2, "early_stopping": "never", "length_penalty": 0.5},
    {"num_beams": 2, "early_stopping": "never", "length_penalty": -1.0, "use_cache": False},
    {"num_beams": 3, "forced_bos_token_id": 4, "forced_eos_token_id": END, "no_repeat_ngram_size": 2},
    {"num_beams": 2, "bad_words_ids": [[6]], "renormalize_logits": True, "min_new_tokens": 3},
    {"num_beams": 2, "encoder_no_repeat_ngram_size": 1, "early_stopping": True},
    {"num_beams": 2, "repetition_penalty": 1.5, "sequence_bias": [[[4, 6], 2.0]]},
]


def model_of(family):
    if family == "llama":
        model = language_model(SIZE)
    else:
        torch.manual_seed(0)
        if family == "t5":
            shape = {"d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 2.0}
        else:
            sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
            shape = {f"{x}_{name}": size for x in ("encoder", "decoder") for name, size in sizes.items()}
            shape["init_std"] = 0.5
        config = AutoConfig.for_model(family, vocab_size=SIZE, d_model=16, pad_token_id=PAD, **shape)
        model = AutoModelForSeq2SeqLM.from_config(config).eval()
    ids = {"pad_token_id": PAD, "eos_token_id": END, "decoder_start_token_id": 0}
    model.generation_config = GenerationConfig(max_new_tokens=9, **ids)
    return likelier_to_end(model.double())


def likelier_to_end(model):
    def scaled(_, __, logits):
        return (logits - logits.mean(-1, keepdim=True)) / logits.std(-1, keepdim=True) + bonus

    bonus = 1.0 * (torch.arange(SIZE) == END)
    model.get_output_embeddings().register_forward_hook(scaled)
    return model


def stock(model, options):
    """The tokens of all sources' hypotheses, end to end, and from a beam their scores."""
    count, encodes = options["num_beams"], model.config.is_encoder_decoder
    ids = pad_sequence(list(map(torch.tensor, SOURCES)), True, PAD, "right" if encodes else "left")
    asked = {"num_return_sequences": count, "output_scores": True, "return_dict_in_generate": True}
    output = model.generate(ids, attention_mask=(ids != PAD).long(), **options, **asked)
    tokens = output.sequences[:, 1 if encodes else ids.shape[1] :]
    ends = torch.isin(tokens, torch.tensor(options.get("eos_token_id", END))).long()
    rows = [tuple(row[written].tolist()) for row, written in zip(tokens, ends.cumsum(1) == ends, strict=True)]
    return rows, output.sequences_scores.tolist() if count > 1 else None


@pytest.mark.parametrize("family", ["bart", "t5", "llama"])
def test_hypotheses_and_scores_are_those_of_generate(family):
    model, lengths = model_of(family), set()
    for options in OPTIONS:
        ours = [x for beam in beam_search(model, SOURCES, PAD, options) for x in beam]
        tokens, scores = stock(model, options)
        assert [x.tokens for x in ours] == tokens, options
        if scores:
            penalty = options.get("length_penalty", 1.0)
            assert [x.score(penalty) for x in ours] == pytest.approx(scores, rel=1e-4), options
        lengths.update(map(len, tokens))
    assert len(lengths) > 5


def test_a_source_is_read_once_and_a_sentence_that_has_ended_costs_nothing():
    model, rows = model_of("bart"), []
    model.generation_config.cache_implementation = "quantized"
    model.get_decoder().register_forward_hook(lambda _, __, output: rows.append(len(output[0])))
    beams = beam_search(model, SOURCES, PAD, {"num_beams": 2, "early_stopping": True})
    steps = [max(len(x.tokens) for x in beam) for beam in beams]
    assert len(set(steps)) > 1
    assert rows == [len(SOURCES), *(2 * sum(n > step for n in steps) for step in range(1, max(steps)))]


def test_a_beam_that_is_wider_than_the_choice_holds_only_real_hypotheses():
    (beam,) = beam_search(model_of("bart"), SOURCES[:1], PAD, {"num_beams": 20, "max_new_tokens": 1})
    assert sorted(x.tokens for x in beam) == [(token,) for token in range(SIZE)]
