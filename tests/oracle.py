"""The textbook formulas, and the rule by which the ops are held to them."""

import itertools
import math
import os

import pytest
import torch
import torch.nn.functional as F

import cfe_kernels

DEVICE = torch.device(os.environ.get("CFE_TEST_DEVICE", "cpu"))
KERNELS = cfe_kernels.backend(torch.empty(0, device=DEVICE))
ON_HOST = KERNELS.on_host(torch.empty(0, device=DEVICE))
INTERPRETED = DEVICE.type == "cpu" and not ON_HOST  # a GPU's kernels, run on the CPU
DTYPES = [torch.float32, torch.bfloat16, torch.float16] + [torch.float64] * (not INTERPRETED)
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def randint(high, *shape):
    return torch.randint(high, shape).to(DEVICE)


def reduce(losses, target, reduction):
    if reduction == "none":
        return losses
    return losses.sum() / (max(int((target != -100).sum()), 1) if reduction == "mean" else 1)


def cross_entropy(logits, target, label_smoothing=0.0, reduction="mean"):
    """On float32 or wider copies of the logits, as careful trainers do."""
    rows = logits.reshape(-1, logits.shape[-1]).to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(rows, target.reshape(-1), label_smoothing=label_smoothing, reduction="none")
    return reduce(losses.view(target.shape), target, reduction)


def hinge_members(target, teacher_nll, groups):
    """The flat indices of each hinge's tokens."""
    length = target.shape[-1]
    counted, scores = (target != -100).reshape(-1).tolist(), teacher_nll.reshape(-1).tolist()
    ids = range(target.numel()) if groups is None else groups.reshape(-1).tolist()
    tokens = filter(counted.__getitem__, range(target.numel()))
    runs = (list(run) for _, run in itertools.groupby(tokens, key=lambda i: (i // length, ids[i])))
    return list(filter(None, ([i for i in run if scores[i] != math.inf] for run in runs)))


def hinge(logits, target, teacher_nll, margin=0.1, groups=None, reduction="mean"):
    nll = cross_entropy(logits, target, reduction="none").reshape(-1)
    losses, teacher = nll * 0, teacher_nll.reshape(-1).to(nll.dtype)
    for members in hinge_members(target, teacher_nll, groups):
        losses[members] = torch.relu(margin + nll[members].sum() - teacher[members].sum()) / len(members)
    return reduce(losses.view(target.shape), target, reduction)


def teacher_for(logits, target, groups=None):
    """Scores that close about half of the hinges, and leave each at least 0.9 from its kink."""
    nll = cross_entropy(logits.detach().double(), target, reduction="none").reshape(-1)
    for members in hinge_members(target, torch.zeros(target.shape), groups):
        nll[members] += (1 + torch.rand(len(members)).to(nll)) * (1 if torch.rand(()) < 0.5 else -1)
    return nll.view(target.shape).float()


def attention(q, k, v, offsets_q, offsets_k, causal=False, scale=None):
    out = q * 0 + (k.sum() + v.sum()) * 0
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    for (a, b), (c, d) in zip(itertools.pairwise(offsets_q), itertools.pairwise(offsets_k), strict=True):
        a = max(a, b - (d - c)) if causal else a
        if b > a and d > c:
            scores = torch.einsum("qhd,khd->hqk", q[a:b], k[c:d]) * (scale or q.shape[2] ** -0.5)
            if causal:
                future = torch.ones_like(scores, dtype=torch.bool).triu((d - c) - (b - a) + 1)
                scores = scores.masked_fill(future, -math.inf)
            out[a:b] = torch.einsum("hqk,khd->qhd", scores.softmax(-1), v[c:d])
    return out


def differentiate(function, inputs, upstream=None):
    """The function's value and then each input's gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = function(*leaves)
    if upstream is None:
        upstream = torch.randn(value.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    return value.detach(), *torch.autograd.grad(value, leaves, upstream.to(value), materialize_grads=True)


def assert_accurate(ours, plain, inputs, upstream=None, autocast=None):
    """Against float64, our error is at most twice plain PyTorch's at the same precision, plus one rounding.

    That holds for the value and for each gradient. A scalar gets a rounding of the inputs' type, since
    PyTorch's errors may cancel in it by luck.
    """

    def run(function):
        def in_precision(*leaves):
            with torch.autocast(DEVICE.type, autocast, enabled=autocast is not None):
                return function(*leaves)

        return differentiate(in_precision, inputs, upstream)

    exact = differentiate(plain, [x.double() for x in inputs], upstream)
    names = ["value", *(f"gradient {i}" for i in range(len(inputs)))]
    for name, got, stock, want in zip(names, run(ours), run(plain), exact, strict=True):
        assert (got.dtype, got.shape) == (stock.dtype, stock.shape), name
        if got.dtype == torch.float64:
            torch.testing.assert_close(
                got, want, rtol=1e-11, atol=1e-13, msg=lambda text, n=name: f"{n}: {text}"
            )
            continue
        rounding = torch.finfo(got.dtype if got.dim() else autocast or inputs[0].dtype).eps * want.norm()
        error, allowed = (got - want).norm(), 2 * (stock - want).norm() + rounding
        assert error <= allowed, f"{name}: error {error:.3g}, allowed {allowed:.3g}"
