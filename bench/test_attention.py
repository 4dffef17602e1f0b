"""`varlen_attention`, forward and backward, beside its peers and its floor."""

import functools

import numpy as np
import pytest
import torch

import cfe_core as cfe
from bench import attention_peers, launching
from bench.peers import NEEDS_A_GPU, absent, within
from cfe_core.demo.comparison import take_turns
from cfe_core.devices import default_device, fastest_dtype

DEVICE = default_device()
GPU = DEVICE.type == "cuda"
DTYPE = fastest_dtype(DEVICE)
LONG_SEGMENTS = np.array([2300, 3333, 2048, 4096, 2777])
if GPU:
    PEERS, MISSING = attention_peers.ON_A_GPU, {}
    LAUNCHES = {
        "eager": functools.partial(launching.in_bursts, launching.repeated),
        "graph": functools.partial(launching.in_bursts, launching.replayed),
    }
else:
    PEERS = attention_peers.ON_A_CPU | ({} if DTYPE is torch.float32 else attention_peers.IN_FLOAT32)
    MISSING = dict.fromkeys(("FlashAttention 2", "memory-efficient", "cuDNN"), NEEDS_A_GPU)
    MISSING["FlexAttention"] = absent("has no backward pass on a CPU")
    LAUNCHES = {"eager": launching.once}


def segments(kind, tokens, lengths, long):
    """Source and target lengths, [2, segments], of at most `tokens` a side. "mixed" is half of each kind."""

    def filled(candidates, room):
        return candidates[:, candidates.cumsum(1).max(0) <= room]

    # Each language in turn is the source, with the next as its target.
    aligned = lengths(tokens // 2)
    pairs = np.arange(aligned.shape[1])
    sentences = aligned[(pairs + np.arange(2)[:, None]) % len(aligned), pairs]
    if kind == "sentences":
        return filled(sentences, tokens)
    long = filled(np.stack([long, long]), tokens if kind == "long" else tokens // 2)
    if kind == "long":
        return long
    both = np.hstack([long, filled(sentences, tokens - long[0].sum())])
    return np.random.default_rng(0).permutation(both, axis=1)


def floor(shape, q, k, launch):
    """The slower of two: the six products' useful arithmetic as one square product, or the least bytes."""
    scores = shape.lengths_q @ ((shape.lengths_k + 1) / 2 if shape.causal else shape.lengths_k)
    multiplications = 6 * scores * q.shape[1] * q.shape[2]
    side = 128 * max(round(multiplications ** (1 / 3) / 128), 1)
    left, out = torch.randn(2, max(round(multiplications / side**2), 1), side, device=DEVICE, dtype=DTYPE)
    right = torch.randn(side, side, device=DEVICE, dtype=DTYPE)
    # Each pass reads q, k and v. The output, its gradient and their three gradients move once.
    source, copy = torch.randn(2, (5 * q.numel() + 6 * k.numel()) // 2, device=DEVICE, dtype=DTYPE)
    works = {"products": lambda: torch.mm(left, right, out=out), "bytes": lambda: copy.copy_(source)}
    timed = {name: launch(work) for name, work in works.items()}
    seconds = take_turns({name: work for name, (work, _) in timed.items()}, 3)
    return works[max(works, key=lambda name: seconds[name] / timed[name][1])]


def agrees(name, results, ours):
    """In the output and in every gradient."""
    return all(map(within, results, ours, [1e-3 if DTYPE is torch.float32 else 0.02] * len(ours)))


@pytest.mark.parametrize("launch", LAUNCHES)
def test_attention(race, tiny, lengths, attention, launch):
    kind, mask, tokens, heads = attention
    source, target = segments(kind, 256 if tiny else tokens, lengths, LONG_SEGMENTS // (32 if tiny else 1))
    # With long segments, a bucket for each is the loop.
    race_attention(race, source, target, mask, heads, launch, lambda x: kind != "long" or "bucketed" not in x)


def race_attention(race, source, target, mask, heads, launch, keep):
    sides = {"bidirectional": (source, source), "causal": (target, target), "cross": (target, source)}[mask]
    heads_q, heads_k, head_dim = heads
    shape = attention_peers.Shape(*sides, mask == "causal", DEVICE, DTYPE, heads_q // heads_k)
    d_out, q = (torch.randn(sides[0].sum(), heads_q, head_dim, device=DEVICE, dtype=DTYPE) for _ in range(2))
    k, v = (torch.randn(sides[1].sum(), heads_k, head_dim, device=DEVICE, dtype=DTYPE) for _ in range(2))
    leaves = [x.requires_grad_() for x in (q, k, v)]

    def ours(shape):
        offsets = shape.offsets()
        return lambda q, k, v: cfe.varlen_attention(q, k, v, *offsets, causal=shape.causal)

    def with_gradients(contender):
        attend = contender(shape)

        def work():
            out = attend(*leaves)
            return out.detach(), *torch.autograd.grad(out, leaves, d_out)

        return work

    rivals = {name: functools.partial(with_gradients, peer) for name, peer in PEERS.items()} | MISSING
    rivals = {name: build for name, build in rivals.items() if keep(name)}
    rivals["floor"] = lambda: floor(shape, q, k, LAUNCHES[launch])
    race(lambda: with_gradients(ours), rivals, agrees, launch=LAUNCHES[launch], memory="of a call")
