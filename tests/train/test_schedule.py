"""Stages laid over data, without a model."""

import math
from collections import Counter
from dataclasses import replace

import pytest
import torch

from cfe_core.data.prepare import prepare
from cfe_core.train import Recipe
from cfe_core.train.schedule import Schedule
from tests.pretrained import write_lines
from tests.tokenizers import ENGLISH, GERMAN


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    de, en = write_lines(folder / "de", GERMAN), write_lines(folder / "en", ENGLISH)
    pairs = prepare([de], [en], folder / "pairs", vocab_size=300).store
    texts = (
        prepare([], [], folder / f"text-{x.name}", texts=[x], tokenizer=pairs.path).store for x in (de, en)
    )
    return {"pairs": pairs} | {store.path.name: store for store in texts}


def schedule_of(stores, *settings):
    return Schedule(Recipe.load("e3-tiny", settings), stores)


def pieces_by_stage(schedule):
    """Each stage's pieces, as the loop would walk them."""
    for lap, stage in enumerate(schedule.stages):
        pieces, steps, done = [], 0, 0
        while done or not steps:
            batches, done = schedule.take(lap, done)
            assert len(batches) == stage.accumulate
            assert all(0 < sum(len(numbers) for _, numbers in batch) <= stage.batch_rows for batch in batches)
            pieces += [
                (rows, x)
                for batch in batches
                for rows, numbers in batch
                for n in numbers
                for x in rows.pieces(n)
            ]
            steps += 1
        assert steps == schedule.stage_steps[stage.name]
        yield pieces


@pytest.mark.parametrize("concat", ["isolated", "none"])
@pytest.mark.parametrize(
    ("name", "kinds"),
    [("ntp+sup", ["Text", "Pair"]), ("ntp+mix", ["Text", "Pair Text"]), ("holistic", ["Pair Text"])],
)
def test_every_schedule_trains_on_the_same_tokens(stores, name, kinds, concat):
    stages = list(
        pieces_by_stage(schedule_of(stores, f"schedule={name}", f"concat={concat}", "accumulate=3"))
    )
    assert [{type(rows).__name__[:4] for rows, _ in stage} for stage in stages] == [
        {*x.split()} for x in kinds
    ]
    labels = Counter(token for stage in stages for _, x in stage for token in x.ids[x.given :].tolist())
    assert labels == Counter(token for store in stores.values() for token in store.target.tokens.tolist())


@pytest.mark.parametrize("concat", ["isolated", "none"])
def test_weights_count_tokens_however_full_the_rows_are(stores, concat):
    weights = ["data.pairs.weight=3", "data.text-de.weight=2"]
    schedule = schedule_of(stores, "schedule=holistic", "steps=150", f"concat={concat}", *weights)
    tokens = Counter()
    for rows, piece in next(pieces_by_stage(schedule)):
        tokens[rows] += len(piece.ids)
    shares = [tokens[rows] / tokens.total() for rows, _ in schedule.mixtures[0].draw]
    assert (schedule.steps, shares) == (150, pytest.approx([3 / 6, 2 / 6, 1 / 6], abs=0.01))


def test_a_budget_of_tokens_is_divided_among_the_stages_and_a_late_step_costs_nothing(stores):
    schedule = schedule_of({x: stores[x] for x in ("pairs", "text-en")}, "data.text.tokens=4e12")
    tokens = len(stores["text-en"].target.tokens) + len(ENGLISH)  # each text gains a start token
    rows = 2e12 / tokens * math.ceil((tokens - 1) / 127)
    assert schedule.stage_steps["ntp"] == pytest.approx(rows / 8, abs=1)
    (batch,), done = schedule.take(0, schedule.stage_steps["ntp"] - 1)
    assert done == 0
    assert len(schedule.load(batch, torch.device("cpu")).labels) == schedule.labels_in(batch) > 0


def test_no_batch_is_empty_when_the_data_is_less_than_a_step(stores):
    assert len(list(pieces_by_stage(schedule_of(stores, "accumulate=64", "row_length=1024")))) == 2


def test_each_stage_has_its_own_rows_and_cosine_and_closing_is_optional(stores):
    recipe = Recipe.load("e3-1.3b", ["schedule=ntp+sup", "steps=301"])
    assert list(Schedule(recipe, stores).stage_steps) == ["ntp", "sup"]
    schedule = Schedule(recipe, stores | {"closing": stores["pairs"]})
    shapes = [(x.row_length, x.batch_rows, x.batch_rows * x.accumulate) for x in schedule.stages]
    assert shapes == [(2048, 2, 128), (4096, 1, 64), (4096, 1, 64)]
    rate = replace(recipe, stage_steps=schedule.stage_steps).learning_rate_at
    quarter = (1 + math.sqrt(0.5)) / 2
    for before, high, low in [(0, 3e-5, 1e-5), (301, 1e-5, 1e-6), (602, 1e-5, 1e-6)]:
        expected = [high / 100, high, low + quarter * (high - low), low]
        assert [rate(before + step) for step in (1, 100, 151, 301)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("schedule=holistc", "no schedule 'holistc': the nearest is 'holistic'"),
        ("stages.mix.row_lenght=9", "stages.mix has no key 'row_lenght'"),
        ("stages.mxi.steps=9", "no schedule lists the stage 'mxi'"),
        ("stages.mix.batch_rows=0", "stages.mix.batch_rows must be above 0"),
        ("stages.mix.extends=mix", "extends itself"),
        ("stages.mix.data.more={}", "give --data more=DATA"),
        ("stages.mix.data.pairs.weight=2", "either steps and weights, or epochs"),
        ("data.pairs.weight=2", "needs a stage with steps"),
        ("data.pair.epochs=2", "data.pair is for no data"),
        ("data.text-fr.epochs=2", "data.text-fr is for no data"),
        ("data.text.direction=both", "text-de is plain text"),
        ("data.pairs.direction=back", "one of forward, backward, both"),
        ("data.pairs=3", "data.pairs must be a table"),
        ("schedule=sup", "no stage reads --data text-de"),
        ("row_length=8", "300 of 300 sentence pairs do not fit a row of 8"),
        ("stage_steps.ntp=1", "no key 'stage_steps'"),
        ("tensor_parallel=0", "tensor_parallel must be above 0"),
        ("key_value_heads=3", "multiple of its key_value_heads"),
    ],
)
def test_a_setting_that_cannot_work_is_named(stores, setting, message):
    with pytest.raises(ValueError, match=message):
        schedule_of(stores, setting)


def test_a_name_that_stands_for_several_corpora_divides_its_tokens_among_them(stores):
    schedule = schedule_of(stores, "schedule=ntp+sup", "data.text.tokens=20000")
    read = [len(numbers) / rows.count * rows.tokens for rows, numbers in schedule.mixtures[0].draw]
    assert read == pytest.approx([10_000] * 2, rel=0.05)
    with pytest.raises(ValueError, match="every stage that reads it has a size of its own"):
        schedule_of(stores, "steps=2", "data.text.tokens=20000")
