"""Dropout from a seed in device memory, so that a replayed graph draws anew.

One Philox call gives eight elements 16 bits each.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from cfe_kernels.portable.dropout import drop_threshold, keep_scale

_BLOCK = 2048


@triton.jit
def keep_mask(seed: tl.tensor, block: tl.tensor, threshold: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[SIZE] booleans, True to keep: the draws numbered from block·SIZE on."""
    counters = block.to(tl.int64) * (SIZE // 8) + tl.arange(0, SIZE // 8)
    a, b, c, d = tl.randint4x(tl.load(seed), counters)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    bits = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
    return tl.reshape(bits, [SIZE]) >= threshold


@triton.jit(do_not_specialize=["threshold"])
def _dropout(
    x: tl.tensor,
    out: tl.tensor,
    seed: tl.tensor,
    size: int,
    threshold: int,
    scale: float,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + index, mask=index < size).to(tl.float32)
    keep = keep_mask(seed, tl.program_id(0), threshold, BLOCK)
    tl.store(out + index, tl.where(keep, values * scale, 0.0), mask=index < size)


def dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    out = torch.empty_like(x)
    with torch.cuda.device_of(x):
        _dropout[(triton.cdiv(x.numel(), _BLOCK),)](
            x, out, seed, x.numel(), drop_threshold(p), keep_scale(p), _BLOCK, num_warps=8
        )
    return out
