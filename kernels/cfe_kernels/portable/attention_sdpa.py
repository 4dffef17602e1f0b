"""Attention on the CPU through the kernel behind SDPA, which reads a segment where it lies.

Every segment has queries and keys, and as many of each under a causal mask, which SDPA aligns top-left.
There is no dropout, and the scale is positive, since the kernel masks before it scales.
"""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from cfe_kernels.portable.attention_layout import TILE

Lengths = tuple[list[int], list[int]]  # of each segment's queries, and of its keys

_FEW_16_BIT, _FEW = 8, 24  # segments that cost less in turn than the buckets do to set up
_ELEMENTS_A_THREAD = 1 << 13  # of the queries: gathering so many costs as much as a segment's call

_forward = torch._scaled_dot_product_flash_attention_for_cpu
_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def is_faster(lengths: Lengths, q: Tensor, heads: int) -> bool:
    """Whether this beats batched products over gathered buckets."""
    count = len(lengths[0])
    if count <= _FEW_16_BIT or min(map(min, lengths)) > TILE:
        return True
    if q.itemsize == 2:  # on sentences, its 16-bit products are several times slower than batched ones
        return False
    repaid = q.shape[0] * heads * q.shape[2] // (_ELEMENTS_A_THREAD * torch.get_num_threads())
    return count <= _FEW + repaid or are_equal(lengths)


def are_equal(lengths: Lengths) -> bool:
    return len(set(lengths[0])) == len(set(lengths[1])) == 1


def _batch(x: Tensor, segments: int) -> Tensor:
    """[segments, heads, their rows, head_dim]"""
    x = x if x.stride(2) == 1 else x.contiguous()
    return (x.unsqueeze(0) if segments == 1 else x.unflatten(0, (segments, -1))).transpose(1, 2)


def _pieces(tensors: Sequence[Tensor], lengths: Sequence[list[int]]) -> Iterator[tuple[Tensor, ...]]:
    """For each segment, its view of each tensor. Rows after the last segment are left out."""
    views = []
    for x, own in zip(tensors, lengths, strict=True):
        used = sum(own)
        views.append(_batch(x if x.shape[0] == used else x[:used], 1).split_with_sizes(own, 2))
    return zip(*views, strict=True)


def as_a_batch(qkv: Sequence[Tensor], segments: int, causal: bool, scale: float) -> Tensor:
    """For equal segments that cover all rows. Autograd records this."""
    q, k, v = (_batch(x, segments) for x in qkv)
    return _forward(q, k, v, 0.0, causal, scale=scale)[0].transpose(1, 2).flatten(0, 1).contiguous()


def forward(qkv: Sequence[Tensor], out: Tensor, lengths: Lengths, causal: bool, scale: float) -> list[Tensor]:
    """Writes the segments' rows of `out`, and returns each one's log-sum-exps, [1, heads, queries]."""
    (queries, keys), sums = lengths, []
    for q, k, v, room in _pieces((*qkv, out), (queries, keys, keys, queries)):
        mixed, lse = _forward(q, k, v, 0.0, causal, scale=scale)
        room.copy_(mixed)
        sums.append(lse)
    return sums


def backward(
    qkv: Sequence[Tensor],
    out: Tensor,
    sums: Sequence[Tensor],
    d_out: Tensor,
    d_qkv: Sequence[Tensor],
    lengths: Lengths,
    causal: bool,
    scale: float,
) -> None:
    """Writes the segments' rows of `d_qkv`."""
    queries, keys = lengths
    inputs = _pieces((d_out, *qkv, out), (queries, queries, keys, keys, queries))
    for segment, lse, rooms in zip(inputs, sums, _pieces(d_qkv, (queries, keys, keys)), strict=True):
        torch._foreach_copy_(rooms, _backward(*segment, lse, 0.0, causal, scale=scale))
