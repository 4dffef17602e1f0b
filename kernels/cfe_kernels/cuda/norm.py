"""Launchers of `csrc/norm.cu`. A row too wide for a block's registers goes to the portable code."""

import torch
from torch import Tensor

from cfe_kernels import cards, portable
from cfe_kernels.cuda.launch import dropout, launch, native
from cfe_kernels.norm_results import norm_results
from cfe_kernels.portable.dropout import keep_scale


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
    rows, width = residual.shape
    if width > native.WIDEST_NORM:
        return portable.norm_forward(
            x, residual, x_bias, constant, weight, bias, p, seed, eps, want_out, operand_rows
        )
    out, operand, total, mean, rstd, keep = norm_results(x, residual, seed, want_out, operand_rows)
    launch(
        "norm_forward",
        residual,
        x=x,
        residual=residual,
        x_bias=x_bias,
        constant=constant,
        weight=weight,
        bias=bias,
        out=out,
        operand=operand,
        total=total,
        mean=mean,
        rstd=rstd,
        keep=keep,
        dropout=dropout(p, seed),
        rows=rows,
        x_rows=len(x),
        operand_rows=operand_rows,
        width=width,
        eps=eps,
    )
    return out, operand, total, mean, rstd, keep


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
    rows, width = total.shape
    if width > native.WIDEST_NORM:
        return portable.norm_backward(d_out, d_operand, d_total, total, mean, rstd, keep, weight, p, d_x)
    blocks = min(rows, 2 * cards.profile(total.device).multiprocessors)  # as many as run at once
    d_residual, partial_sums = torch.empty_like(total), mean.new_empty(blocks, 4, width)
    launch(
        "norm_backward",
        total,
        d_out=d_out,
        d_operand=d_operand,
        d_total=d_total,
        total=total,
        weight=weight,
        d_x=d_x,
        d_residual=d_residual,
        mean=mean,
        rstd=rstd,
        keep=keep,
        partial_sums=partial_sums,
        blocks=blocks,
        rows=rows,
        x_rows=len(d_x),
        operand_rows=0 if d_operand is None else len(d_operand),
        width=width,
        keep_scale=keep_scale(p),
    )
    return d_residual, partial_sums.sum(0)
