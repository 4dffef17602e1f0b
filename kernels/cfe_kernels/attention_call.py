"""The arguments of attention, as every back end takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


def split_heads(joined: Sequence[Tensor], heads: int) -> tuple[Tensor, ...]:
    """Views of q, which has that many heads, k and v, in [q, k, v], [q, kv] or [qkv]."""
    if len(joined) == 1:
        key_heads = (joined[0].shape[1] - heads) // 2
        return joined[0].split_with_sizes([heads, key_heads, key_heads], 1)
    return (joined[0], *joined[1].chunk(2, 1)) if len(joined) == 2 else tuple(joined)


class AttentionCall(NamedTuple):
    """`projections` is [q, k, v], [q, kv] or [qkv], each [rows, heads, head_dim] and joined along the heads.

    Gradients come back joined in the same way, so a fused product gets its own without a copy.
    """

    projections: list[Tensor]
    layout: list[Tensor]  # from `attention_layout`
    seed: Tensor | None  # None without dropout
    heads: int  # of q
    longest_q: int
    longest_k: int
    causal: bool
    scale: float
    p: float

    def split(self, joined: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """Views of q, k and v, in tensors that are shaped like `projections`."""
        return split_heads(joined, self.heads)

    def join(self, parts: Sequence[Tensor]) -> list[Tensor]:
        """The reverse of `split`, for a library that gives the three gradients apart."""
        apart = len(self.projections) - 1
        return list(parts) if apart == 2 else [*parts[:apart], torch.cat(list(parts[apart:]), 1)]

    def longest(self) -> tuple[int, int]:
        """The bounds on the queries and the keys of a segment, which may be loose, cut to the rows."""
        return min(self.longest_q, len(self.projections[0])), min(self.longest_k, len(self.projections[-1]))

    def no_draws(self) -> Tensor:
        """In place of a library's random state, for a kernel whose masks follow from the seed."""
        return self.projections[0].new_zeros(2 if self.p else 0, dtype=torch.int64)
