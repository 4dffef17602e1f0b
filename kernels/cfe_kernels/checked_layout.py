"""Attention's layout on a GPU: offsets that are safe to follow, since a kernel has checked them.

The layout is `edges` [2, segments + 2] and `fill` [1]. `edges` holds the offsets of the queries and of the
keys, and then the row counts: the rows past the last offset form one more segment, the *tail*, whose results
are all `fill`. That is 0. If any offset is bad, every segment is empty, every row is in the tail, and `fill`
is NaN.
"""

import torch
from torch import Tensor

from cfe_kernels.attention_call import AttentionCall

_MOST_SEGMENTS = 65_535  # the libraries put them on one of the grid's short axes


def has_static_layout() -> bool:
    return True


def allocate(offsets: Tensor) -> tuple[Tensor, Tensor]:
    """`edges` and `fill`, unwritten."""
    edges = offsets.new_empty(2, len(offsets) + 1, dtype=torch.int32)
    return edges, edges.new_empty(1, dtype=torch.float32)


def segments(call: AttentionCall) -> int:
    """Without the tail."""
    return call.layout[0].shape[1] - 2


def offsets(call: AttentionCall) -> tuple[Tensor, ...]:
    """Those of the queries and of the keys, as a library takes them."""
    return call.layout[0][:, :-1].unbind()


def is_for_a_library(call: AttentionCall, mean: int, longest: int) -> bool:
    """Whether the call's mean segment or its longest passes that length, and a library can hold them all."""
    if not 0 < segments(call) <= _MOST_SEGMENTS:
        return False
    bound, rows = min(call.longest()), min(map(len, call.projections))
    return bound > longest or min(bound, rows // segments(call)) > mean
