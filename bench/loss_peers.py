"""The peers' losses, each as `loss(hidden, weight, target, smoothing, reduction)`."""

import contextlib
import functools
import importlib
import sys
import types

import torch
import torch.nn.functional as F

from bench.peers import NEEDS_A_GPU, Unavailable


def eager(hidden, weight, target, smoothing, reduction):
    return F.cross_entropy(F.linear(hidden, weight), target, label_smoothing=smoothing, reduction=reduction)


def torch_chunked(hidden, weight, target, smoothing, reduction, rows):
    if not hasattr(F, "linear_cross_entropy"):
        raise Unavailable("needs torch 2.13")
    # Its defaults are slower: chunks of a few rows, and on a CPU float32 products for the weight's gradient.
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=rows, acc_policy="compact")
    return F.linear_cross_entropy(
        hidden, weight, target, label_smoothing=smoothing, reduction=reduction, options=options
    )


def liger(hidden, weight, target, smoothing, reduction, rows=None):
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # Its chunks hold this multiple of the hidden states' size, which by default makes them tiny.
    multiple = 1 if rows is None else -(-rows * len(weight) // hidden.numel())
    return liger_fused_linear_cross_entropy(
        hidden, weight, target, label_smoothing=smoothing, reduction=reduction, chunk_mem_const=multiple
    )


def cut(hidden, weight, target, smoothing, reduction, filter_eps="high"):
    from cut_cross_entropy import linear_cross_entropy

    loss = linear_cross_entropy(hidden, weight, target, reduction=reduction, filter_eps=filter_eps)
    return smoothed(loss, hidden, weight, target, smoothing, reduction)


def trl(hidden, weight, target, smoothing, reduction):
    # The arguments that its `add_fused_lm_head` passes.
    nll = -trl_function().apply(hidden, weight, None, target, 1.0, 32768, None, 1.0, ())[0]
    return smoothed(nll if reduction == "none" else nll.mean(), hidden, weight, target, smoothing, reduction)


@functools.cache
def trl_function():
    from trl.kernels import ChunkedLogProbFunction

    try:
        importlib.import_module("trl.trainer.utils")
    except ImportError:
        # That module needs pandas and datasets. The backward pass takes from it only a way to gather
        # sharded weights, and these are whole.
        sys.modules["trl.trainer.utils"] = stand_in = types.ModuleType("trl.trainer.utils")
        stand_in.maybe_gather_lm_head_ctx = lambda *weights: contextlib.nullcontext()
    return ChunkedLogProbFunction


def smoothed(loss, hidden, weight, target, smoothing, reduction):
    """Adds smoothing to the loss of a peer that has none: that term needs no logits."""
    if not smoothing:
        return loss
    gaps = (hidden * (weight[target] - weight.mean(0))).sum(1, dtype=torch.float32)
    return loss + smoothing * (gaps if reduction == "none" else gaps.mean())


def quack(hidden, weight, target, smoothing, reduction):
    from quack.linear_cross_entropy import chunked_linear_cross_entropy

    if smoothing or reduction == "none":
        raise Unavailable("it has neither smoothing nor a loss for each token")
    return chunked_linear_cross_entropy(hidden, weight, target, reduction=reduction)


ANYWHERE = {
    "eager": eager,
    "F.linear_cross_entropy, 256 rows": functools.partial(torch_chunked, rows=256),
    "F.linear_cross_entropy, 1,024 rows": functools.partial(torch_chunked, rows=1024),
    "TRL": trl,
}
ON_A_GPU = {
    "F.linear_cross_entropy, 4,096 rows": functools.partial(torch_chunked, rows=4096),
    "Liger": liger,
    "Liger, 4,096 rows": functools.partial(liger, rows=4096),
    "Cut Cross-Entropy, approximate": cut,
    "Cut Cross-Entropy, exact": functools.partial(cut, filter_eps=None),
    "quack": quack,
}
# By default it chunks only logits that are eight times their inputs, and so in almost none of our cases.
AUTO_CHUNKER = {"auto_chunker.enable": True, "auto_chunker.amplify_ratio_threshold": 0}
COMPILER_OPTIONS = {"compiled": {}, "compiled, auto chunker": AUTO_CHUNKER}


def cfe(loss, target, teacher, smoothing, margin, groups=None):
    """The CFE objective from a peer's loss, as a function of both passes' hidden states and the weight."""
    real = 1 if groups is None else torch.bincount(groups, minlength=len(groups)) > 0

    def total(hidden, fluency_hidden, weight):
        gaps = loss(fluency_hidden, weight, target, 0.0, "none") - teacher
        if groups is not None:
            gaps = torch.zeros_like(gaps).index_add(0, groups, gaps)
        return loss(hidden, weight, target, smoothing, "mean") + ((margin + gaps).relu() * real).mean()

    return total


def builders(device, objective, run):
    """For `race`: `run(objective(loss))` for each peer's loss, and for the compiled eager one."""
    losses = ANYWHERE | (ON_A_GPU if device.type == "cuda" else {})
    plain = {name: lambda loss=loss: run(objective(loss)) for name, loss in losses.items()}
    compiled = {
        name: lambda options=options: run(torch.compile(objective(eager), dynamic=False, options=options))
        for name, options in COMPILER_OPTIONS.items()
    }
    missing = () if device.type == "cuda" else ("Liger", "Cut Cross-Entropy", "quack")
    return plain | compiled | dict.fromkeys(missing, NEEDS_A_GPU)
