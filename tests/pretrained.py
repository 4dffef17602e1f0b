"""Tiny stock models with random weights, and stores of the toy corpus, for tests that need whole folders."""

from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, MarianConfig, MarianMTModel

from cfe_core.data.store import Pair, Store
from cfe_core.data.vocabulary import Vocabulary


def language_model(vocab_size: int, model_type: str = "llama", **settings: object) -> torch.nn.Module:
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    if model_type != "gpt2":
        shape |= {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
    config = AutoConfig.for_model(
        model_type, vocab_size=vocab_size, initializer_range=0.5, **shape, **settings
    )
    return AutoModelForCausalLM.from_config(config).eval()


def translator(vocabulary: Vocabulary, positions: int = 128) -> MarianMTModel:
    """Its weights are large enough for the output to depend on the source."""
    torch.manual_seed(0)
    ids = {
        "pad_token_id": vocabulary.pad_id,
        "eos_token_id": vocabulary.eos_id,
        "decoder_start_token_id": vocabulary.start_id,
        "forced_eos_token_id": None,
    }
    shape = {
        f"{half}_{name}": size
        for half in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 32))
    }
    config = MarianConfig(
        vocab_size=vocabulary.source_size,
        decoder_vocab_size=vocabulary.target_size,
        share_encoder_decoder_embeddings=vocabulary.shared,
        d_model=32,
        max_position_embeddings=positions,
        init_std=0.5,
        **shape,
        **ids,
    )
    model = MarianMTModel(config).eval()
    model.generation_config = GenerationConfig(max_length=10, num_beams=2, **ids)
    return model


def store_of(path: Path, vocabulary: Vocabulary, sources: Sequence[str], targets: Sequence[str]) -> Store:
    pairs = map(Pair, vocabulary.source.encode(sources), vocabulary.target.encode(targets), targets)
    return Store.write(path, vocabulary, [list(pairs)])


def write_lines(file: Path, lines: Sequence[str]) -> Path:
    file.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return file
