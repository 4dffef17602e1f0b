"""Teaching a causal model to translate (E³): from a recipe with stages and named data to a run."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from cfe_core.data.mixture import Mixture
from cfe_core.data.pretrained import load_tokenizer, model_folder
from cfe_core.data.prompts import opening_id
from cfe_core.data.rows import PairRows
from cfe_core.data.store import Store
from cfe_core.train.causal_models import (
    causal_model,
    generation_config,
    llama_config,
    opening_tokenizer,
    saved_config,
)
from cfe_core.train.inputs import check_initial, check_same_tokenizer, check_start, identify
from cfe_core.train.loop import finished, fit
from cfe_core.train.parallel import building
from cfe_core.train.parallel.ranks import Ranks
from cfe_core.train.recipe import Recipe
from cfe_core.train.run import Position, Run
from cfe_core.train.schedule import Schedule
from cfe_core.train.step import Step
from cfe_core.train.validation import validate_causal

Named = Sequence[tuple[str | None, str | Path]]


def train_causal(
    recipe: Recipe,
    data: Named,
    out: str | Path,
    valid: str | Path | None,
    init: str | Path | None,
    ranks: Ranks,
) -> Position:
    start = None if init is None else model_folder(init)
    last = Path(out) / "last"
    saved = last if (last / "config.json").exists() else start
    shape = llama_config(recipe, vocab_size=3) if saved is None else saved_config(saved, recipe)  # any size
    ranks.layout.check(shape, min(stage.accumulate for stage in recipe.scheduled))

    # Billions of tokens take minutes to verify, and were verified when the run began.
    stores = _open(data, verify=ranks.leads and not last.exists())
    held_out = None if valid is None else Store.open(valid, with_scores=False)
    schedule = Schedule(recipe, stores)
    first = next(iter(stores.values()))
    _check_together(list(stores.values()), held_out)
    validation = None if held_out is None else schedule.held_out(held_out)
    recipe = replace(recipe, stage_steps=schedule.stage_steps)
    vocabulary, prompts = first.vocabulary, schedule.prompts
    _check_rows_fit(shape, schedule, validation)

    model = None
    if start is not None:
        config = saved_config(start, recipe)
        check_initial(start, first)
        vocabulary.check_rows(start, config.vocab_size, config.vocab_size)
        model = causal_model(config, start, recipe, ranks)
    inputs = identify(None, held_out, model, ranks) | {"stages": schedule.identity()}
    run = Run(Path(out), recipe, inputs | {"validation's prompt": _tasks(validation)}, ranks)
    check_start(recipe, run, init)
    if finished(recipe, schedule, run.position):  # a large model takes minutes to read
        return run.position

    if run.resumes:
        start, model = run.last, None  # lets go of the initial weights before others are read
        model = causal_model(saved_config(start, recipe), start, recipe, ranks)
    tokenizer = opening_tokenizer(vocabulary) if start is None else load_tokenizer(start)
    if model is None:
        ids = {"bos_token_id": opening_id(tokenizer), "eos_token_id": vocabulary.eos_id}
        model = causal_model(llama_config(recipe, vocabulary.target_size, **ids), None, recipe, ranks)
    longest_target = max((rows.longest_target for rows in schedule.pair_rows), default=0)
    model.generation_config = generation_config(recipe, vocabulary, longest_target)

    step = Step(model, recipe, ranks=ranks)

    def export(folder: Path) -> None:
        building.export(model, step.weights.masters, folder, ranks)
        if ranks.leads:
            tokenizer.save_pretrained(folder)
            prompts.save(folder)

    if ranks.leads:
        print(*schedule.report(), sep="\n", file=sys.stderr)
    validate = None if validation is None else partial(validate_causal, step, schedule, validation.epoch())
    return fit(step, schedule, validate, run, export)


def _open(data: Named, verify: bool) -> dict[str, Store]:
    stores: dict[str, Store] = {}
    for name, path in data:
        store = Store.open(path, with_scores=False, verify=verify)
        name = name or store.kind
        if name in stores:
            raise ValueError(
                f"{stores[name].path} and {path} are both called {name}: give each a name of its own, "
                f"as in --data {name}-2={path}"
            )
        if (kind := name.partition("-")[0]) in ("pairs", "text") and kind != store.kind:
            raise ValueError(
                f"--data {name} must be {kind}, and {path} is {store.kind}: see `cfe prepare --help`"
            )
        stores[name] = store
    return stores


def _tasks(validation: Mixture | None) -> str | None:
    """A stage that is added could change them, and then no loss could be compared with the best so far."""
    if validation is None or not isinstance(rows := validation.draw[0][0], PairRows):
        return None
    return ", ".join(" ".join(examples.task) for examples in rows.examples)


def _check_together(stores: list[Store], held_out: Store | None) -> None:
    everything = [*stores, *filter(None, [held_out])]
    for store in everything:
        check_same_tokenizer(store, stores[0], "validation data" if store is held_out else "data")
    by_naming = {any(store.vocabulary.languages): store for store in everything if store.kind == "pairs"}
    if len(by_naming) > 1:
        raise ValueError(
            f"{by_naming[True].path} names its languages and {by_naming[False].path} does not, so their "
            "prompts would differ: prepare both with --source-lang and --target-lang"
        )


def _check_rows_fit(config: Any, schedule: Schedule, validation: Mixture | None) -> None:
    """Now, and not days later when that stage begins or ends."""
    checks = [
        (f"the stage {stage.name}", mixture, f"--set stages.{stage.name}.row_length=")
        for stage, mixture in zip(schedule.stages, schedule.mixtures, strict=True)
    ]
    checks += [("the validation data", validation, "--set row_length=")] if validation else []
    for what, mixture, remedy in checks:
        longest = max(rows.longest_segment for rows, _ in mixture.draw)
        for key in ("max_position_embeddings", "sliding_window"):
            if longest > (limit := getattr(config, key, None) or longest):
                raise ValueError(
                    f"{what} has segments of {longest:,} tokens, and the model's {key} is "
                    f"{limit:,}: {remedy}{limit}"
                )
