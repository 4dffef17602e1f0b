"""Training an encoder-decoder: from a recipe and prepared data to a run."""

import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from cfe_core.data.batches import Batches
from cfe_core.data.pretrained import model_folder
from cfe_core.data.scores import Scores
from cfe_core.data.store import Store
from cfe_core.devices import default_device
from cfe_core.hf import patch
from cfe_core.hf.families import longest_sentence
from cfe_core.train.feeds import Epochs
from cfe_core.train.inputs import check_initial, check_same_tokenizer, check_start, identify
from cfe_core.train.loop import fit
from cfe_core.train.models import new_model, saved_model, set_decoding
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Position, Run
from cfe_core.train.step import Step
from cfe_core.train.validation import validate_translator


def train_translator(
    recipe: Recipe,
    data: str | Path,
    out: str | Path,
    valid: str | Path | None,
    init: str | Path | None,
    ranks: Ranks,
) -> Position:
    ranks.layout.check(None, recipe.accumulate)
    store = Store.open(data, with_scores=recipe.objective == "cfe")
    held_out = None if valid is None else Store.open(valid, with_scores=False)
    vocabulary = store.vocabulary
    _check_inputs(recipe, store, held_out)
    model = None if init is None else _initial_model(model_folder(init), recipe, store)
    scores = None if store.scores is None else f"{zlib.crc32(store.scores.nll.data):08x}"
    inputs = identify(store, held_out, model, ranks) | {"teacher's scores": scores}
    run = Run(Path(out), recipe, inputs, ranks)
    check_start(recipe, run, init)

    torch.manual_seed(recipe.seed)
    if run.resumes:
        model = saved_model(run.last, recipe)
    elif model is None:
        model = new_model(recipe, vocabulary)
    patch(model, label_smoothing=recipe.label_smoothing, smoothing=recipe.smoothing, margin=recipe.margin)
    set_decoding(model, recipe, vocabulary, int(store.target.lengths.max()))

    def export(folder: Path) -> None:
        if ranks.leads:
            model.save_pretrained(folder)
            vocabulary.save(folder)

    step = Step(model.to(default_device()), recipe, ranks=ranks)
    feed = Epochs(_batches(store, _second_pass(recipe, store), recipe, model), recipe)
    validate = None
    if held_out is not None:
        checks = replace(_batches(held_out, None, recipe, model), one_shape=False)
        validate = partial(validate_translator, step, held_out, checks)
    return fit(step, feed, validate, run, export)


def _batches(pairs: Store, scores: Scores | None, recipe: Recipe, model: Any) -> Batches:
    start_id, by_sentence = model.generation_config.decoder_start_token_id, recipe.hinge == "sentence"
    batches = Batches(pairs.source, pairs.target, recipe.batch_tokens, start_id, scores, by_sentence)
    if batches.longest > (limit := longest_sentence(model)):
        raise ValueError(
            f"{pairs.path} has a sentence of {batches.longest:,} tokens, and the model {limit:,} "
            f"positions: prepare it with --max-length {limit}"
        )
    return batches


def _second_pass(recipe: Recipe, store: Store) -> Scores | None:
    """The scores that the decoder's second pass is held to, if it has one."""
    if recipe.objective == "no-cl":
        return Scores("none", np.broadcast_to(np.float32(0), store.target.tokens.shape))
    return store.scores


def _check_inputs(recipe: Recipe, store: Store, held_out: Store | None) -> None:
    if recipe.objective == "cfe" and store.scores is None:
        raise ValueError(f"CFE needs a teacher's scores: run `cfe score {store.path} --teacher NAME` first")
    for pairs in filter(None, (store, held_out)):
        pairs.require_pairs("an encoder-decoder")
        check_same_tokenizer(pairs, store, "validation data")
    recipe.check_ends(validated=held_out is not None)


def _initial_model(init: str | Path, recipe: Recipe, store: Store) -> Any:
    model = saved_model(init, recipe)
    check_initial(init, store)
    store.vocabulary.check_fits(model)
    return model
