"""Embeddings whose gradient costs the CPU little.

A look-up's gradient is a table of zeros with a few rows filled in, and the page faults of making it slow a
small step. Here the look-ups give sparse gradients, which go into one table on huge pages.
Autograd cannot be left to add them to a tied head's gradient, since it would copy that for each.
"""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from cfe_core.hf.plain import is_plain
from cfe_kernels import backend
from cfe_kernels.portable.memory import large_empty

_SMALLEST = 4 << 20  # bytes; the allocator has a smaller table at hand


def step_tables(*tables: Any) -> list[nn.Embedding | None]:
    """A stand-in for each table, for one forward pass, or None where the table itself must be called."""
    if torch.compiler.is_compiling():
        return [None for _ in tables]
    alias = functools.cache(_DenseGradient.apply)

    def stand_in(table: nn.Embedding) -> nn.Embedding:
        twin = copy.copy(table)
        twin.sparse, twin._parameters = True, {"weight": alias(table.weight)}
        return twin

    return [stand_in(table) if _gains(table) else None for table in tables]


def _gains(table: Any) -> bool:
    plain = isinstance(table, nn.Embedding) and is_plain(table, type(table))
    if not plain or table.sparse or table.max_norm is not None:  # which writes to the weight, as no alias may
        return False
    if table.weight.dtype == torch.float16:  # in which torch cannot add two sparse gradients
        return False
    return table.weight.nbytes >= _SMALLEST and backend(table.weight).on_host(table.weight)


class _DenseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, sparse: Tensor) -> Tensor:
        return large_empty(sparse.shape, sparse.dtype, sparse.device).zero_().add_(sparse)
