from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfe_core.data.batches import Batches
from cfe_core.data.scores import Scores
from cfe_core.data.sentences import Sentences


def sentences(lengths, first=0):
    return Sentences(np.arange(sum(lengths), dtype=np.int32) + first, np.cumsum([0, *lengths]))


@given(st.lists(st.tuples(st.integers(1, 30), st.integers(1, 30)), min_size=1), st.integers(1, 80))
def test_an_epoch_holds_every_pair_once_in_batches_that_are_full(lengths, budget):
    data = Batches(*map(sentences, zip(*lengths, strict=True)), budget, 0)
    epoch, sizes = data.epoch((1, 0)), np.array([(*pair, 1) for pair in lengths])
    assert sorted(np.concatenate(epoch)) == list(range(len(lengths)))
    assert max(data.room[:2]) <= budget
    for batch, following in zip(epoch, [*epoch[1:], None], strict=True):
        assert len(batch) == 1 or (sizes[batch].sum(0) <= data.room).all()
        assert following is None or (sizes[[*batch, following[0]]].sum(0) > data.room).any()
        assert (data.load(batch, torch.device("cpu")).labels >= 0).sum() == sizes[batch, 1].sum()


@pytest.mark.parametrize("ratio", [0.5, 1.0, 1.15])
def test_padding_is_a_few_percent_whatever_the_ratio_of_the_languages(ratio):
    generator = np.random.default_rng(0)
    lengths = (
        generator.lognormal(3.2, 0.5, 20_000) * generator.lognormal(0, 0.1, (2, 20_000)) * [[ratio], [1]]
    )
    data = Batches(*(sentences(np.ceil(x).astype(int)) for x in lengths), 3584, 0)
    batches = len(data.epoch((1, 0)))
    assert max(data.room[:2]) == 3584
    assert len(data.source.tokens) + len(data.target.tokens) > 0.97 * batches * sum(data.room[:2])


def test_without_one_shape_a_short_batch_is_not_padded_to_a_full_one():
    side, cpu = sentences([10] * 210), torch.device("cpu")
    data = Batches(side, side, 2000, 0)
    full, short = data.epoch()
    free = replace(data, one_shape=False)
    assert [len(x.load(y, cpu).labels) for x in (data, free) for y in (full, short)] == [
        2000,
        2000,
        2000,
        128,
    ]
    assert free.load(short, cpu).labels.equal(data.load(short, cpu).labels[:128])


def test_the_order_follows_the_seed_and_not_the_lengths():
    side = sentences(range(1, 201))
    first, again, second = (np.concatenate(Batches(side, side, 999, 0).epoch((1, n))) for n in (0, 0, 1))
    assert first.tolist() == again.tolist() != second.tolist()
    assert abs(np.corrcoef(first, range(200))[0, 1]) < 0.3


@pytest.mark.parametrize(
    ("starts", "by_sentence", "groups"),
    [(None, False, None), ([1, 0, 1, 1, 1, 0], False, [1, 2, 2, 3, 3]), (None, True, [1, 1, 1, 2, 2])],
)
def test_a_batch_shifts_each_target_on_its_own(starts, by_sentence, groups):
    scores = Scores("teacher", np.arange(6, dtype=np.float32), starts and np.array(starts, bool))
    data = Batches(sentences([1, 4, 2]), sentences([2, 1, 3], first=10), 99, 7, scores, by_sentence)
    batch = data.load(np.array([2, 0]), torch.device("cpu"))
    assert (batch.source.ids[:3].tolist(), batch.source.positions[:3].tolist()) == ([5, 6, 0], [0, 1, 0])
    assert batch.labels.tolist() == [13, 14, 15, 10, 11] + [-100] * 11
    assert batch.decoder.ids[:5].tolist() == [7, 13, 14, 7, 10]
    assert batch.decoder.positions[:5].tolist() == [0, 1, 2, 0, 1]
    assert batch.teacher_nll[:5].tolist() == [3, 4, 5, 0, 1]
    assert (batch.groups if groups is None else batch.groups[:5].tolist()) == groups
