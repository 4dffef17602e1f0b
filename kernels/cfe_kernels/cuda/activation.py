"""Launchers of `csrc/activation.cu`."""

import torch
from torch import Tensor

from cfe_kernels import cards
from cfe_kernels.cuda.launch import dropout, launch, native

_COLUMNS, _RESIDENT = 256, 4  # of a block, and the blocks that a multiprocessor runs at once


def _launch(
    d_out: Tensor | None, x: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    (rows, width), out = x.shape, torch.empty_like(x)
    # Rounded down: a few blocks left over for a second wave would double the time.
    resident = cards.profile(x.device).multiprocessors * _RESIDENT // max(-(-width // _COLUMNS), 1)
    blocks = min(rows, max(resident, 1))
    partial_sums = x.new_empty(0 if d_out is None else blocks, width, dtype=torch.float32)
    launch(
        "activate",
        x,
        x=x,
        d_out=d_out,
        out=out,
        partial_sums=partial_sums,
        dropout=dropout(p, seed),
        kind=native.Activation[kind],
        blocks=blocks,
        rows=rows,
        width=width,
    )
    return out, partial_sums


def activate(x: Tensor, kind: str, p: float, seed: Tensor | None) -> Tensor:
    return _launch(None, x, kind, p, seed)[0]


def activate_backward(
    d_out: Tensor, x: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    d_x, partial_sums = _launch(d_out, x, kind, p, seed)
    return d_x, partial_sums.sum(0)
