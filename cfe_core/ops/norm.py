"""Residual, dropout and LayerNorm as one op."""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import check_finite, check_share, check_tensor, refuse_double_backward
from cfe_core.ops.dropout import draw_seed
from cfe_kernels import backend
from cfe_kernels.norm_results import norm_results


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

    out, _, total, *_ = _norm(
        *(x.reshape(-1, width), residual.reshape(-1, width), None, constant),
        residual.new_ones(width) if weight is None else weight,
        residual.new_zeros(width) if bias is None else bias,
        *(dropout_p, draw_seed(dropout_p, residual), eps, True, 0),
    )
    return (out.view(residual.shape), total.view(residual.shape)) if return_sum else out.view(residual.shape)


def close_sublayer(
    x: Tensor,
    residual: Tensor,
    x_bias: Tensor | None,
    constant: Tensor | None,
    norm: torch.nn.LayerNorm,
    p: float,
    pre_norm: bool,
    operand_rows: int,
) -> tuple[Tensor, Tensor]:
    """`residual_layer_norm` of x + x_bias, on arguments that are known to fit, as the next sublayer needs it.

    Returns its residual, which in a pre-norm model is the sum, and its product's operand: the first
    `operand_rows` of the norm, in x's type. That saves a cast each way, and the adding of two gradients.
    """
    shared = not pre_norm and x.dtype == residual.dtype and operand_rows == residual.shape[0]
    out, operand, total, *_ = _norm(
        *(x, residual, x_bias, constant, norm.weight, norm.bias, p, draw_seed(p, residual), norm.eps),
        *(not pre_norm, 0 if shared else operand_rows),
    )
    return total if pre_norm else out, out if shared else operand


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if x is None else x.contiguous() for x in tensors]


@torch.library.custom_op("cfe::residual_layer_norm", mutates_args=())
def _norm(
    x: Tensor,
    residual: Tensor,
    x_bias: Tensor | None,
    constant: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    p: float,
    seed: Tensor | None,
    eps: float,
    want_out: bool,
    operand_rows: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    tensors = _contiguous(x, residual, x_bias, constant, weight, bias)
    return backend(residual).norm_forward(*tensors, p, seed, eps, want_out, operand_rows)


@_norm.register_fake
def _(x: Tensor, residual: Tensor, *others: Any) -> tuple[Tensor, ...]:
    seed, _, want_out, operand_rows = others[-4:]
    return norm_results(x, residual, seed, want_out, operand_rows)


@torch.library.custom_op("cfe::residual_layer_norm_backward", mutates_args=())
def _norm_backward(
    d_out: Tensor | None,
    d_operand: Tensor | None,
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
    tensors = _contiguous(d_out, d_operand, d_total, total, mean, rstd, keep, weight)
    d_residual, d_vectors = backend(total).norm_backward(*tensors, p, d_x)
    return d_x, d_residual, d_vectors


@_norm_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    (total, mean), (x_rows, x_dtype) = arguments[3:5], arguments[-2:]
    width = total.shape[1]
    return total.new_empty(x_rows, width, dtype=x_dtype), torch.empty_like(total), mean.new_empty(4, width)


def _keep_results(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, _, _, _, weight, _, p, _, _, ctx.want_out, _ = inputs
    ctx.save_for_backward(*output[2:], weight)
    ctx.settings, ctx.given = (p, x.shape[0], x.dtype), [vector is not None for vector in inputs[2:6]]
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    d_x, d_residual, d_vectors = _norm_backward(
        d_out if ctx.want_out else None, *upstream[:2], *ctx.saved_tensors, *ctx.settings
    )
    vectors = (x if given else None for x, given in zip(d_vectors, ctx.given, strict=True))
    return d_x, d_residual, *vectors, *[None] * 5


_norm.register_autograd(_backward, setup_context=_keep_results)
