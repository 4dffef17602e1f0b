"""What a causal model's batches hold, against lists built in plain Python."""

from collections import Counter
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfe_core.data.examples import examples_of
from cfe_core.data.mixture import Mixture, labels_in, packed
from cfe_core.data.prompts import Prompts
from cfe_core.data.rows import PairRows, TextRows
from cfe_core.data.store import Sentences, Store
from tests.tokenizers import vocabulary

PROMPTS = Prompts("{source}#", "{source}#{context}$", 2)
CPU = torch.device("cpu")
SENTENCE = st.lists(st.integers(300, 400), min_size=1, max_size=9)
DOCUMENTS = st.lists(st.lists(st.tuples(SENTENCE, SENTENCE), min_size=1, max_size=5), min_size=1, max_size=5)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    """Its one special token, 0, opens, ends and pads."""
    return vocabulary("gpt2", tmp_path_factory.mktemp("tokenizer"))


def store_in_memory(gpt2, sources, targets, documents=None):
    def column(rows):
        tokens = np.array([token for row in rows for token in (*row, 0)], np.int32)
        return Sentences(tokens, np.cumsum([0, *(len(row) + 1 for row in rows)]))

    return Store(Path("data"), gpt2, column(sources), column(targets), "", None, documents, column([]))


def loaded(rows, numbers):
    """Each segment's ids and, place by place, what must be predicted next or None."""
    draw = ((rows, numbers),)
    batch = packed(draw, CPU)
    assert labels_in(draw) == len(batch.labels)
    ids, following = (
        batch.text.ids.tolist(),
        dict(zip(batch.predicting.tolist(), batch.labels.tolist(), strict=True)),
    )
    edges = [*(batch.text.positions == 0).nonzero()[:, 0].tolist(), len(ids)]
    return [(tuple(ids[a:b]), tuple(following.get(x) for x in range(a, b))) for a, b in pairwise(edges)]


def expected_examples(gpt2, documents, template):
    space, end_of_source, end_of_context = gpt2.tokenizer.convert_tokens_to_ids(["Ġ", "#", "$"])

    def joined(sentences):
        return [token for sentence in sentences for token in (space, *sentence)][1:]

    for document in documents:
        for side in (0, 1):
            sources, targets = [pair[side] for pair in document], [pair[1 - side] for pair in document]
            if template == "document":
                sources, targets = [joined(sources)], [joined(targets)]
            for index, (source, target) in enumerate(zip(sources, targets, strict=True)):
                prompt = [0, *source, end_of_source]
                if template == "context":
                    near = [x for other, x in enumerate(sources) if 0 < abs(other - index) <= 2]
                    prompt += [*joined(near), end_of_context]
                yield (*prompt, *target, 0), (*[None] * (len(prompt) - 1), *target, 0, None)


@given(
    DOCUMENTS,
    st.sampled_from(["sentence", "context", "document"]),
    st.sampled_from(["isolated", "plain", "none"]),
    st.integers(12, 80),
    st.integers(0, 10**9),
)
def test_an_epoch_holds_each_pair_that_fits_once_with_a_loss_on_its_target(
    gpt2, documents, template, concat, row_length, epoch
):
    pairs = [pair for document in documents for pair in document]
    store = store_in_memory(gpt2, *zip(*pairs, strict=True), np.cumsum([0, *map(len, documents)]))
    examples = examples_of(store, PROMPTS, "both", template)
    rows = PairRows(examples, row_length, concat, (1,))
    everything = list(expected_examples(gpt2, documents, template))
    fitting = [example for example in everything if len(example[0]) <= row_length]
    assert (rows.dropped, rows.tokens) == (len(everything) - len(fitting), sum(len(x[0]) for x in fitting))

    isolated = PairRows(examples, row_length, "isolated" if concat == "plain" else concat, (1,))
    found = []
    for number in range(epoch * rows.count, (epoch + 1) * rows.count):
        segments = loaded(isolated, range(number, number + 1))
        assert sum(len(ids) for ids, _ in segments) <= row_length
        assert concat != "none" or len(segments) == 1
        if concat == "plain":
            assert loaded(rows, range(number, number + 1)) == [
                tuple(sum(x, ()) for x in zip(*segments, strict=True))
            ]
        found += segments
    assert Counter(found) == Counter(fitting)


@given(
    st.lists(st.integers(1, 30), min_size=1, max_size=8),
    st.integers(8, 20),
    st.integers(0, 10**9),
    st.booleans(),
)
def test_text_goes_on_in_the_next_row_and_each_token_is_predicted_once(
    gpt2, lengths, row_length, epoch, isolated
):
    texts = [list(range(100 * n + 1, 100 * n + 1 + length)) for n, length in enumerate(lengths)]
    rows = TextRows(
        store_in_memory(gpt2, texts, texts), row_length, "isolated" if isolated else "plain", (1,)
    )
    by_row = [loaded(rows, range(x, x + 1)) for x in range(epoch * rows.count, (epoch + 1) * rows.count)]
    sizes = [sum(len(ids) for ids, _ in row) for row in by_row]
    assert set(sizes[:-1]) <= {row_length}
    assert sizes[-1] <= row_length
    steps = [x for row in by_row for segment in row for x in zip(*segment, strict=True) if x[1] is not None]
    assert Counter(steps) == Counter(step for text in texts for step in pairwise([0, *text, 0]))
    if isolated:
        assert all(len({x // 100 for x in ids if x}) <= 1 for row in by_row for ids, _ in row)
    else:
        assert all(len(row) == 1 for row in by_row)


def test_rows_are_full_and_new_in_each_epoch_and_for_each_seed(gpt2):
    sources = [[1000 + n] * (1 + n % 7) for n in range(400)]
    examples = examples_of(store_in_memory(gpt2, sources, sources), PROMPTS, "forward", "sentence")

    def partners(seed, epoch):
        rows = PairRows(examples, 64, "isolated", (seed,))
        assert rows.tokens / rows.count > 62
        numbers = range(epoch * rows.count, (epoch + 1) * rows.count)
        return {frozenset(piece.ids[1] for piece in rows.pieces(x)) for x in numbers}

    assert partners(1, 0) == partners(1, 0)
    assert not partners(1, 0) & (partners(1, 1) | partners(2, 0))


@given(st.lists(st.integers(0, 50), min_size=1, max_size=4).filter(any), st.integers(1, 30))
def test_a_mixture_deals_every_row_once_and_evenly(counts, batches):
    draw = tuple((name, range(7, 7 + count)) for name, count in enumerate(counts))
    used, total = [[] for _ in counts], sum(counts)
    for number, batch in enumerate(Mixture(draw, batches).epoch(), start=1):
        assert sum(len(numbers) for _, numbers in batch) in (total // batches, -(-total // batches))
        for name, numbers in batch:
            used[name] += numbers
            assert abs(len(used[name]) - counts[name] * number / batches) <= len(counts)
    assert used == [list(numbers) for _, numbers in draw]


def test_context_needs_documents(gpt2):
    store = store_in_memory(gpt2, [[5]], [[6]], np.array([0, 1]))
    with pytest.raises(ValueError, match="prepare it with --documents"):
        examples_of(replace(store, documents=None), PROMPTS, "forward", "context")
