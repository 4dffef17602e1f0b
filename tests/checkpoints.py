"""Tiny translation models with random weights, in folders laid out as the published ones are.

Those were saved years ago: pickled weights, decoding settings in `config.json`, and some tokenizers as a
SentencePiece model alone. So the files are written here, and not by `save_pretrained`.
"""

import json
from collections.abc import Callable
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, NllbTokenizer
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as MBART50_CODES
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as NLLB_CODES

from tests.tokenizers import BUILDERS, FAIRSEQ_SPECIALS, _bpe, _numbered, _scored, _sentencepiece

SHAPE = {
    "d_model": 32,
    "max_position_embeddings": 128,
    "scale_embedding": True,
    "is_encoder_decoder": True,
} | {
    f"{stack}_{name}": size
    for stack in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32), ("layerdrop", 0.0))
}
FAIRSEQ_IDS = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
FAIRSEQ_TOKENS = dict(
    zip(("bos_token", "pad_token", "eos_token", "unk_token"), FAIRSEQ_SPECIALS, strict=True)
)


def _json(file: Path, content: dict) -> None:
    file.write_text(json.dumps(content))


def _spm(file: Path, side: str, model_type: str, size: int) -> list[str]:
    model = _sentencepiece(side, model_type, size)
    file.write_bytes(model.serialized_model_proto())
    return list(dict(_scored(model)))


def _model(
    folder: Path, config: dict, decoding: dict, *, generation_config=True, dtype=torch.float32
) -> None:
    _json(folder / "config.json", SHAPE | config | decoding)
    if generation_config:
        _json(folder / "generation_config.json", {"_from_model_config": True, **decoding})
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.from_pretrained(folder))
    torch.save(model.to(dtype).state_dict(), folder / "pytorch_model.bin")


def _nllb(folder: Path) -> None:
    _spm(folder / "sentencepiece.bpe.model", "both", "bpe", 250)
    tokenizer = NllbTokenizer(**_bpe(FAIRSEQ_SPECIALS))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    unset = dict.fromkeys(("src_lang", "tgt_lang", "additional_special_tokens"))
    _json(folder / "tokenizer_config.json", FAIRSEQ_TOKENS | unset | {"tokenizer_class": "NllbTokenizer"})
    _json(folder / "special_tokens_map.json", FAIRSEQ_TOKENS | {"additional_special_tokens": NLLB_CODES})
    # It has embeddings for two tokens more than its tokenizer.
    config = {"model_type": "m2m_100", "vocab_size": len(tokenizer) + 2, "tokenizer_class": "NllbTokenizer"}
    _model(folder, config, FAIRSEQ_IDS | {"decoder_start_token_id": 2, "max_length": 200})


def _mbart25(folder: Path) -> None:
    """It has no tokenizer config, and no token for the decoder to start with."""
    _spm(folder / "sentencepiece.bpe.model", "both", "unigram", 200)
    tokenizer = BUILDERS["mbart25"](folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    decoding = FAIRSEQ_IDS | {"forced_eos_token_id": 2, "max_length": 1024, "num_beams": 5}
    _model(folder, {"model_type": "mbart", "vocab_size": len(tokenizer)}, decoding)


def _mbart50(folder: Path) -> None:
    """Only the model's config tells its tokenizer from mBART-25's."""
    pieces = _spm(folder / "sentencepiece.bpe.model", "both", "unigram", 200)
    _json(folder / "tokenizer_config.json", FAIRSEQ_TOKENS | {"language_codes": "ML50"})
    _json(folder / "special_tokens_map.json", FAIRSEQ_TOKENS | {"additional_special_tokens": MBART50_CODES})
    size = len(FAIRSEQ_SPECIALS + pieces + MBART50_CODES) + 1
    config = {"model_type": "mbart", "vocab_size": size, "tokenizer_class": "MBart50Tokenizer"}
    search = {"max_length": 200, "num_beams": 5, "early_stopping": True}
    _model(folder, config, FAIRSEQ_IDS | search | {"decoder_start_token_id": 2, "forced_eos_token_id": 2})


def _marian(folder: Path, separate: bool) -> None:
    """The pad token comes last, and starts the decoder. Two vocabularies are therefore of one size."""
    source = _spm(folder / "source.spm", "de", "unigram", 150)
    target = _spm(folder / "target.spm", "en", "unigram", 110)
    if separate:
        target += [f"unused{index}" for index in range(len(source) - len(target))]
        _json(folder / "target_vocab.json", _numbered(["</s>", "<unk>", *target, "<pad>"]))
    else:
        source = [">>eng<<", ">>fra<<", *dict.fromkeys(source + target)]
    _json(folder / "vocab.json", _numbered(["</s>", "<unk>", *source, "<pad>"]))
    languages = {"source_lang": "de", "target_lang": "en" if separate else "mul"}
    _json(folder / "tokenizer_config.json", languages | {"separate_vocabs": separate})
    pad = len(source) + 2
    config = {"model_type": "marian", "activation_function": "swish", "static_position_embeddings": True}
    sizes = {
        "vocab_size": pad + 1,
        "decoder_vocab_size": pad + 1,
        "share_encoder_decoder_embeddings": not separate,
    }
    ids = {"bos_token_id": 0, "eos_token_id": 0, "forced_eos_token_id": 0, "pad_token_id": pad}
    search = {"decoder_start_token_id": pad, "bad_words_ids": [[pad]], "max_length": 512, "num_beams": 4}
    _model(folder, config | sizes, ids | search, generation_config=separate, dtype=torch.float16)


LAYOUTS: dict[str, Callable[[Path], None]] = {
    "nllb": _nllb,
    "mbart25": _mbart25,
    "mbart50": _mbart50,
    "marian-two": lambda folder: _marian(folder, separate=True),
    "marian-tags": lambda folder: _marian(folder, separate=False),
}


def checkpoint(layout: str, parent: Path) -> Path:
    (folder := parent / layout).mkdir()
    LAYOUTS[layout](folder)
    return folder
