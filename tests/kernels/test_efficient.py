"""Which calls go to the memory-efficient kernel and, with a stand-in for it, what it is given."""

import itertools
import math

import pytest
import torch

import cfe_core as cfe
from cfe_core.ops.attention import Segments
from tests import oracle
from tests.oracle import DEVICE, KERNELS, assert_accurate, randn

if KERNELS.__name__ != "cfe_kernels.cuda":
    pytest.skip("test_cuda.py runs it on the CUDA back end", allow_module_level=True)

from cfe_kernels.cuda import efficient

JUNK = 777.0


def segments(q, k, v, bias, offsets_q, offsets_k, longest_q, longest_k, mask, scale):
    """Each segment that the kernel is trusted with: its number, rows, key rows and scores."""
    assert bias is None and mask in (0, 2) and q.shape[2:] == k.shape[2:] == v.shape[2:]
    for offsets, longest, x in ((offsets_q, longest_q, q), (offsets_k, longest_k, k)):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous()
        assert offsets.diff().min() >= 0 and max(offsets.diff().max(), 1) <= longest <= x.shape[1]
        assert len(x) == 1 and x.stride(3) == 1 and not any(n % 4 for n in x.stride()[1:3])
    spans = (itertools.starmap(slice, itertools.pairwise(x.tolist())) for x in (offsets_q, offsets_k))
    for number, (rows, keys) in enumerate(zip(*spans, strict=True)):
        scores = torch.einsum("qhd,khd->hqk", q[0, rows], k[0, keys]) * scale
        spare = scores.shape[2] - scores.shape[1]
        if scores.numel() and not (mask and spare < 0):
            future = torch.ones_like(scores, dtype=torch.bool).triu(spare + 1) & bool(mask)
            yield number, rows, keys, scores.masked_fill(future, -math.inf)


@pytest.fixture
def calls(monkeypatch):
    """Stand-ins behind PyTorch's own operators, which check the arguments. A GPU runs the real kernels."""
    seen = []

    def forward(q, k, v, *where, scale):
        *where, p, mask, want_lse = where
        assert want_lse and not p
        out = torch.full(q.shape, JUNK)
        lse = torch.full((len(where[1]) - 1, q.shape[2], math.ceil(where[3] / 32) * 32), math.inf)
        for number, rows, keys, scores in segments(q, k, v, *where, mask, scale):
            out[0, rows] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[0, keys])
            lse[number, :, : scores.shape[1]] = scores.logsumexp(-1)
        return out, lse, torch.tensor(0), torch.tensor(0), *where[3:]

    def backward(d_out, q, k, v, bias, out, *rest, scale):
        *where, lse, p, _, _, mask, want_bias = rest
        assert lse.shape == (len(where[0]) - 1, q.shape[2], math.ceil(where[2] / 32) * 32)
        assert lse.is_contiguous() and not p and not want_bias
        d_q, d_k, d_v = (torch.full(x.shape, JUNK) for x in (q, k, v))
        for number, rows, keys, scores in segments(q, k, v, bias, *where, mask, scale):
            assert (lse[number, :, scores.shape[1] :] == math.inf).all()
            weights = (scores - lse[number, :, : scores.shape[1], None]).exp()
            along = (d_out[0, rows] * out[0, rows]).sum(-1).T[..., None]
            d_scores = weights * (torch.einsum("qhd,khd->hqk", d_out[0, rows], v[0, keys]) - along) * scale
            d_q[0, rows] = torch.einsum("hqk,khd->qhd", d_scores, k[0, keys])
            d_k[0, keys] = torch.einsum("hqk,qhd->khd", d_scores, q[0, rows])
            d_v[0, keys] = torch.einsum("hqk,qhd->khd", weights, d_out[0, rows])
        return d_q, d_k, d_v, q.new_empty(0)

    for name in ("forward", "backward"):
        real = getattr(efficient, name)
        monkeypatch.setattr(efficient, name, lambda *x, name=name, real=real: seen.append(name) or real(*x))
    monkeypatch.setattr(efficient, "is_available", lambda _: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_efficient_attention_forward", forward, "CPU")
        library.impl("_efficient_attention_backward", backward, "CPU")
        yield seen


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("joined", [[4, 2, 2], [4, 4], [8]], ids=["apart", "kv", "qkv"])
def test_our_kernel_does_the_segments_that_it_leaves(monkeypatch, calls, joined, causal):
    monkeypatch.setattr(efficient, "_LONGEST", 8)
    # Plain ones, no query, no key, more queries than keys, nothing at all, and then a tail.
    edges, qkv = ([0, 40, 40, 43, 52, 52, 57], [0, 44, 47, 47, 51, 51, 56]), randn(60, 8, 18)
    layout = Segments.of(tuple(map(torch.tensor, edges)), (60, 60), (40, 999), causal, qkv)
    torch.testing.assert_close(
        oracle.differentiate(lambda x: layout.attend(x.split(joined, 1), 4, 0.0, 0.3), [qkv]),
        oracle.differentiate(lambda x: oracle.attention(*x.split([4, 2, 2], 1), *edges, causal, 0.3), [qkv]),
    )
    assert calls == ["forward", "backward"]


def test_it_computes_16_bit_types_in_float32(calls):
    edges, qkv = [0, 150], [randn(150, 1, 16, dtype=torch.bfloat16) for _ in "qkv"]
    offsets = torch.tensor(edges, device=DEVICE)
    assert_accurate(
        lambda *x: cfe.varlen_attention(*x, offsets, offsets, 150, 150),
        lambda *x: oracle.attention(*x, edges, edges),
        qkv,
    )
    assert calls == ["forward", "backward"]


def test_it_never_sees_bad_offsets_and_every_result_is_nan(calls):
    offsets, x = torch.tensor([0, 999, 300], device=DEVICE), randn(300, 1, 16)
    results = oracle.differentiate(lambda *x: cfe.varlen_attention(*x, offsets, offsets, 999, 999), [x] * 3)
    assert calls == ["forward", "backward"]
    assert all(result.isnan().all() for result in results)


@pytest.mark.parametrize(
    ("count", "longest", "p", "taken"),
    [
        (100, 512, 0.0, False),
        (100, 1024, 0.0, True),
        (8, 512, 0.0, True),
        (8, 512, 0.1, False),
        (900, 4096, 0.0, False),
    ],
    ids=["sentences", "one long", "all long", "dropout", "too much padding"],
)
def test_long_segments_go_to_it_where_it_can_take_them(calls, count, longest, p, taken):
    x, offsets = randn(4096, 1, 4), torch.zeros(count + 1, dtype=torch.int32, device=DEVICE)
    cfe.varlen_attention(x, x, x, offsets, offsets, longest, longest, p)
    assert calls == ["forward"] * taken
