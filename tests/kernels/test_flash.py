"""Which calls go to FlashAttention and, with a stand-in that keeps its contract, what it is given."""

import pytest
import torch

pytest.importorskip("triton")

import cfe_core as cfe
from cfe_core.ops.attention import Segments
from cfe_kernels.triton import flash, tiles
from tests import oracle
from tests.launches import Launches, counting_triton
from tests.oracle import INTERPRETED, assert_accurate, randn

interpreted = pytest.mark.skipif(not INTERPRETED, reason="test_triton.py runs it in the interpreter")
STATE = torch.tensor([2**62 + 5, 7]).view(torch.uint64)


def formula(q, k, v, offsets_q, offsets_k, longest_q, longest_k, causal, scale):
    for offsets, longest, x in ((offsets_q, longest_q, q), (offsets_k, longest_k, k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets[0] == 0 and offsets[-1] <= len(x)
        assert 0 <= offsets.diff().min() <= offsets.diff().max() <= longest
    return oracle.attention(q, k, v, offsets_q.tolist(), offsets_k.tolist(), causal, scale)


def without_tail(x, offsets):
    x = x.detach().clone()
    x[offsets[-1] :] = 777  # it leaves these rows as it found them
    return x


@pytest.fixture
def calls(monkeypatch):
    """The stand-ins sit behind PyTorch's own operators, which check the arguments."""
    seen = []

    def forward(q, k, v, offsets_q, offsets_k, longest_q, longest_k, p, causal, _, scale):
        seen.append(p)
        out = without_tail(
            formula(q, k, v, offsets_q, offsets_k, longest_q, longest_k, causal, scale), offsets_q
        )
        return (
            out.transpose(0, 1).contiguous().transpose(0, 1),
            q.float().sum(2).T.contiguous(),
            STATE.clone(),
            STATE[0].clone(),
            q.new_empty(0),
        )

    def backward(
        d_out, q, k, v, out, lse, offsets_q, offsets_k, longest_q, longest_k, p, causal, state, _, scale
    ):
        seen.append(p)
        assert lse.is_contiguous() and lse.equal(q.float().sum(2).T) and state.dtype == torch.uint64
        assert not p or state.tolist() == STATE.tolist()
        where = offsets_q, offsets_k, longest_q, longest_k, causal, scale
        with torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), recording_keys):
            gradients = torch.autograd.functional.vjp(lambda *x: formula(*x, *where), (q, k, v), d_out)[1]
        return tuple(map(without_tail, gradients, (offsets_q, offsets_k, offsets_k)))

    recording_keys = torch._C._dispatch_tls_local_exclude_set()  # a kernel runs with autograd switched off
    monkeypatch.setattr(flash, "is_available", lambda _: True)
    monkeypatch.setattr(tiles, "for_card", lambda _: tiles.TILES[80]._replace(flash_longest=8))
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield seen


@interpreted
@pytest.mark.parametrize(("joined", "p"), [([4, 2, 2], 0.0), ([4, 4], 0.5), ([8], 0.0)])
def test_its_results_come_back_joined_and_with_zeros_past_the_last_offset(calls, joined, p):
    edges, qkv = ([0, 12, 12, 17], [0, 14, 15, 19]), randn(22, 8, 16, dtype=torch.bfloat16)
    segments = Segments.of(tuple(map(torch.tensor, edges)), (22, 22), (12, 999), True, qkv)
    assert_accurate(
        lambda x: segments.attend(x.split(joined, 1), 4, p, 0.3),
        lambda x: oracle.attention(*x.split([4, 2, 2], 1), *edges, True, 0.3),
        [qkv],
    )
    assert calls == [p, p]


@interpreted
def test_it_never_sees_bad_offsets_and_every_result_is_nan(calls):
    offsets, x = torch.tensor([0, 999, 20]), randn(20, 2, 16, dtype=torch.bfloat16)
    results = oracle.differentiate(lambda *x: cfe.varlen_attention(*x, offsets, offsets, 999, 999), [x] * 3)
    assert len(calls) == 2
    assert all(result.isnan().all() for result in results)


@pytest.mark.skipif(INTERPRETED, reason="counts launches")
@pytest.mark.parametrize(
    ("segments", "longest", "dtype", "head_dim", "kernel"),
    [
        (100, 300, torch.bfloat16, 64, "_attend"),
        (100, 2048, torch.bfloat16, 64, "_fill"),
        (8, 512, torch.float16, 128, "_fill"),
        (8, 512, torch.float32, 64, "_attend"),
        (8, 512, torch.bfloat16, 20, "_attend"),
        (8, 512, torch.bfloat16, 256, "_attend"),
        (70_000, 10**8, torch.bfloat16, 64, "_attend"),
    ],
)
def test_long_segments_go_to_it_where_it_can_take_them(
    monkeypatch, segments, longest, dtype, head_dim, kernel
):
    x, offsets = torch.empty(4096, 2, head_dim, dtype=dtype), torch.zeros(segments + 1, dtype=torch.int32)
    monkeypatch.setattr(flash, "is_available", lambda _: True)
    launches = Launches()
    with counting_triton(monkeypatch, launches), torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", lambda q, *_, scale: [q.clone() for _ in range(5)], "CPU")
        cfe.varlen_attention(x, x, x, offsets, offsets, longest, longest)
    assert list(launches.counts) == ["_layout", kernel]
    assert all(size <= 65_535 for size in launches.shapes[-1][1][1:])  # the grid's later axes


def test_it_gets_only_rows_that_start_on_16_bytes():
    memory = torch.empty(4096, dtype=torch.bfloat16)
    assert flash._is_aligned(memory.as_strided((4, 2, 16), (96, 48, 1), 8))
    for strides, start in (((100, 48, 1), 0), ((96, 44, 1), 0), ((96, 48, 2), 0), ((96, 48, 1), 4)):
        assert not flash._is_aligned(memory.as_strided((4, 2, 16), strides, start))
