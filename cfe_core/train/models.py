"""The encoder-decoder that a run starts from."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, MarianConfig, MarianMTModel

from cfe_core.data.pretrained import load_config, load_model
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.hf.families import FAMILIES, family_of, longest_sentence
from cfe_core.train.recipe import Recipe


def transformer(recipe: Recipe, vocab_size: int, **settings: Any) -> Any:
    """fairseq's Transformer as a Marian model: post-norm, ReLU, scaled and tied embeddings, its weights."""
    shape = {"layers": recipe.layers, "attention_heads": recipe.heads, "ffn_dim": recipe.feed_forward}
    config = MarianConfig(
        vocab_size=vocab_size,
        d_model=recipe.width,
        max_position_embeddings=recipe.positions,
        activation_function="relu",
        scale_embedding=True,
        forced_eos_token_id=None,
        **{f"{stack}_{key}": value for stack in ("encoder", "decoder") for key, value in shape.items()},
        **_dropouts(recipe),
        **settings,
    )
    model = MarianMTModel(config)
    for name, module in model.model.named_modules():
        if isinstance(module, nn.Linear):
            gain = 0.5**0.5 if name.endswith(("q_proj", "k_proj", "v_proj")) else 1.0
            nn.init.xavier_uniform_(module.weight, gain)
        elif name.endswith("embed_tokens"):
            nn.init.normal_(module.weight, std=recipe.width**-0.5)
    return model


def new_model(recipe: Recipe, vocabulary: Vocabulary) -> Any:
    ids = {
        "pad_token_id": vocabulary.pad_id,
        "eos_token_id": vocabulary.eos_id,
        "decoder_start_token_id": vocabulary.start_id,
    }
    model = transformer(
        recipe,
        vocabulary.source_size,
        decoder_vocab_size=vocabulary.target_size,
        share_encoder_decoder_embeddings=vocabulary.shared,
        **ids,
    )
    model.generation_config = GenerationConfig(forced_bos_token_id=vocabulary.forced_bos_id, **ids)
    return model


def saved_model(name_or_path: str | Path, recipe: Recipe) -> Any:
    """A saved model in float32, with the recipe's dropout."""
    if (kind := load_config(name_or_path).model_type) not in FAMILIES:
        raise ValueError(f"{name_or_path} is a {kind} model, and training supports {', '.join(FAMILIES)}")
    model = load_model(
        AutoModelForSeq2SeqLM, "a translation model", name_or_path, dtype=torch.float32, **_dropouts(recipe)
    )
    if model.config.model_type == "marian":
        # Loading may thaw the sinusoids. They are never saved, so what they learnt would be lost.
        for stack in (model.model.encoder, model.model.decoder):
            stack.embed_positions.requires_grad_(False)
    return model


def set_search(config: GenerationConfig, recipe: Recipe) -> None:
    config.num_beams = recipe.beam
    config.length_penalty = float(recipe.length_penalty) if recipe.beam > 1 else None
    config.early_stopping = True if recipe.beam > 1 else None


def set_decoding(model: Any, recipe: Recipe, vocabulary: Vocabulary, longest_target: int) -> None:
    """Makes plain `generate` on the saved model decode as the recipe says, into the data's language."""
    config = model.generation_config
    set_search(config, recipe)
    # Without a length, `generate` stops at 20 tokens.
    own = config.max_new_tokens or config.max_length or 0
    config.max_length = min(max(own, 2 * longest_target, 128), longest_sentence(model))
    config.max_new_tokens = None  # which would go before it
    if config.forced_eos_token_id != vocabulary.eos_id:
        config.forced_eos_token_id = None  # Marian's default is id 0, whatever that is
    for name, value in vocabulary.language_options.items():
        setattr(config, name, value)
    # Training starts the decoder with this token too, so the stock forward and `generate` must agree on it.
    config.decoder_start_token_id = model.config.decoder_start_token_id = _start_id(model, vocabulary)


def _dropouts(recipe: Recipe) -> dict[str, float]:
    return {x: float(getattr(recipe, x)) for x in ("dropout", "attention_dropout", "activation_dropout")}


def _start_id(model: Any, vocabulary: Vocabulary) -> int:
    """What the stock forward puts before the labels."""
    last_label = vocabulary.eos_id if family_of(model).starts_with_last_label else None
    tag = vocabulary.language_options.get("decoder_start_token_id")
    named = model.config.decoder_start_token_id, model.generation_config.decoder_start_token_id
    return next(token for token in (tag, last_label, *named, vocabulary.start_id) if token is not None)
