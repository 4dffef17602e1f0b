"""The CPU's short cut: segments that SDPA's kernel takes as they lie, with no layout and no gathering."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import refuse_double_backward
from cfe_kernels.attention_call import split_heads
from cfe_kernels.portable import attention_sdpa
from cfe_kernels.portable.attention_sdpa import Lengths


def lengths_in_place(
    offsets: tuple[Tensor, Tensor], rows: tuple[int, int], longest: tuple[int, int], causal: bool
) -> Lengths | None:
    """None if SDPA cannot take some segment, or if the offsets are bad, which the layout will report."""
    sides = []
    for edges, most_rows, most in zip(map(Tensor.tolist, offsets), rows, longest, strict=True):
        lengths = list(map(operator.sub, edges[1:], edges))
        if edges[0] != 0 or not 0 < edges[-1] <= most_rows or min(lengths) <= 0 or max(lengths) > most:
            return None
        sides.append(lengths)
    return None if causal and sides[0] != sides[1] else (sides[0], sides[1])


def attend_in_place(
    projections: Sequence[Tensor], heads: int, lengths: Lengths, causal: bool, scale: float
) -> Tensor:
    rows = projections[0].shape[0], projections[-1].shape[0]
    if attention_sdpa.are_equal(lengths) and rows == tuple(map(sum, lengths)):
        return attention_sdpa.as_a_batch(split_heads(projections, heads), len(lengths[0]), causal, scale)
    return _InTurn.apply(heads, lengths, causal, scale, *projections)


def _zero_the_rest(x: Tensor, lengths: list[int]) -> None:
    if (used := sum(lengths)) < x.shape[0]:
        x[used:] = 0


class _InTurn(torch.autograd.Function):
    """One node for all segments, whose gradients go straight to their places in the projections'."""

    @staticmethod
    def forward(
        ctx: Any, heads: int, lengths: Lengths, causal: bool, scale: float, *joined: Tensor
    ) -> Tensor:
        qkv = split_heads(joined, heads)
        out = qkv[0].new_empty(qkv[0].shape)
        _zero_the_rest(out, lengths[0])
        sums = attention_sdpa.forward(qkv, out, lengths, causal, scale)
        ctx.save_for_backward(out, *joined, *sums)
        ctx.settings = heads, lengths, causal, scale
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward()
        (heads, lengths, causal, scale), (out, *saved) = ctx.settings, ctx.saved_tensors
        joined, sums = saved[: -len(lengths[0])], saved[-len(lengths[0]) :]
        gradients = [x.new_empty(x.shape) for x in joined]
        qkv, d_qkv = split_heads(joined, heads), split_heads(gradients, heads)
        for x, own in zip(d_qkv, (*lengths, lengths[1]), strict=True):
            _zero_the_rest(x, own)
        attention_sdpa.backward(qkv, out, sums, d_out, d_qkv, lengths, causal, scale)
        return None, None, None, None, *gradients
