"""A tiny language model, trained on the spot, to stand in for an LLM."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cfe_core.data.batches import Batches
from cfe_core.data.sentences import Sentences
from cfe_core.data.vocabulary import Vocabulary
from cfe_core.ops.loss import linear_cross_entropy
from cfe_core.packed import IGNORE, PackedPairs
from cfe_core.teacher.language_model import Teacher
from cfe_core.train.causal_models import causal_model, llama_config
from cfe_core.train.feeds import Epochs
from cfe_core.train.loop import fit
from cfe_core.train.objectives import Context
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Run
from cfe_core.train.step import Step


def train_teacher(texts: Sequence[str], vocabulary: Vocabulary, recipe: Recipe, out: Path) -> Teacher:
    """A Llama of the recipe's shape, trained on the texts exactly as it will later read them."""
    recipe = dataclasses.replace(recipe, dropout=0.0)
    model = causal_model(llama_config(recipe, vocabulary.target_size), None, recipe, Ranks())
    teacher = Teacher(model, vocabulary.tokenizer, "the demo's language model")
    sentences = Sentences.of(teacher.encode(texts))
    data = Batches(sentences, sentences, recipe.batch_tokens, teacher.start_id)
    fit(
        Step(model, recipe, _next_token_loss),
        Epochs(data, recipe),
        None,
        Run(out, recipe, {}),
        model.save_pretrained,
    )
    model.eval()
    return teacher


def _next_token_loss(model: Any, batch: PackedPairs, at: Context) -> dict[str, Tensor]:
    real = batch.labels != IGNORE
    starts = (batch.decoder.positions[real] == 0).nonzero()[1:, 0].tolist()
    inputs = pad_sequence(list(batch.decoder.ids[real].tensor_split(starts)), batch_first=True)
    labels = pad_sequence(
        list(batch.labels[real].tensor_split(starts)), batch_first=True, padding_value=IGNORE
    )
    hidden = model.model(inputs, use_cache=False).last_hidden_state
    return {"loss": linear_cross_entropy(hidden, model.lm_head.weight, labels, reduction="sum") / at.tokens}
