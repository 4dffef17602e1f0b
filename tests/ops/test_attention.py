import itertools
import math
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cfe_core as cfe
from cfe_core.ops import attention_sdpa
from cfe_core.ops.attention import Segments
from cfe_core.ops.attention_sdpa import fastest_way
from tests import oracle
from tests.launches import Launches
from tests.oracle import DEVICE, INTERPRETED, ON_HOST, assert_accurate, each_dtype, randn

WAYS = [None, "gathered"][: 1 + ON_HOST]
each_way = pytest.mark.parametrize("way", WAYS)


def served(way):
    """How segments that SDPA can take are attended, whichever way would be faster. None is the back end."""
    return mock.patch.object(attention_sdpa, "fastest_way", lambda *_: way)


@pytest.fixture(autouse=True, scope="module")
def by_the_back_end():
    """Unless a test asks otherwise, since a CPU would hand most of these small calls to SDPA."""
    with served(None):
        yield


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
    sentences = [(5, 5), (1, 1), (0, 4), (3, 0), (17, 9), (9, 33), (0, 0), (64, 64), (70, 65)]
    ours, plain, inputs = problem([*sentences, (2, 200), (200, 3), (130, 130)], dtype, heads=2, kv_heads=1)
    assert_accurate(lambda *x: ours(*x, causal=causal), lambda *x: plain(*x, causal=causal), inputs)


@each_dtype
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.skipif(INTERPRETED, reason="too slow, and on a GPU mostly FlashAttention's")
def test_long_segments_among_short_ones(dtype, causal):
    ours, plain, inputs = problem(
        [(7, 7), (1300, 1300), (0, 5), (300, 200), (4, 0), (150, 400), (9, 9)], dtype
    )
    assert_accurate(lambda *x: ours(*x, causal=causal), lambda *x: plain(*x, causal=causal), inputs)


@each_dtype
@pytest.mark.parametrize("head_dim", [16, 40, 64, 96, 128, 256])
def test_every_head_size(dtype, head_dim):
    ours, plain, inputs = problem([(20, 20), (18, 37)], dtype, 2, 2, head_dim)
    assert_accurate(lambda *x: ours(*x, causal=True), lambda *x: plain(*x, causal=True), inputs)


@each_dtype
@pytest.mark.parametrize(("way", "spare"), [("in place", 0), ("gathered", 3)])
@pytest.mark.parametrize(
    ("lengths", "causal"),
    [
        ([(9, 9)], True),
        ([(5, 7)] * 3, False),
        ([(5, 5), (1, 1), (33, 33)], True),
        ([(17, 9), (9, 33)], False),
    ],
)
@pytest.mark.skipif(not ON_HOST, reason="only the CPU hands segments to SDPA")
def test_the_short_cuts_through_sdpa(dtype, way, spare, lengths, causal):
    ours, plain, inputs = problem(lengths, dtype, spare=spare)
    with served(way):
        assert ours(*inputs).is_contiguous()
        assert_accurate(lambda *x: ours(*x, causal=causal), lambda *x: plain(*x, causal=causal), inputs)


@pytest.mark.parametrize(
    ("lengths", "spare", "dtype", "way"),
    [
        ([5, 9], 0, torch.bfloat16, "in place"),
        ([5, 9] * 6, 0, torch.float32, "in place"),
        ([5, 9] * 6, 0, torch.bfloat16, None),
        ([5, 9], 1, torch.float32, "gathered"),
        ([200, 300] * 20, 0, torch.bfloat16, "in place"),
        ([5] * 40, 0, torch.float32, "in place"),
        ([5] * 40, 0, torch.bfloat16, None),
        ([5, 9] * 20, 0, torch.float32, "gathered"),
        ([5, 9] * 20, 0, torch.bfloat16, None),
    ],
)
def test_only_segments_that_cover_all_rows_stay_in_place(lengths, spare, dtype, way):
    assert fastest_way((lengths, lengths), [torch.empty(sum(lengths) + spare, 3, 1, dtype=dtype)]) == way


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@each_way
def test_more_sentences_than_a_bucket_holds(way):
    ours, plain, inputs = problem(torch.randint(25, 41, (150, 2)).tolist(), torch.float64, heads=2)
    with served(way):
        assert_accurate(ours, plain, inputs)


def test_scores_far_apart_neither_overflow_nor_vanish():
    ours, plain, (q, k, v) = problem([(20, 70), (5, 5)])
    assert_accurate(ours, plain, [30 * q, k + 3, v])


@each_way
def test_a_negative_scale(way):
    ours, plain, inputs = problem([(130, 130)], heads=1, kv_heads=1)
    with served(way):
        found, expected = (f(*inputs, causal=True, scale=-0.3) for f in (ours, plain))
    torch.testing.assert_close(found, expected)


def test_many_queries_for_few_keys_are_summed_in_float32():
    ours, plain, inputs = problem([(4096 if INTERPRETED else 16384, 32)], torch.bfloat16, heads=1, kv_heads=1)
    assert_accurate(ours, plain, inputs, torch.ones(()).expand(inputs[0].shape))


@given(
    st.lists(st.tuples(st.integers(0, 40), st.integers(0, 40)), min_size=1, max_size=8),
    st.sampled_from([(1, 1), (3, 1), (2, 2), (4, 2)]),
    st.integers(1, 40) if DEVICE.type == "cpu" else st.just(24),  # each size is another compilation
    st.booleans(),
    st.integers(0, 2),
    st.sampled_from(WAYS),
)
def test_any_segments(lengths, heads, head_dim, causal, spare, way):
    torch.manual_seed(head_dim)
    ours, plain, inputs = problem(lengths, torch.float32, *heads, head_dim, spare)
    with served(way):
        found = oracle.differentiate(lambda *x: ours(*x, causal=causal, scale=0.3), inputs)
    torch.testing.assert_close(
        found,
        oracle.differentiate(lambda *x: plain(*x, causal=causal, scale=0.3), [x.double() for x in inputs]),
        check_dtype=False,
        rtol=1e-4,
        atol=2e-5,
    )


@given(
    st.lists(st.tuples(st.integers(0, 35), st.integers(0, 35)), min_size=2, max_size=4),
    st.integers(0, 3),
    st.sampled_from([math.nan, math.inf, 1.0]),
    st.sampled_from([0.0, 0.3]),
    st.sampled_from(WAYS),
)
def test_changing_one_segment_and_the_spare_rows_changes_no_other_bit(lengths, changed, value, p, way):
    ours, _, inputs = problem(lengths, heads=2)
    upstream = torch.randn_like(inputs[0])
    owners = [torch.tensor([*side, 3]) for side in zip(*lengths, strict=True)]
    queries, keys = (torch.arange(len(x)).repeat_interleave(x) for x in owners)
    others = [(x != changed % len(lengths)) & (x < len(lengths)) for x in (queries, queries, keys, keys)]

    def run():
        torch.manual_seed(1)
        with served(way):
            return oracle.differentiate(lambda *x: ours(*x, dropout_p=p, causal=not way), inputs, upstream)

    clean = run()
    for x, kept in zip((upstream, *inputs), others, strict=True):
        x[~kept] = value
    for before, after, kept in zip(clean, run(), others, strict=True):
        assert torch.equal(before[kept], after[kept])
        assert not after[-3:].any()


@pytest.mark.parametrize("joined", [[4, 2, 2], [4, 4], [8]], ids=["apart", "kv", "qkv"])
@each_way
def test_projections_may_come_joined_and_are_read_in_place(joined, way):
    _, plain, _ = problem([(20, 20), (7, 7)])
    offsets = torch.tensor([0, 20, 27])
    qkv = randn(30, 8, 16)
    segments = Segments.of((offsets, offsets), (30, 30), (20, 20), False, qkv)
    with served(way):
        assert_accurate(
            lambda x: segments.attend(x.split(joined, 1), 4, 0.0, 0.25),
            lambda x: plain(*x.split([4, 2, 2], 1)),
            [qkv],
        )
        with Launches() as launches:
            segments.attend(qkv.split(joined, 1), 4, 0.0, 0.25)
    assert "clone" not in launches.counts


@pytest.mark.parametrize("order", [(1, 0, 2), (2, 1, 0), (0, 2, 1)], ids=str)
@each_way
def test_any_strides(order, way):
    ours, plain, inputs = problem([(20, 20), (7, 9)] + [(130, 130)] * (not INTERPRETED), heads=2)
    with served(way):
        assert_accurate(ours, plain, [x.permute(order).contiguous().permute(order) for x in inputs])


@pytest.mark.parametrize("strides", [(1, 3, 1), (16, 1, 1), (0, 16, 1)], ids=str)
@pytest.mark.parametrize("way", [None, "gathered", "in place"])
@pytest.mark.skipif(not ON_HOST, reason="only the CPU hands segments to SDPA")
def test_sdpa_gets_no_strides_that_it_would_misread(strides, way):
    ours, plain, inputs = problem([(130, 130), (7, 9)], torch.float64, heads=2, spare=0)
    with served(way):
        found, expected = (
            oracle.differentiate(
                lambda *x, f=f: f(*(y.as_strided(y.shape, strides) for y in x)),
                [x.contiguous() for x in inputs],
            )
            for f in (ours, plain)
        )
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("way", [*WAYS, *["in place"] * ON_HOST])
def test_a_nan_in_a_query_reaches_its_own_output_and_no_other(way, causal):
    for length in (1, 3, 15, 16):
        ours, _, (q, k, v) = problem([(length, length)] * 2, heads=1, kv_heads=1, spare=0)
        q[0] = math.nan
        with served(way):
            out = ours(q, k, v, causal=causal)
        assert out[0].isnan().all() and out[1:].isfinite().all()


@pytest.mark.skipif(INTERPRETED, reason="too slow; tests/kernels checks the grid")
def test_more_segments_than_most_axes_of_a_grid_hold():
    ours, _, (q, k, v) = problem([(1, 2)] * 70_000, heads=2, spare=0)
    pairs = (x.view(-1, 2, 2, 16).transpose(1, 2) for x in (k.contiguous(), v.contiguous()))
    expected = torch.nn.functional.scaled_dot_product_attention(q[:, :, None], *pairs)[:, :, 0]
    torch.testing.assert_close(ours(q, k, v), expected, rtol=1e-4, atol=1e-5)


def test_rows_past_two_billion_elements():
    ours, _, inputs = problem([(1, 1)] * 2 + [(260, 0), (9, 9)], torch.bfloat16, 1, 1, spare=0)
    spread = torch.empty(len(inputs[0]) << 23, dtype=torch.bfloat16, device=DEVICE)  # hardly touched
    q = spread.as_strided(inputs[0].shape, (1 << 23, 16, 1)).copy_(inputs[0])
    torch.testing.assert_close(ours(q, *inputs[1:]), ours(*inputs), rtol=0, atol=0)


@pytest.mark.skipif(INTERPRETED, reason="too slow")
@pytest.mark.parametrize("p", [0.0, 0.1])
def test_memory_is_linear_in_the_length(p):
    ours, _, inputs = problem([(4000, 4000), (5, 5)], heads=1, kv_heads=1)
    with Launches() as launches:
        oracle.differentiate(lambda *x: ours(*x, dropout_p=p, causal=True), inputs)
    assert launches.largest <= 4000 * 128


def test_dropout_drops_probabilities_independently_and_the_same_ones_in_backward():
    ours, plain, (q, k, _) = problem([(140, 16), (30, 80)], heads=2, kv_heads=1, head_dim=96, spare=0)
    v = torch.eye(96, device=DEVICE)[:, None]  # the output is the weights

    def dropped(*qkv):
        torch.manual_seed(3)
        with served("gathered"):  # SDPA has no dropout
            return ours(*qkv, dropout_p=0.25)

    kept = dropped(q, k, v) != 0
    torch.testing.assert_close(
        oracle.differentiate(dropped, [q, k, v]),
        oracle.differentiate(lambda q, k, w: (plain(q, k, v) * kept / 0.75) @ w[:, 0], [q, k, v]),
    )
    draws = kept[140:, :, 16:].float()
    assert draws.mean().item() == pytest.approx(0.75, abs=0.028)  # 4.5 standard deviations, as below
    for shift, axis in ((1, 0), (16, 0), (1, 1), (1, 2), (8, 2), (16, 2)):
        assert (draws * draws.roll(shift, axis)).mean().item() == pytest.approx(0.75**2, abs=0.046)
    assert not torch.equal(kept, ours(q, k, v, dropout_p=0.25) != 0)


def arguments(**change):
    good = {name: randn(6, 2, 8) for name in "qkv"} | {"max_seqlen_q": 6, "max_seqlen_k": 6}
    good |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), torch.tensor([0, 3, 6]))
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in (good | change).items()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": torch.tensor([0, 5, 3])}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_k": torch.tensor([0, -(2**30), 6]), "max_seqlen_k": 2**31}, "must not decrease"),
        ({"cu_seqlens_q": torch.tensor([0, 2**32 + 3, 6])}, "cu_seqlens_q must not decrease"),
        ({"cu_seqlens_q": torch.tensor([1, 3, 6])}, "cu_seqlens_q must run from 0"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 7])}, "cu_seqlens_k must run from 0 to at most 6"),
        ({"cu_seqlens_k": torch.tensor([0, 3, 2**30]), "max_seqlen_k": 2**30}, "to at most 6"),
        ({"max_seqlen_q": 2}, "max_seqlen_q is 2, but cu_seqlens_q has a segment of 3"),
        ({"max_seqlen_k": 0}, "max_seqlen_k is 0, but cu_seqlens_k has a segment of 3"),
    ],
)
def test_bad_offsets_raise_or_make_every_result_nan(change, message):
    given = arguments(**change)
    inputs = [given.pop(name) for name in "qkv"]
    if ON_HOST or not oracle.KERNELS.has_static_layout():
        with served("gathered"), pytest.raises(ValueError, match=message):
            cfe.varlen_attention(*inputs, **given)
    else:
        results = oracle.differentiate(lambda *x: cfe.varlen_attention(*x, **given), inputs)
        assert all(x.isnan().all() for x in results)


def test_offsets_of_any_integer_type_and_bounds_that_are_loose_or_tensors():
    given = arguments()
    offsets = torch.tensor([0, 9, 3, 9, 6], dtype=torch.uint8, device=DEVICE)[::2]
    other = {"cu_seqlens_q": offsets, "max_seqlen_q": 10**6, "max_seqlen_k": torch.tensor(3)}
    assert torch.equal(cfe.varlen_attention(**given), cfe.varlen_attention(**given | other))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_k": torch.tensor([0, 6])}, r"cu_seqlens_k must have shape \[3\]"),
        ({"q": torch.zeros(6, 3, 8)}, "heads must be a multiple"),
        ({"q": torch.zeros(1, 6, 2, 8)}, r"must be \[tokens, heads, head_dim\]"),
        ({"max_seqlen_q": -1}, "max_seqlen_q must not be negative"),
        ({"max_seqlen_k": None}, "max_seqlen_k must be an integer"),
        ({"softmax_scale": math.nan}, "softmax_scale must be finite"),
    ],
)
def test_a_bad_argument_is_named(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        cfe.varlen_attention(**arguments(**change))
