"""Residual, dropout and LayerNorm, with a constant for the rows that x lacks."""

import torch
from torch import Tensor

from cfe_kernels.portable.dropout import Masks, keep_scale
from cfe_kernels.precision import wide


def norm_forward(
    x: Tensor,
    residual: Tensor,
    constant: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    p: float,
    seed: Tensor | None,
    eps: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """total = residual + dropout([x; constant, ...]) and out = LayerNorm(total).

    x: [n, width]; residual: [rows ≥ n, width]; constant, weight, bias: [width]; all contiguous.
    Returns out and total, in the wider type of x and residual; each row's mean and 1/σ; and the
    uint8 dropout mask, which has no rows without a seed.
    """
    dtype = torch.promote_types(x.dtype, residual.dtype)
    total = torch.empty_like(residual, dtype=wide(dtype))
    total[: len(x)] = x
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
    return out.to(dtype), total.to(dtype), mean[:, 0], rstd[:, 0], keep


def norm_backward(
    d_out: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    mean: Tensor,
    rstd: Tensor,
    keep: Tensor,
    weight: Tensor,
    p: float,
    d_x: Tensor,
) -> tuple[Tensor, Tensor]:
    """Fills d_x, and returns d_residual and [d_weight, d_bias, d_constant] as one wide tensor."""
    dtype, n = mean.dtype, len(d_x)
    weight = weight.to(dtype)
    d_sum, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward(
        d_out.to(dtype), total.to(dtype), weight.shape, mean, rstd, weight, weight, [True] * 3
    )
    if d_total is not None:
        d_sum += d_total
    d_dropped = keep.to(dtype).mul_(d_sum).mul_(keep_scale(p)) if p else d_sum
    d_x.copy_(d_dropped[:n])
    return d_sum.to(total.dtype), torch.stack([d_weight, d_bias, d_dropped[n:].sum(0)])
