"""Tests a device's kernels against the portable back end, which float64 always takes.

The checks go through the ops, so they serve any back end. Compiling is nearly all of their time on a GPU:
each brings in a kernel or a type that no other has, and the rest reuse its shapes.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

import cfe_core as cfe
from cfe_core.devices import dtype_name
from cfe_core.ops.activation import activated_linear
from cfe_core.ops.attention import Segments
from cfe_core.ops.dropout import dropout
from cfe_core.ops.norm import close_sublayer

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
# On `largest_error`. In float32 the order of the sums counts for more than the last rounding.
LIMITS = {BF16: 4 * torch.finfo(BF16).eps, FP16: 4 * torch.finfo(FP16).eps, FP32: 64 * torch.finfo(FP32).eps}
_P = 0.25
_VOCABULARY, _WIDTH = 4133, 80  # no tile divides them
# The lengths of the queries and of the keys: empty ones, ones within a tile, and ones of several tiles.
_SENTENCES, _LONG = ((19, 0, 70, 5, 3), (30, 4, 67, 0, 1)), ((530, 521), (523, 540))
_TAIL = 3  # rows past the last offset

Function = Callable[..., Tensor]


class Result(NamedTuple):
    name: str
    error: float
    limit: float
    problem: str = ""  # what it raised, if it did

    @property
    def passed(self) -> bool:
        return self.error <= self.limit

    def __str__(self) -> str:
        figures = self.problem or f"error {self.error:.1e}, limit {self.limit:.1e}"
        return f"{'ok' if self.passed else 'FAILED':<8}{self.name:<50}{figures}"


def largest_error(results: Iterable[Tensor], exact: Iterable[Tensor]) -> float:
    """The worst element of any result, as a share of that result's largest. NaN if any is NaN."""
    errors = [(x - y).abs().max() / y.abs().max() for x, y in zip(results, exact, strict=True)]
    return float(torch.stack(errors).max())


def _random(like: Tensor, *shape: int, scale: float = 1.0) -> Tensor:
    return (torch.randn(shape) * scale).to(like)


def _differentiate(function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    leaves = [x.detach().requires_grad_() for x in inputs]
    value = _seeded(function, *leaves)
    upstream = torch.randn(value.shape, generator=torch.Generator().manual_seed(2)).bfloat16().to(value)
    return value.detach(), *torch.autograd.grad(value, leaves, upstream)


def _seeded(function: Function, *inputs: Tensor) -> Tensor:
    """Every call draws the same dropout masks."""
    torch.manual_seed(1)
    return function(*inputs)


def _compare(function: Function, inputs: Sequence[Tensor], exact: Function | None = None) -> float:
    """The error in the value and in every gradient, against `exact` or else the same function."""
    in_float64 = _differentiate(exact or function, [x.double() for x in inputs])
    return largest_error(_differentiate(function, inputs), in_float64)


def _noise(probe: Tensor, p: float, count: int | None = None) -> Tensor:
    """What dropout multiplied by, from a result with `count` elements that only dropout makes zero.

    Back ends draw different masks, so float64 is given the one that the kernel drew.
    """
    count = count or probe.numel()
    dropped = 1 - int(probe.count_nonzero()) / count
    if abs(dropped - p) > 6 * math.sqrt(p * (1 - p) / count):
        raise ValueError(f"dropout of {p} dropped {dropped:.3f}")
    return (probe != 0).double() / (1 - p)


def _accepted(function: Function, inputs: Sequence[Tensor], results: slice) -> float:
    """For a bad value: the share of the results that are not NaN, or 0 if it is refused."""
    try:
        values = _differentiate(function, inputs)[results]
    except ValueError:
        return 0.0
    return max(float((~x.isnan()).float().mean()) for x in values)


def _targets(like: Tensor, rows: int) -> Tensor:
    target = torch.randint(1, _VOCABULARY, (rows,))
    target[:3] = torch.tensor([-100, 0, _VOCABULARY - 1])
    return target.to(like.device)


def _logit_loss(like: Tensor, bad: bool = False) -> float:
    target, logits = _targets(like, 7), _random(like, 7, _VOCABULARY, scale=3)
    loss = partial(cfe.cross_entropy, label_smoothing=0.1)
    if bad:
        target[3] = _VOCABULARY
        return _accepted(lambda z: loss(z, target), [logits], slice(1))
    return _compare(lambda z: loss(z, target, reduction="none"), [logits])


def _head_loss(like: Tensor, rows: int) -> float:
    target, bias = _targets(like, rows), _random(like, _VOCABULARY).float()
    bias[0] = -100  # a hopeless target, whose row the product's epilogue must hand back
    teacher_nll = (torch.arange(rows) % 3 == 2).to(bias) * 1000  # far from the hinge's kink, on both sides
    inputs = [*_random(like, 2, rows, _WIDTH), _random(like, _VOCABULARY, _WIDTH, scale=0.2), bias]
    return _compare(lambda h, f, w, b: cfe.cfe_loss(h, f, w, target, teacher_nll, bias=b).total, inputs)


def _norm(like: Tensor, p: float) -> float:
    """As a CFE decoder calls it: a float32 residual, whose last rows read the constant."""
    rows, x_rows, width = 45, 23, 200

    def norm(p: float, x: Tensor, residual: Tensor, vectors: Tensor) -> Tensor:
        x_bias, constant, weight, bias = vectors
        layer = torch.nn.LayerNorm(width, elementwise_affine=False)
        vars(layer).update(weight=weight, bias=bias)
        return torch.cat(close_sublayer(x, residual, x_bias, constant, layer, p, pre_norm, x_rows))

    def exact(x: Tensor, residual: Tensor, vectors: Tensor) -> Tensor:
        update = torch.cat([x + vectors[0], vectors[1].expand(rows - x_rows, -1)]) * noise
        out, total = cfe.residual_layer_norm(update, residual, vectors[2], vectors[3], return_sum=True)
        return torch.cat([total if pre_norm else out, out[:x_rows]])

    pre_norm = p > 0  # which returns the sum, and so shows the mask
    x, residual = _random(like, x_rows, width), _random(like, rows, width).float()
    vectors = _random(residual, 4, width)
    noise = _noise(_seeded(partial(norm, p), x * 0, residual * 0, vectors * 0 + 1)[:rows], p)
    return _compare(partial(norm, p), [x, residual, vectors], exact)


def _activation(like: Tensor, kind: str, p: float) -> float:
    x, weight, bias = _random(like, 37, 16), _random(like, 200, 16, scale=0.3), _random(like, 200)
    function = partial(activated_linear, kind=kind, p=p)
    noise = _noise(_seeded(function, x * 0, weight, torch.ones_like(bias)), p)
    return _compare(function, [x, weight, bias], lambda *x: function(*x, p=0.0) * noise)


def _dropout(like: Tensor) -> float:
    x = _random(like, 37, 200)
    noise = _noise(_seeded(partial(dropout, p=_P), torch.ones_like(x)), _P)
    return _compare(partial(dropout, p=_P), [x], lambda x: x * noise)


def _attention(
    like: Tensor,
    lengths: tuple[Sequence[int], Sequence[int]] = _SENTENCES,
    head_dim: int = 64,
    causal: bool = False,
    p: float = 0.0,
    bad: bool = False,
) -> float:
    """Two heads of queries share one of keys, which is a view into one product with its values."""
    edges_q, edges_k = ([0, *itertools.accumulate(side)] for side in lengths)
    q, kv = (_random(like, edges[-1] + _TAIL, 2, head_dim) for edges in (edges_q, edges_k))
    offsets_q, offsets_k = (torch.tensor(edges, device=like.device) for edges in (edges_q, edges_k))
    longest = max(lengths[0]), max(lengths[1])

    def attend(q: Tensor, kv: Tensor, p: float = p) -> Tensor:
        segments = Segments.of((offsets_q, offsets_k), (len(q), len(kv)), longest, causal, q)
        return segments.attend([q, kv], 2, p, head_dim**-0.5)

    if bad:
        offsets_k[2] = 1 << 30
        return _accepted(attend, [q, kv], slice(None))
    if not p:
        return _compare(attend, [q, kv])

    def weights(q: Tensor, kv: Tensor, p: float) -> Tensor:
        """[rows, heads, keys of the row's segment]. One-hot values read them out, `head_dim` at a time."""
        places = torch.cat([torch.arange(length) for length in (*lengths[1], _TAIL)])
        one_hot = torch.eye(math.ceil(longest[1] / head_dim) * head_dim)[places, None].to(kv)
        probes = (torch.cat([kv[:, :1], values], 1) for values in one_hot.split(head_dim, 2))
        return torch.cat([_seeded(partial(attend, p=p), q, probe) for probe in probes], 2)

    def exact(q: Tensor, kv: Tensor) -> Tensor:
        dropped, out = weights(q, kv, 0.0) * noise, torch.zeros_like(q)
        for (a, b), (c, d) in zip(itertools.pairwise(edges_q), itertools.pairwise(edges_k), strict=True):
            out[a:b] = dropped[a:b, :, : d - c] @ kv[c:d, 1]
        return out

    visible = int(weights(q.double() * 0, kv.double(), 0.0).count_nonzero())
    noise = _noise(weights(q * 0, kv, p), p, visible)
    return _compare(attend, [q, kv], exact)


class Check(NamedTuple):
    name: str
    dtype: torch.dtype
    error: Callable[[Tensor], float]  # given a tensor of the type, on the device
    exact: bool = False  # whether the limit is 0


# The bad values come last: a kernel that followed one would leave the device unusable.
CHECKS = (
    Check("loss of logits", FP32, _logit_loss),
    Check("CFE loss", BF16, partial(_head_loss, rows=133)),
    Check("CFE loss", FP16, partial(_head_loss, rows=9)),
    Check("norm", FP32, partial(_norm, p=0.0)),
    Check("norm with dropout", BF16, partial(_norm, p=_P)),
    Check("ReLU", FP32, partial(_activation, kind="relu", p=0.0)),
    Check("SiLU", FP16, partial(_activation, kind="silu", p=0.0)),
    Check("GELU with dropout", BF16, partial(_activation, kind="gelu", p=_P)),
    Check("dropout", FP32, _dropout),
    Check("attention", BF16, _attention),
    Check("causal attention with dropout", BF16, partial(_attention, causal=True, p=_P)),
    Check("causal attention, heads of 128", FP16, partial(_attention, head_dim=128, causal=True)),
    Check("attention, heads of 16", FP32, partial(_attention, head_dim=16)),
    Check("long segments", BF16, partial(_attention, lengths=_LONG)),
    Check("long causal segments with dropout", FP16, partial(_attention, lengths=_LONG, causal=True, p=_P)),
    Check("a bad target is refused or NaN", FP32, partial(_logit_loss, bad=True), exact=True),
    Check("bad offsets are refused or NaN", BF16, partial(_attention, bad=True), exact=True),
    Check("bad long offsets likewise", BF16, partial(_attention, lengths=_LONG, bad=True), exact=True),
)


def run(device: torch.device, checks: Iterable[Check] = CHECKS) -> Iterator[Result]:
    """Each check's result, as it finishes. One that raises has failed. Reseeds torch's generators."""
    lacks_bfloat16 = device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)
    for check in checks:
        dtype = FP16 if check.dtype == BF16 and lacks_bfloat16 else check.dtype
        name = f"{check.name} ({dtype_name(dtype)})"
        limit = 0.0 if check.exact else LIMITS[dtype]
        try:
            torch.manual_seed(0)
            result = Result(name, check.error(torch.empty(0, dtype=dtype, device=device)), limit)
        except Exception as error:
            result = Result(name, math.nan, limit, " ".join(f"{type(error).__name__}: {error}".split())[:300])
        yield result
