"""The demo's script: each stage calls what the command of its name calls."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cfe_core.data.batches import Batches
from cfe_core.data.prepare import prepare
from cfe_core.data.store import Store
from cfe_core.demo.comparison import our_step, padded, stock_step, take_turns
from cfe_core.demo.corpus import pairs
from cfe_core.demo.teacher import train_teacher
from cfe_core.devices import default_device, describe
from cfe_core.evaluate.decoding import load_translator, translate
from cfe_core.evaluate.metrics import evaluate
from cfe_core.evaluate.programs import write_lines
from cfe_core.teacher.scoring import score
from cfe_core.train import Recipe, train
from cfe_core.train.models import saved_model

_SPLITS = {"train": 6000, "valid": 200, "test": 200, "teacher": 6000}
_SMALL = Recipe(width=64, layers=2, heads=4, feed_forward=256, positions=128, batch_tokens=1024, beam=4)


def tour(folder: Path, steps: int = 500) -> Iterator[str]:
    """Runs the demo in an empty folder, and yields its report line by line."""

    def recipe(length: int, learning_rate: float) -> Recipe:
        schedule: dict[str, Any] = {"warmup_steps": length // 8, "decay_steps": length, "max_steps": length}
        return replace(_SMALL, learning_rate=learning_rate, valid_every=length, log_every=25, **schedule)

    corpus = iter(pairs(sum(_SPLITS.values()), seed=0))
    text = {
        name: tuple(zip(*(next(corpus) for _ in range(size)), strict=True)) for name, size in _SPLITS.items()
    }
    yield f"1. prepare   {_SPLITS['train']:,} German-English pairs from a model-written toy grammar"
    store = _prepare(folder / "train", text["train"], vocab_size=800)
    valid = _prepare(folder / "valid", text["valid"], tokenizer=store.path).path

    yield "2. score     the English side, with a tiny language model trained on other English sentences"
    teacher = train_teacher(
        text["teacher"][1], store.vocabulary, recipe(steps // 2, 5e-3), folder / "teacher"
    )
    store = score(store, teacher)

    yield "3. train     a translator"
    train(recipe(steps, 8e-3), store.path, folder / "base", valid=valid)
    yield "4. train     it further with CFE"
    tuning = replace(recipe(steps // 3, 2e-3), objective="cfe")
    train(tuning, store.path, folder / "cfe", valid=valid, init=folder / "base")
    log = [json.loads(line) for line in (folder / "cfe" / "log.jsonl").read_text().splitlines()]
    yield f"             the hinge went from {log[0]['hinge']:.2f} to {log[-1]['hinge']:.2f} nats a token"

    yield f"5. translate {_SPLITS['test']} sentences that neither model has seen\n"
    sources, references = text["test"]
    before, after = (translate(*load_translator(folder / run), sources) for run in ("base", "cfe"))
    for source, translation in zip(sources[:3], after, strict=False):
        yield f"   {source}\n   {translation}\n"
    bleu = [evaluate(lines, [references]).bleu for lines in (before, after)]
    yield f"   BLEU {bleu[0]:.1f} before CFE, {bleu[1]:.1f} after\n"

    yield f"6. time      one CFE step of this model on {describe(default_device())}"
    yield from _race(folder / "cfe" / "best", replace(tuning, batch_tokens=2048), store)


def _prepare(out: Path, sides: tuple[tuple[str, ...], ...], **tokenizer: Any) -> Store:
    source, target = map(write_lines, (out.with_suffix(".de"), out.with_suffix(".en")), sides)
    return prepare([source], [target], out, **tokenizer).store


def _race(model_folder: Path, recipe: Recipe, store: Store) -> Iterator[str]:
    model = saved_model(model_folder, recipe).to(default_device())
    data = Batches(store.source, store.target, recipe.batch_tokens, store.vocabulary.start_id, store.scores)
    # Stock gets its best case: sentences of about one length, and so hardly any padding.
    by_length = np.lexsort((store.source.lengths, store.target.lengths))
    batch = by_length[len(store) // 2 :][: len(data.epoch()[0])]
    steps = {
        "stock": stock_step(model, recipe, padded(data, batch, model)),
        "ours": our_step(model, recipe, data, batch),
    }
    seconds = take_turns(steps, rounds=15)
    for name, value in seconds.items():
        yield f"   {name:<6}{1e3 * value:7.1f} ms {data.labels_in(batch) / value:10,.0f} tokens/s"
    yield f"   {seconds['stock'] / seconds['ours']:.1f}× the stock step's speed"
