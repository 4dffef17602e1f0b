"""How time and memory grow with one size. A name has that size, then the others.

No peer is compiled, since each size would compile anew.
"""

import functools

import numpy as np
import pytest
import torch

import cfe_core as cfe
from bench import loss_peers
from bench.test_attention import LAUNCHES, race_attention, segments
from bench.test_loss import DEVICE, TINY, agrees, floor, problem, race_cfe_loss, with_gradients
from cfe_core.packed import IGNORE

LOSSES = ("eager", "F.linear_cross_entropy, 1,024 rows", "Liger, 4,096 rows", "Cut Cross-Entropy, exact")
ATTENTION = ("SDPA padded", "SDPA bucketed by 16", "FlashAttention 2, bare", "memory-efficient, with")
LAUNCH = list(LAUNCHES)[-1]  # on a GPU, as a graph


@pytest.fixture
def sweep(race):
    """A curve needs no close race settled."""
    return lambda *contenders, **options: race(*contenders, **options | {"close_rounds": 0})


@pytest.fixture
def race_head(sweep, tiny):
    def run(*sizes, ignored=0.0):
        leaves, target = problem(*(TINY if tiny else sizes))
        kept = torch.randperm(len(target), device=DEVICE) >= ignored * len(target)
        target = target.where(kept, IGNORE)
        work = functools.partial(with_gradients, leaves)
        peers = loss_peers.builders(DEVICE, lambda loss: lambda h, w: loss(h, w, target, 0.0, "mean"), work)
        peers = {name: build for name, build in peers.items() if name in LOSSES}
        for name in ("eager", "TRL") if ignored else ():
            peers[f"{name}, on the kept rows"] = lambda loss=loss_peers.ANYWHERE[name]: work(
                lambda h, w: loss(h[kept], w, target[kept], 0.0, "mean")
            )
        peers["floor"] = lambda: floor(leaves[0][kept], leaves[1], int(kept.sum()))
        ours = work(lambda h, w: cfe.linear_cross_entropy(h, w, target))
        sweep(lambda: ours, peers, agrees, memory="of a call")

    return run


def test_sweep_tokens(race_head, by_tokens):
    tokens, (width, vocabulary) = by_tokens
    race_head(tokens, width, vocabulary)


def test_sweep_vocabulary(race_head, by_vocabulary):
    vocabulary, (tokens, width) = by_vocabulary
    race_head(tokens, width, vocabulary)


def test_sweep_width(race_head, by_width):
    width, (tokens, vocabulary) = by_width
    race_head(tokens, width, vocabulary)


def test_sweep_ignored(race_head, by_ignored):
    percent, sizes = by_ignored
    race_head(*sizes, ignored=percent / 100)


def test_sweep_closed(sweep, tiny, by_closed):
    percent, sizes = by_closed
    race_cfe_loss(sweep, TINY if tiny else sizes, closed=percent / 100, keep=LOSSES.__contains__)


def test_sweep_segments(sweep, tiny, by_segment):
    """Equal segments, so that SDPA needs neither padding nor a mask."""
    length, tokens, heads = by_segment
    sides = [np.full(2, min(length, 16)) if tiny else np.full(tokens // length, length)] * 2
    race_attention(
        sweep, *sides, "causal", heads, LAUNCH, lambda x: x.startswith(ATTENTION) and "16" not in x
    )


def test_sweep_sentences(sweep, tiny, lengths, by_sentences):
    tokens, heads = by_sentences
    tokens = min(tokens, 128) if tiny else tokens
    sides = segments("sentences", tokens, lambda count: lengths(count).clip(max=tokens), None)
    race_attention(sweep, *sides, "causal", heads, LAUNCH, lambda name: name.startswith(ATTENTION))
