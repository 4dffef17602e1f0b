"""How the encoder-decoders that run packed differ."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfe_core.packed import IGNORE


class Family(NamedTuple):
    architecture: str
    pre_norm: bool  # and a final norm on each stack
    embedding_norm: bool
    scales_embedding: bool  # the stack applies `embed_scale`; elsewhere the embedding does so itself
    logits_bias: bool
    starts_with_last_label: bool  # which is the language tag; elsewhere a fixed token starts
    counts_positions: bool  # over the tokens other than padding, which has none; elsewhere by column
    # Gets the [span, width] table from the position module, given a [1, span, 1] stand-in for a batch.
    positions: Callable[[Any, Tensor], Tensor]


def _by_shape(module: Any, batch: Tensor) -> Tensor:
    return module(batch.shape[:2])


def _by_ids(module: Any, batch: Tensor) -> Tensor:
    return module(batch[..., 0])[0]


def _by_embeds(module: Any, batch: Tensor) -> Tensor:
    return module(None, batch)[0]


# fmt: off
FAMILIES = {
    #                                                   pre    norm   scale  bias   last   counts
    "marian":  Family("MarianMTModel",                  False, False, True,  True,  False, False, _by_shape),
    "bart":    Family("BartForConditionalGeneration",   False, True,  False, True,  False, False, _by_ids),
    "mbart":   Family("MBartForConditionalGeneration",  True,  True,  False, True,  True,  False, _by_ids),
    "m2m_100": Family("M2M100ForConditionalGeneration", True,  False, False, False, False, True,  _by_embeds),
}
# fmt: on


def family_of(model: Any) -> Family:
    return FAMILIES[model.config.model_type]


def longest_sentence(model: Any) -> float:
    """The most tokens that the model has positions for."""
    return float("inf") if family_of(model).counts_positions else model.config.max_position_embeddings


def shifted(config: Any, labels: Tensor, starts_with_last_label: bool) -> Tensor:
    """The decoder's inputs for [batch, length] labels, as the stock model shifts them."""
    ids = labels.masked_fill(labels == IGNORE, config.pad_token_id)
    if starts_with_last_label:
        start = ids.gather(1, (ids != config.pad_token_id).sum(1, keepdim=True).sub(1).clamp(min=0))
    elif getattr(config, "decoder_start_token_id", None) is None:
        raise ValueError(
            "the model's config has no decoder_start_token_id: set it, or give decoder_input_ids"
        )
    else:
        start = torch.full_like(ids[:, :1], config.decoder_start_token_id)
    return torch.cat([start, ids[:, :-1]], 1)
