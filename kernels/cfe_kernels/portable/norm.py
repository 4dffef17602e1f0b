"""Bias, dropout, residual and LayerNorm, with a constant for the rows that x lacks."""

import torch
from torch import Tensor

from cfe_kernels.portable.dropout import Masks, keep_scale
from cfe_kernels.precision import wide


def norm_forward(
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
    """total = residual + dropout([x + x_bias; constant, ...]) and out = LayerNorm(total).

    x: [n, width]; residual: [rows ≥ n, width]; the vectors: [width]; all contiguous. Returns
    - out, in the wider type of x and residual; it has no rows unless it is wanted;
    - operand, the first `operand_rows` of out in x's type, for the next product;
    - total, in out's type; each row's mean and 1/σ; and the uint8 dropout mask, with no rows without a seed.
    """
    dtype = torch.promote_types(x.dtype, residual.dtype)
    total = torch.empty_like(residual, dtype=wide(dtype))
    if x_bias is not None and x.dtype == total.dtype:
        torch.add(x, x_bias, out=total[: len(x)])
    else:
        total[: len(x)] = x  # a sum of two types would first make this very copy
        if x_bias is not None:
            total[: len(x)] += x_bias
    if constant is not None:
        total[len(x) :] = constant
    if seed is None:
        keep = torch.empty_like(residual[:0], dtype=torch.uint8)
        total += residual
    else:
        keep = Masks(seed, p, x.device).draw(total.shape)
        torch.addcmul(residual, total, keep, value=keep_scale(p), out=total)
    weight, bias = weight.to(total.dtype), bias.to(total.dtype)
    out, mean, rstd = torch.native_layer_norm(total, weight.shape, weight, bias, eps)
    operand = out[:operand_rows].to(x.dtype, copy=want_out)
    out = out.to(dtype) if want_out else torch.empty_like(out[:0], dtype=dtype)
    return out, operand, total.to(dtype), mean[:, 0], rstd[:, 0], keep


def norm_backward(
    d_out: Tensor | None,
    d_operand: Tensor | None,
    d_total: Tensor | None,
    total: Tensor,
    mean: Tensor,
    rstd: Tensor,
    keep: Tensor,
    weight: Tensor,
    p: float,
    d_x: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fills d_x, and returns d_residual and [d_x_bias, d_constant, d_weight, d_bias] as one wide tensor."""
    dtype, n = mean.dtype, len(d_x)
    weight = weight.to(dtype)
    if d_operand is None and d_out is not None:
        upstream = d_out.to(dtype)
    else:
        upstream, given = torch.empty_like(total, dtype=dtype), 0 if d_operand is None else len(d_operand)
        upstream[:given], upstream[given:] = 0 if d_operand is None else d_operand, 0
        if d_out is not None:
            upstream += d_out
    d_sum, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward(
        upstream, total.to(dtype), weight.shape, mean, rstd, weight, weight, [True] * 3
    )
    if d_total is not None:
        d_sum += d_total
    d_dropped = keep.to(dtype).mul_(d_sum) if p else d_sum
    d_vectors = torch.stack([d_dropped[:n].sum(0), d_dropped[n:].sum(0), d_weight, d_bias])
    if p:
        d_dropped[:n].mul_(keep_scale(p))
        d_vectors[:2].mul_(keep_scale(p))
    d_x.copy_(d_dropped[:n])
    return d_sum.to(total.dtype), d_vectors
