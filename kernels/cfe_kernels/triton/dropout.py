"""Dropout masks from a seed in device memory, so that a replayed graph draws anew."""

import triton
import triton.language as tl


@triton.jit
def keep_mask(
    seed: tl.tensor, row: tl.tensor, first: int, threshold: int, COLUMNS: tl.constexpr
) -> tl.tensor:
    """[rows, COLUMNS] booleans, True to keep, from column `first` on, which is a multiple of 8.

    Each int64 row has its own stream, so tiles of any size agree. A Philox call gives eight draws of 16 bits.
    """
    counters = (row[:, None] << 28) + (first // 8 + tl.arange(0, COLUMNS // 8))[None, :]
    a, b, c, d = tl.randint4x(tl.load(seed), counters)
    words = tl.join(tl.join(a, b), tl.join(c, d))
    bits = tl.join(words & 0xFFFF, words >> 16).to(tl.int32)
    return tl.reshape(bits, [row.shape[0], COLUMNS]) >= threshold
