"""Residual, dropout and LayerNorm as one op."""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import check_finite, check_share, check_tensor, refuse_double_backward
from cfe_core.ops.dropout import draw_seed
from cfe_kernels import backend
from cfe_kernels.precision import wide


def residual_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    constant: Tensor | None = None,
    dropout_p: float = 0.0,
    eps: float = 1e-5,
    return_sum: bool = False,
) -> Any:
    """LayerNorm(residual + dropout(x)) over the last axis, in the wider type of x and residual.

    With `constant` [width], x may be shorter than `residual` along the first axis: the rows past its
    end read the constant in its place, each with its own dropout. With `return_sum`, the result is the
    pair (norm, residual + dropout(x)), as pre-norm models need.
    """
    check_tensor("residual", residual)
    check_tensor("x", x, device=residual.device)
    if residual.dim() == 0 or residual.shape[-1] == 0:
        raise ValueError(f"residual must be [..., width]; got shape {list(residual.shape)}")
    if constant is None or residual.dim() == 1:
        check_tensor("x (without a constant for the missing rows)", x, residual.shape)
    elif x.dim() != residual.dim() or x.shape[1:] != residual.shape[1:] or len(x) > len(residual):
        raise ValueError(f"x must be {list(residual.shape)} or have fewer rows; got {list(x.shape)}")
    width = residual.shape[-1]
    for name, vector in (("weight", weight), ("bias", bias), ("constant", constant)):
        if vector is not None:
            check_tensor(name, vector, (width,), residual.device)
    check_share("dropout_p", dropout_p)
    check_finite("eps", eps, least=0)
    if x.dtype == torch.float64:
        residual = residual.double()  # the residual's type chooses the back end

    out, total, *_ = _norm(
        x.reshape(-1, width),
        residual.reshape(-1, width),
        constant,
        residual.new_ones(width) if weight is None else weight,
        residual.new_zeros(width) if bias is None else bias,
        dropout_p,
        draw_seed(dropout_p, residual),
        eps,
    )
    return (out.view(residual.shape), total.view(residual.shape)) if return_sum else out.view(residual.shape)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@torch.library.custom_op("cfe::residual_layer_norm", mutates_args=())
def _norm(
    x: Tensor,
    residual: Tensor,
    constant: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    p: float,
    seed: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    return backend(residual).norm_forward(*_contiguous(x, residual, constant, weight, bias), p, seed, eps)


@_norm.register_fake
def _(x: Tensor, residual: Tensor, *others: Any) -> tuple[Tensor, ...]:
    (rows, width), seed = residual.shape, others[-2]
    dtype = torch.promote_types(x.dtype, residual.dtype)
    return (
        *(x.new_empty(rows, width, dtype=dtype) for _ in range(2)),
        *(x.new_empty(rows, dtype=wide(dtype)) for _ in range(2)),
        x.new_empty(0 if seed is None else rows, width, dtype=torch.uint8),
    )


@torch.library.custom_op("cfe::residual_layer_norm_backward", mutates_args=())
def _norm_backward(
    d_out: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    mean: Tensor,
    rstd: Tensor,
    keep: Tensor,
    weight: Tensor,
    p: float,
    x_rows: int,
    x_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor]:
    d_x = total.new_empty(x_rows, total.shape[1], dtype=x_dtype)
    tensors = _contiguous(d_out, d_total, total, mean, rstd, keep, weight)
    d_residual, d_vectors = backend(total).norm_backward(*tensors, p, d_x)
    return d_x, d_residual, d_vectors


@_norm_backward.register_fake
def _(d_out: Tensor, d_total: Tensor | None, total: Tensor, mean: Tensor, *others: Any) -> tuple[Tensor, ...]:
    width, (x_rows, x_dtype) = total.shape[1], others[-2:]
    return total.new_empty(x_rows, width, dtype=x_dtype), torch.empty_like(total), mean.new_empty(3, width)


def _keep_results(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, constant, weight, _, p, *_ = inputs
    ctx.save_for_backward(*output[1:], weight)
    ctx.settings, ctx.has_constant = (p, x.shape[0], x.dtype), constant is not None
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, d_total: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    saved = ctx.saved_tensors
    d_out = torch.zeros_like(saved[0]) if d_out is None else d_out
    d_x, d_residual, (d_weight, d_bias, d_constant) = _norm_backward(d_out, d_total, *saved, *ctx.settings)
    return d_x, d_residual, d_constant if ctx.has_constant else None, d_weight, d_bias, None, None, None


_norm.register_autograd(_backward, setup_context=_keep_results)
