"""The first half of a feed-forward sublayer as one op: product, bias, activation and dropout."""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import product_dtype, refuse_double_backward
from cfe_core.ops.dropout import draw_seed
from cfe_kernels import backend
from cfe_kernels.precision import wide


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor, kind: str, p: float) -> Tensor:
    """dropout(f(F.linear(x, weight, bias))) for x [rows, width], with f "relu", "gelu" or "silu"."""
    dtype = product_dtype(x=x, weight=weight)
    return _activated(x.to(dtype), weight.to(dtype), bias, kind, p, draw_seed(p, x))[0]


def _in_epilogue(kind: str, seed: Tensor | None) -> bool:
    """cuBLAS applies ReLU for nothing, and ReLU's slope shows in its output, so the input is never kept."""
    return kind == "relu" and seed is None


@torch.library.custom_op("cfe::activated_linear", mutates_args=())
def _activated(
    x: Tensor, weight: Tensor, bias: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    with torch.autocast(x.device.type, enabled=False):
        if _in_epilogue(kind, seed):
            return torch._addmm_activation(bias.to(x.dtype), x, weight.T), x.new_empty(0, len(weight))
        before = torch.addmm(bias.to(x.dtype), x, weight.T)
        return backend(x).activate(before, kind, p, seed), before


@_activated.register_fake
def _(
    x: Tensor, weight: Tensor, bias: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    rows, width = x.shape[0], weight.shape[0]
    return x.new_empty(rows, width), x.new_empty(0 if _in_epilogue(kind, seed) else rows, width)


@torch.library.custom_op("cfe::activation_backward", mutates_args=())
def _activation_backward(
    d_out: Tensor, x: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    return backend(x).activate_backward(d_out.contiguous(), x, kind, p, seed)


@_activation_backward.register_fake
def _(d_out: Tensor, x: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(x.shape[1], dtype=wide(x.dtype))


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    x, weight, _, ctx.kind, ctx.p, seed = inputs
    ctx.save_for_backward(x, weight, output[0 if _in_epilogue(ctx.kind, seed) else 1], seed)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    x, weight, before, seed = ctx.saved_tensors
    d_out = torch.zeros_like(before) if d_out is None else d_out
    d_before, d_bias = _activation_backward(d_out, before, ctx.kind, ctx.p, seed)
    d_x = d_before @ weight if ctx.needs_input_grad[0] else None
    return d_x, d_before.T @ x if ctx.needs_input_grad[1] else None, d_bias, None, None, None


_activated.register_autograd(_backward, setup_context=_keep)
