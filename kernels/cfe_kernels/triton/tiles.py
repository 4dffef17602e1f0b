"""Tile choices by architecture. Nothing is autotuned, so a user's first step is as fast as the rest."""

from typing import NamedTuple

import torch

from cfe_kernels import cards


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    warps: int
    registers: int = 255  # for each thread; fewer let more programs share a multiprocessor
    stages: int = 1  # a sentence's loops are too short to fill a pipeline


class Tiles(NamedTuple):
    product: tuple[int, int, int]  # rows, vocabulary columns and width of a tile of `exp_product`
    product_warps: int
    product_stages: int
    widest_epilogue: int  # past this width, cuBLAS and the row kernel beat `exp_product`
    row_block: int  # logits that the row kernel holds at once
    row_warps: int
    norm_elements: int  # elements in a tile of the norm, unless one row is longer
    # Forward and backward, for 16-bit types, by the widest head that they serve.
    attention: dict[int, tuple[AttentionTile, AttentionTile]]
    flash_mean: int  # FlashAttention takes a call whose mean segment is longer than this,
    flash_longest: int  # or whose longest is longer than this
    measured: bool  # False: derived from the card's limits and the compiler's report


_SENTENCES = {
    16: (AttentionTile(32, 32, 2, 128), AttentionTile(32, 32, 2, 168)),
    64: (AttentionTile(32, 32, 4, 128), AttentionTile(16, 64, 4, 168)),
    128: (AttentionTile(16, 32, 4, 168), AttentionTile(16, 32, 4)),
    256: (AttentionTile(16, 32, 8), AttentionTile(16, 32, 8)),
}
# float32 products run without tensor cores, from registers, which only the smallest tiles do not overflow.
_FLOAT32 = {
    64: (AttentionTile(16, 16, 4, 168),) * 2,
    128: (AttentionTile(16, 16, 8),) * 2,
    256: (AttentionTile(16, 16, 16, 128),) * 2,
}

# Two product tiles fit on a multiprocessor, so that one's exponentials overlap the other's products.
TILES = {
    80: Tiles((128, 128, 32), 4, 4, 1024, 4096, 8, 2048, _SENTENCES, 128, 1024, measured=False),
    90: Tiles((128, 128, 64), 8, 3, 1024, 4096, 8, 2048, _SENTENCES, 128, 1024, measured=False),
}


def for_card(device: torch.device) -> Tiles:
    """Cards without a row of their own take sm_80's, which needs the least shared memory."""
    return TILES.get(cards.profile(device).architecture, TILES[80])


def attention_tile(q: torch.Tensor, width: int, backward: bool) -> AttentionTile:
    choices = _FLOAT32 if q.dtype == torch.float32 else for_card(q.device).attention
    return choices[min(widest for widest in choices if widest >= width)][backward]
