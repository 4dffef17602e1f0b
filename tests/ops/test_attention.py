import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cfe_core as cfe
from tests import oracle
from tests.oracle import DEVICE, assert_accurate, each_dtype, randn


def problem(lengths, dtype=torch.float32, heads=4, kv_heads=2, head_dim=16, spare=3):
    """Our op and the formula for segments of (queries, keys), and q, k and v with rows to spare."""
    sides = list(zip(*lengths, strict=True))
    offsets = [[0, *itertools.accumulate(side)] for side in sides]
    tensors = [torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in offsets]

    def ours(q, k, v, scale=None, **options):
        return cfe.varlen_attention(q, k, v, *tensors, *map(max, sides), softmax_scale=scale, **options)

    q = randn(offsets[0][-1] + spare, heads, head_dim, dtype=dtype)
    k, v = randn(offsets[1][-1] + spare, 2, kv_heads, head_dim, dtype=dtype).unbind(1)
    return ours, lambda *qkv, **options: oracle.attention(*qkv, *offsets, **options), [q, k, v]


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
def test_attention_equals_a_loop_over_the_segments(dtype, causal):
    lengths = [
        (5, 5),
        (1, 1),
        (0, 4),
        (3, 0),
        (17, 9),
        (9, 33),
        (0, 0),
        (12, 14),
        (300, 290),
        (2, 400),
        (200, 3),
    ]
    ours, plain, inputs = problem(lengths, dtype)
    assert_accurate(lambda *x: ours(*x, causal=causal), lambda *x: plain(*x, causal=causal), inputs)


def test_many_queries_for_few_keys_are_summed_in_float32():
    ours, plain, inputs = problem([(16384, 32)], torch.bfloat16, heads=1, kv_heads=1)
    assert_accurate(ours, plain, inputs, torch.ones(()).expand(inputs[0].shape))


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=8),
    st.sampled_from([(1, 1), (3, 1), (4, 4), (6, 2)]),
    st.integers(1, 40),
    st.booleans(),
    st.integers(0, 2),
)
def test_any_segments(lengths, heads, head_dim, causal, spare):
    torch.manual_seed(head_dim)
    ours, plain, inputs = problem(lengths, torch.float32, *heads, head_dim, spare)
    torch.testing.assert_close(
        oracle.differentiate(lambda *x: ours(*x, causal=causal, scale=0.3), inputs),
        oracle.differentiate(lambda *x: plain(*x, causal=causal, scale=0.3), [x.double() for x in inputs]),
        check_dtype=False,
        rtol=1e-4,
        atol=2e-5,
    )


def test_a_segment_of_nan_and_the_spare_rows_change_no_other_bit():
    ours, _, inputs = problem([(4, 4), (6, 6), (9, 9)])
    clean = oracle.differentiate(ours, inputs)
    for x in inputs:
        x[4:10] = x[19:] = math.nan
    for before, after in zip(clean, oracle.differentiate(ours, inputs), strict=True):
        assert torch.equal(before[:4], after[:4])
        assert torch.equal(before[10:], after[10:])
        assert not after[19:].any()


def test_dropout_drops_probabilities_and_the_same_ones_in_backward():
    ours, plain, (q, k, _) = problem([(150, 16), (16, 16)], heads=2, spare=0)
    v = torch.eye(16, device=DEVICE).repeat(2, 1)[:, None].expand(-1, 2, -1)  # the output is the weights

    def dropped(*qkv):
        torch.manual_seed(3)
        return ours(*qkv, dropout_p=0.25)

    noise = (dropped(q, k, v) != 0) / 0.75
    assert noise.mean().item() == pytest.approx(1, abs=0.04)
    torch.testing.assert_close(
        oracle.differentiate(lambda q, k: dropped(q, k, v), [q, k]),
        oracle.differentiate(lambda q, k: plain(q, k, v) * noise, [q, k]),
    )
    out, d_v = oracle.differentiate(lambda v: dropped(q, k, v), [v], torch.ones(()).expand(q.shape))
    torch.testing.assert_close(d_v[16:, :, 0].T, out[150:].sum(0))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([0, 5, 3])}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 7])}, "cu_seqlens_k must run from 0 to at most 6"),
        ({"cu_seqlens_k": torch.tensor([0, 6])}, r"cu_seqlens_k must have shape \[3\]"),
        ({"max_seqlen_k": 2}, "max_seqlen_k is 2, but cu_seqlens_k has a segment of 3"),
        ({"q": torch.zeros(6, 3, 8)}, "heads must be a multiple"),
        ({"q": torch.zeros(1, 6, 2, 8)}, r"must be \[tokens, heads, head_dim\]"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    good = dict.fromkeys("qkv", torch.zeros(6, 2, 8)) | {"max_seqlen_q": 6, "max_seqlen_k": 6}
    good |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 3, 6]))
    arguments = {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in (good | change).items()}
    with pytest.raises(ValueError, match=message):
        cfe.varlen_attention(**arguments)
