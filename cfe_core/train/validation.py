"""What a validation logs: the loss and, of an encoder-decoder, also its accuracy and BLEU."""

from collections.abc import Sequence
from typing import Any

import torch

from cfe_core.data.batches import Batches
from cfe_core.data.by_length import batches_by_length
from cfe_core.data.store import Store
from cfe_core.evaluate.metrics import evaluate
from cfe_core.evaluate.search import BATCH_TOKENS, generate_rows
from cfe_core.hf.encoder_decoder import decoder_states
from cfe_core.hf.loss import logits_of, sums_from_logits
from cfe_core.packed import PackedPairs
from cfe_core.train.feeds import Loader
from cfe_core.train.objectives import Context, Parts
from cfe_core.train.step import Step

# At a time: few enough for the cache, and enough for a full-speed product.
_LOGITS, _FEWEST_ROWS = 1 << 21, 256


def validate_causal(step: Step, data: Loader, batches: Sequence[Any]) -> dict[str, float]:
    return {"valid_loss": step.evaluate(step.share(data, batches), sum(map(data.labels_in, batches)))}


def validate_translator(step: Step, pairs: Store, data: Batches) -> dict[str, float]:
    """Only the rank that writes the log measures BLEU."""
    tokens = len(data.target.tokens)
    sums = step.measure(_loss_and_hits, step.share(data, data.epoch()), tokens)
    figures = {"valid_loss": sums["loss"], "valid_accuracy": sums["hits"] / tokens}
    if step.ranks.leads and step.recipe.bleu_pairs:
        figures["valid_bleu"] = _bleu(step.model, pairs, step.recipe.bleu_pairs)
    return figures


def _loss_and_hits(model: Any, batch: PackedPairs, at: Context) -> Parts:
    """A hit is a label that is the likeliest token, given the labels before it."""
    rows, losses, hits = max(_LOGITS // model.lm_head.out_features, _FEWEST_ROWS), [], []
    for states, labels in zip(
        decoder_states(model, batch).split(rows), batch.labels.split(rows), strict=True
    ):
        logits = logits_of(model, states)  # the hits need them, so a fused loss would only repeat the product
        losses.append(sums_from_logits(model.cfe_settings, [logits], labels)["loss"])
        hits.append(logits.argmax(1) == labels)
    return {"loss": torch.stack(losses).sum() / at.tokens, "hits": torch.cat(hits).sum()}


def _bleu(model: Any, pairs: Store, count: int) -> float:
    """Of the first pairs' greedy translations. Autocast would cast every weight again for each token."""
    vocabulary, lines = pairs.vocabulary, dict[int, str]()
    options = {"num_beams": 1} | vocabulary.language_options
    for batch in batches_by_length(pairs.source.lengths[:count].tolist(), BATCH_TOKENS):
        rows = generate_rows(model, [pairs.source[x].tolist() for x in batch], vocabulary.pad_id, options)
        lines |= dict(zip(batch, vocabulary.decode(rows), strict=True))
    return evaluate(list(lines.values()), [[pairs.text(x) for x in lines]]).bleu
