"""The causal model that a run starts from, and the tokenizer that is saved with it."""

import copy
from pathlib import Path
from typing import Any

import torch
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    TokenizersBackend,
)

from cfe_core.data.pretrained import load_config, load_model
from cfe_core.data.prompts import opening_id
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.devices import default_device
from cfe_core.hf import patch
from cfe_core.hf.causal import FAMILIES, check_config
from cfe_core.train.models import set_search
from cfe_core.train.parallel import building
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.step import product_type

# What the families' configs call the recipe's dropouts.
_DROPOUTS = {
    "dropout": ("resid_pdrop", "embd_pdrop"),
    "attention_dropout": ("attention_dropout", "attn_pdrop"),
}


def llama_config(recipe: Recipe, vocab_size: int, **settings: Any) -> PreTrainedConfig:
    """A Llama of the recipe's shape. It has no pad token, whose embedding would never learn."""
    if (head := recipe.width // recipe.heads) % 2:
        raise ValueError(f"rotary positions need width / heads to be even; got {head}: change either")
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=recipe.width,
        intermediate_size=recipe.feed_forward,
        num_hidden_layers=recipe.layers,
        num_attention_heads=recipe.heads,
        num_key_value_heads=recipe.key_value_heads or recipe.heads,
        max_position_embeddings=max([recipe.positions, *(stage.row_length for stage in recipe.scheduled)]),
        tie_word_embeddings=recipe.tied_embeddings,
        **settings,
    )
    return _with_dropouts(config, recipe)


def saved_config(name_or_path: str | Path, recipe: Recipe) -> PreTrainedConfig:
    """A checkpoint's own, with the recipe's dropout."""
    config = load_config(name_or_path)
    if config.model_type not in FAMILIES:
        raise ValueError(
            f"{name_or_path} is a {config.model_type} model, "
            f"and a recipe with stages supports {', '.join(FAMILIES)}"
        )
    check_config(config)
    return _with_dropouts(config, recipe)


def causal_model(config: PreTrainedConfig, weights: str | Path | None, recipe: Recipe, ranks: Ranks) -> Any:
    """This rank's part, patched and in float32, with a folder's or a hub name's weights, or random ones."""
    device = default_device()
    loss: dict[str, Any] = {"label_smoothing": recipe.label_smoothing, "smoothing": recipe.smoothing}
    if weights is not None and not ranks.layout.splits_model:
        what = "a causal language model"
        whole = load_model(AutoModelForCausalLM, what, weights, config=config, dtype=torch.float32)
        return patch(whole, **loss).to(device)
    model = building.skeleton(config, ranks, product_type(recipe, device), **loss)
    building.allocate(model, device)
    if weights is None:
        building.draw_weights(model, recipe.seed)
    else:
        building.load_weights(model, building.weight_files(weights))
    return model


def generation_config(recipe: Recipe, vocabulary: Vocabulary, longest_target: int) -> GenerationConfig:
    """In place of a checkpoint's own, which may sample, or stop at another token."""
    config = GenerationConfig(
        bos_token_id=opening_id(vocabulary.tokenizer),
        eos_token_id=vocabulary.eos_id,
        pad_token_id=vocabulary.pad_id,
        max_new_tokens=max(2 * longest_target, 128),
    )
    set_search(config, recipe)
    return config


def opening_tokenizer(vocabulary: Vocabulary) -> PreTrainedTokenizerBase:
    """For a new model: the data's pieces, framed as `<s> text`, where the data's own would end a prompt."""
    given = vocabulary.tokenizer
    if not given.is_fast or vocabulary.language_options:
        raise ValueError(
            f"{type(given).__name__} is made for encoder-decoders: prepare the data with --vocab-size, or "
            "with a causal model's tokenizer"
        )
    backend, opening = copy.deepcopy(given.backend_tokenizer), opening_id(given)
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, padding_side="left", split_special_tokens=True, **given.special_tokens_map
    )
    token = given.convert_ids_to_tokens(opening)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=[token, "$A"], special_tokens=[(token, opening)]
    )
    return tokenizer


def _with_dropouts(config: PreTrainedConfig, recipe: Recipe) -> PreTrainedConfig:
    for key, names in _DROPOUTS.items():
        share, present = float(getattr(recipe, key)), [name for name in names if hasattr(config, name)]
        if share and not present:
            raise ValueError(f"a {config.model_type} model has no {key}: set it to 0; got {share}")
        config.update(dict.fromkeys(present, share))
    return config
