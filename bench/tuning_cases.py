"""The work on which tiles are compared, and how a candidate is checked and timed on it.

A case takes a `Setting` and returns its work. Row counts compile nothing new, so a check on a few rows
tests the very kernel that is then timed on many.
"""

import functools
import importlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from triton.runtime.jit import JITFunction

from bench.lengths import fitted
from cfe_core.devices import default_device
from cfe_core.ops.head import Head
from cfe_core.selfcheck import LIMITS, largest_error
from cfe_kernels import backend
from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.precision import wide
from cfe_kernels.triton import tiles

DTYPE = torch.bfloat16
CALLS, ROUNDS = 10, 7


class Setting(NamedTuple):
    dtype: torch.dtype
    rows: int
    checking: bool

    def random(self, *shape: int, scale: float = 1.0, widened: bool = False) -> Tensor:
        values = (torch.randn(shape, device=default_device()) * scale).to(DTYPE)
        return values.to(wide(self.dtype) if widened else self.dtype)

    def dropout(self, wanted: bool = True) -> tuple[float, Tensor | None]:
        """The rate and the seed. Back ends draw different masks, so a check's rate rounds to no drops."""
        if not wanted or self.dtype == torch.float64:
            return 0.0, None
        return 1e-12 if self.checking else 0.1, torch.tensor(1, device=default_device())


Work = Callable[[], Sequence[Tensor]]
Case = Callable[[Setting], Work]


def head(setting: Setting, vocabulary: int, width: int) -> Work:
    """The first product and its softmax. Only a check goes on to a gradient, which reads what they left."""
    weight, hidden = setting.random(vocabulary, width, scale=width**-0.5), setting.random(setting.rows, width)
    layer = Head(weight, setting.random(vocabulary, widened=True), setting.dtype)
    target = torch.randint(vocabulary, (setting.rows,), device=hidden.device)
    ones, d_hidden = hidden.new_ones(setting.rows), torch.zeros_like(hidden)
    wanted = d_hidden if setting.checking else None
    return lambda: (layer.sweep(hidden, target, 0.1, lambda rows, _: ones[rows], wanted), d_hidden)


def row_kernel(setting: Setting, vocabulary: int) -> Work:
    logits, scale = (
        setting.random(setting.rows, vocabulary, scale=3),
        setting.random(setting.rows, widened=True),
    )
    target, out = torch.randint(vocabulary, (setting.rows,), device=logits.device), torch.empty_like(logits)
    return lambda: (backend(logits).softmax_rows(logits, target, 0.1, scale=scale, out=out), out)


def norm(setting: Setting, width: int) -> Work:
    """Forward and backward, with dropout, as under autocast."""
    x, d_operand = setting.random(2, setting.rows, width)
    residual, d_out = setting.random(2, setting.rows, width, widened=True)
    x_bias, weight, bias = setting.random(3, width, widened=True)
    kernels, d_x, (p, seed) = backend(x), torch.empty_like(x), setting.dropout()

    def work() -> Sequence[Tensor]:
        out, operand, *kept = kernels.norm_forward(
            x, residual, x_bias, None, weight, bias, p, seed, 1e-5, True, setting.rows
        )
        return out, operand, *kernels.norm_backward(d_out, d_operand, None, *kept, weight, p, d_x), d_x

    return work


def attention(
    setting: Setting,
    heads: int,
    head_dim: int,
    passes: Sequence[str],
    causal: bool = False,
    dropout: bool = False,
    each: int = 0,
    longest: int = 0,
) -> Work:
    """On sentences, or on segments of `each` tokens; and on one more of `longest`."""
    if each:
        lengths = [each] * max(setting.rows // each, 1)
    else:
        lengths = fitted(max(setting.rows // 30, 1))[0].tolist()
    lengths += [longest] * (longest > 0)
    rows, longest, offsets = sum(lengths), max(lengths), torch.tensor([0, *lengths]).cumsum(0)
    qkv, d_out = setting.random(rows, 3 * heads, head_dim), setting.random(rows, heads, head_dim)
    kernels = backend(qkv)
    layout = kernels.attention_layout(
        (offsets, offsets), (rows, rows), (longest, longest), causal, qkv.device
    )
    p, seed = setting.dropout(dropout)
    call = AttentionCall([qkv], layout, seed, heads, longest, longest, causal, head_dim**-0.5, p)
    earlier = None if "forward" in passes else kernels.attention_forward(call)

    def work() -> Sequence[Tensor]:
        out, *kept = earlier or kernels.attention_forward(call)
        if "backward" not in passes:
            return [out]
        return out, *call.split(kernels.attention_backward(call, d_out, out, *kept))

    return work


@functools.cache
def _prepare() -> None:
    if default_device().type == "cpu":
        from tests.kernels.interpreter import mend_bfloat16

        mend_bfloat16()


def _using(choice: tiles.Tiles) -> Any:
    _prepare()
    return mock.patch.object(tiles, "for_card", lambda _: choice)


def _work(case: Case, setting: Setting) -> Work:
    torch.manual_seed(0)
    return case(setting)


def check(choice: tiles.Tiles, case: Case, rows: int) -> float:
    """Compiles the case's kernels into Triton's cache, and returns their error. Raises if they are unfit."""
    launched, run = [], JITFunction.run

    def recorded(*arguments: Any, **options: Any) -> Any:
        launched.append(run(*arguments, **options))
        return launched[-1]

    with _using(choice), mock.patch.object(JITFunction, "run", recorded):
        results = _work(case, Setting(DTYPE, rows, True))()
    error = largest_error(results, _work(case, Setting(torch.float64, rows, True))())
    if not error <= LIMITS[DTYPE]:
        raise ArithmeticError(f"wrong: error {error:.1e}, limit {LIMITS[DTYPE]:.1e}")
    if spilling := [kernel.name for kernel in launched if kernel.n_spills]:
        raise MemoryError(f"{spilling[0]} spills registers")
    return error


def prepare_timing() -> None:
    importlib.import_module("bench.launching")


def microseconds(choice: tiles.Tiles, case: Case, rows: int) -> float:
    """The median time of the work, replayed as a graph so that launching it costs nothing."""
    with _using(choice):
        work = _work(case, Setting(DTYPE, rows, False))
        if default_device().type == "cpu":
            start = time.perf_counter()
            work()
            return 1e6 * (time.perf_counter() - start)
        from bench.launching import replayed  # it loads transformers, which the checking processes are spared

        replay = replayed(work, CALLS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
    for mark in marks:
        replay()
        mark.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:])) / CALLS
