from hypothesis import given, settings
from hypothesis import strategies as st

from cfe_core.data.by_length import batches_by_length


@settings(max_examples=100)
@given(st.lists(st.integers(1, 40)), st.integers(1, 100))
def test_every_sentence_comes_once_in_a_batch_that_fits(lengths, max_tokens):
    batches = list(batches_by_length(lengths, max_tokens))
    order = [index for batch in batches for index in batch]
    assert sorted(order) == list(range(len(lengths)))
    assert [lengths[index] for index in order] == sorted(lengths, reverse=True)
    for batch in batches:
        assert len(batch) == 1 or len(batch) * max(lengths[index] for index in batch) <= max_tokens
