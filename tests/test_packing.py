import bisect
import pickle
import time
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cfe_core import pack


def best_fit_decreasing(lengths, capacity):
    """The number of rows, one item at a time."""
    gaps = []
    for length in sorted(map(int, lengths), reverse=True):
        at = bisect.bisect_left(gaps, length)
        bisect.insort(gaps, (gaps.pop(at) if at < len(gaps) else capacity) - length)
    return len(gaps)


def checked(lengths, capacity, **options):
    rows = pack(lengths, capacity, **options)
    values = [int(length) for length in lengths]
    assert sorted(index for row in rows for index in row) == list(range(len(values)))
    assert all(row and sum(values[index] for index in row) <= capacity for row in rows)
    return rows


def pairs(count, seed=0):
    return np.random.default_rng(seed).lognormal(4, 0.45, count).astype(int).clip(4, 256)


SHAPES = {
    "uniform": lambda rng, count, most: rng.integers(0, most + 1, count),
    "short": lambda rng, count, most: rng.integers(0, most // 4 + 1, count),
    "thirds": lambda rng, count, most: rng.integers(most // 5, most // 2 + 1, count),
    "long tail": lambda rng, count, most: (most * rng.lognormal(-2.5, 1, count).clip(0, 1)).astype(int),
    "few kinds": lambda rng, count, most: rng.choice(rng.integers(0, most // 2 + 1, 3), count),
    "mostly zeros": lambda rng, count, most: rng.integers(0, most + 1, count) * (rng.random(count) < 0.2),
}


@settings(max_examples=200)
@given(data=st.data(), capacity=st.integers(1, 40), seed=st.integers(0, 9))
def test_any_small_input_packs_validly_and_as_tightly_as_best_fit_decreasing(data, capacity, seed):
    lengths = data.draw(st.lists(st.integers(0, capacity), max_size=60))
    assert len(checked(lengths, capacity, seed=seed)) <= best_fit_decreasing(lengths, capacity)


@pytest.mark.parametrize("shape", SHAPES)
@given(
    count=st.integers(1, 1500),
    capacity=st.sampled_from([1, 7, 255, 256, 2048, 65536, 2**32, 10**15]),
    seed=st.integers(0, 1000),
)
def test_any_shape_packs_validly_and_as_tightly_as_best_fit_decreasing(shape, count, capacity, seed):
    lengths = SHAPES[shape](np.random.default_rng(seed), count, capacity)
    assert len(checked(lengths, capacity, seed=seed)) <= best_fit_decreasing(lengths, capacity)


@pytest.mark.parametrize("shape", SHAPES)
def test_the_mix_costs_at_most_one_row_in_2000(shape):
    lengths = SHAPES[shape](np.random.default_rng(0), 30000, 512)
    assert len(checked(lengths, 512)) <= 1.0005 * best_fit_decreasing(lengths, 512)


@pytest.mark.parametrize("capacity", [256, 512, 2048, 4096])
def test_sentence_pairs_fill_their_rows(capacity):
    lengths = pairs(100000)
    assert lengths.sum() / (capacity * len(checked(lengths, capacity))) >= 0.999


MIXES = {
    "pairs in short rows": (pairs(20000), 512),
    "pairs in long rows": (pairs(20000), 2048),
    "few pairs": (pairs(3000), 512),
    "two lengths": (np.repeat([10, 100], 10000), 2048),
    "no exact fit": (8 * pairs(20000), 8196),
}


@pytest.mark.parametrize("mix", MIXES)
def test_a_row_varies_in_length_as_the_whole_does(mix):
    lengths, capacity = MIXES[mix]
    lengths = np.sort(lengths)
    within = np.mean([lengths[row].var(ddof=1) for row in pack(lengths, capacity) if len(row) > 1])
    # Rows of few, long items vary more and count as much as the others, so a fair mix is a little over 1.
    assert 0.9 < within / lengths.var() < 1.25


@pytest.mark.parametrize("mix", MIXES)
def test_a_row_holds_about_as_many_items_as_a_random_one_would(mix):
    lengths, capacity = MIXES[mix]
    deviation = (capacity * lengths.var() / lengths.mean() ** 3) ** 0.5  # of a renewal process's count
    counts = np.array([len(row) for row in pack(lengths, capacity)])
    assert np.mean(abs(counts - counts.mean()) > 3 * deviation) < 0.02


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sort", [False, True])
def test_the_order_of_rows_has_no_trend_in_length_or_index(shape, sort):
    lengths = SHAPES[shape](np.random.default_rng(0), 10000, 512)
    lengths = np.sort(lengths) if sort else lengths
    rows = list(pack(lengths, 512))
    for trait in ([lengths[row].max() for row in rows], [row[0] for row in rows]):
        assert abs(np.corrcoef(trait, range(len(rows)))[0, 1]) < 4 / len(rows) ** 0.5


@pytest.mark.parametrize("capacity", [120, 512, 2048])
def test_the_order_in_a_row_has_no_trend_in_length_or_index(capacity):
    lengths = np.sort(pairs(40000).clip(max=capacity))
    rows = [row for row in pack(lengths, capacity) if len(row) > 1]
    assert np.mean([row[0] < row[-1] for row in rows]) == pytest.approx(0.5, abs=0.05)


def test_the_seed_alone_decides_the_rows():
    lengths, state = pairs(1000), np.random.get_state()[1].copy()
    assert pack(lengths, 512) == pack(lengths, 512, seed=0)
    assert not {*map(frozenset, pack(lengths, 512))} & {*map(frozenset, pack(lengths, 512, seed=1))}
    assert (np.random.get_state()[1] == state).all()


@pytest.mark.parametrize(
    "convert",
    [
        list,
        tuple,
        np.array,
        torch.tensor,
        lambda x: np.array(x, np.uint8),
        lambda x: np.array(x, np.uint64),
        lambda x: np.repeat(x, 2)[::2],
        lambda x: torch.tensor(x, dtype=torch.int16),
    ],
)
def test_the_container_does_not_matter_and_is_left_alone(convert):
    lengths = convert(range(200))
    assert pack(lengths, np.int32(1000)) == pack(range(200), 1000)
    assert list(map(int, lengths)) == list(range(200))


@pytest.mark.parametrize("empty", [[], range(0), np.array([]), torch.tensor([])])
def test_no_items_make_no_rows(empty):
    assert pack(empty, 8) == []


def test_items_of_no_length_take_no_row_of_their_own():
    assert len(checked([0] * 50, 1)) == 1
    assert len(checked([0, 4, 0, 4, 0], 4)) == 2


def test_a_huge_capacity_takes_no_memory():
    tracemalloc.start()
    try:
        assert len(checked([3, 10**12, 5], 10**30)) == 1
        assert len(checked([6 * 10**17, 4 * 10**17] * 2, 10**18)) == 2
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_time_is_not_quadratic_in_distinct_lengths():
    def seconds(count):
        lengths = np.random.default_rng(0).integers(10**9, size=count)
        start = time.process_time()
        pack(lengths, 10**9)
        return time.process_time() - start

    assert seconds(64000) < 200 * seconds(2000)  # 32 if linear, 1,024 if quadratic


def test_the_result_reads_as_a_list_of_lists():
    lengths = pairs(100)
    rows = pack(lengths, 512)
    plain = list(rows)
    assert rows == plain and plain == rows and rows != plain[1:] and rows != plain[::-1] and rows != 3
    assert [rows[i] for i in range(-len(rows), len(rows))] == plain + plain
    assert rows[np.int64(2)] == rows[torch.tensor(2)] == plain[2]
    assert rows[1:7:2] == plain[1:7:2] and rows[::-1] == list(reversed(rows)) == plain[::-1]
    assert plain[3] in rows and repr(rows) == repr(plain)
    assert pickle.loads(pickle.dumps(rows)) == rows
    assert all(type(index) is int for index in rows[0])
    assert torch.tensor(lengths)[rows[0]].tolist() == lengths[rows[0]].tolist()
    with pytest.raises(IndexError):
        rows[len(rows)]


@pytest.mark.parametrize(
    ("lengths", "capacity", "error", "message"),
    [
        ([3, 9, 8, 11], 8, ValueError, r"item 1 has length 9, more than the capacity of 8 \(2 of 4.* to 11"),
        (np.array([2**63], np.uint64), 8, ValueError, f"item 0 has length {2**63}"),
        ([3, -1], 8, ValueError, "negative; item 1 has length -1"),
        ([1.5], 8, TypeError, "integers.*got float64"),
        ([True], 8, TypeError, "integers.*got bool"),
        (torch.ones(2, requires_grad=True), 8, TypeError, "integers.*got float32"),
        ([[1, 2]], 8, ValueError, r"one dimension; got shape \[1, 2\]"),
        ([[1, 2], [3]], 8, ValueError, "flat sequence of integers"),
        (iter([1]), 8, TypeError, "a sequence.*got list_iterator"),
        ([2**62] * 4, 2**62, ValueError, "must sum to less than"),
        ([1], 0, ValueError, "capacity must be at least 1; got 0"),
        ([], -1, ValueError, "capacity must be at least 1; got -1"),
        ([1], 8.0, TypeError, "capacity must be an integer; got 8.0"),
        ([1], True, TypeError, "capacity must be an integer; got True"),
    ],
)
def test_bad_arguments_are_named(lengths, capacity, error, message):
    with pytest.raises(error, match=message):
        pack(lengths, capacity)


def test_no_seed_is_refused_since_the_rows_would_differ_between_ranks():
    with pytest.raises(TypeError, match="seed must be an integer; got None"):
        pack([1], 8, seed=None)
