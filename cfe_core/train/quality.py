"""What a validation says of an encoder-decoder beside its loss: accuracy, and BLEU."""

from typing import Any

import torch

from cfe_core.data.batches import Batches
from cfe_core.data.by_length import batches_by_length
from cfe_core.data.store import Store
from cfe_core.evaluate.metrics import evaluate
from cfe_core.evaluate.search import BATCH_TOKENS, generate_rows
from cfe_core.hf.encoder_decoder import decoder_states
from cfe_core.train.objectives import likeliest
from cfe_core.train.step import Step, autocast


@torch.no_grad()
def quality(step: Step, pairs: Store, batches: Batches) -> dict[str, float]:
    """Only the rank that writes the log measures it."""
    if not step.ranks.leads:
        return {}
    step.model.eval()
    with autocast(step.device, step.dtype):
        figures = {"valid_accuracy": _accuracy(step.model, batches)}
    if count := min(step.recipe.bleu_pairs, len(pairs)):
        figures["valid_bleu"] = _bleu(step.model, pairs, count)
    step.model.train()
    return figures


def _accuracy(model: Any, batches: Batches) -> float:
    """The share of labels that are the likeliest token, given the labels before them."""
    loaded = (batches.load(pairs, model.device) for pairs in batches.epoch())
    right = sum((likeliest(model, decoder_states(model, x)) == x.labels).sum() for x in loaded)
    return int(right) / len(batches.target.tokens)


def _bleu(model: Any, pairs: Store, count: int) -> float:
    """Of the first pairs' greedy translations."""
    vocabulary, lines = pairs.vocabulary, dict[int, str]()
    options = {"num_beams": 1, "length_penalty": 1.0, "early_stopping": False} | vocabulary.language_options
    for batch in batches_by_length(pairs.source.lengths[:count].tolist(), BATCH_TOKENS):
        rows = generate_rows(model, [pairs.source[x].tolist() for x in batch], vocabulary.pad_id, options)
        lines |= dict(zip(batch, vocabulary.decode(rows), strict=True))
    return evaluate(list(lines.values()), [[pairs.text(x) for x in lines]]).bleu
