"""Tile choices by architecture. Nothing is autotuned, so a user's first step is as fast as the rest."""

import functools
from typing import NamedTuple

import torch


class Tiles(NamedTuple):
    product: tuple[int, int, int]  # rows, vocabulary columns and width of a tile of `exp_product`
    product_warps: int
    product_stages: int
    widest_epilogue: int  # past this width, cuBLAS and the row kernel beat `exp_product`
    row_block: int  # logits that the row kernel holds at once
    row_warps: int
    norm_elements: int  # elements in a tile of the norm, unless one row is longer
    measured: bool  # False: derived from the card's limits and the compiler's report


# Two product tiles fit on a multiprocessor, so that one's exponentials overlap the other's products.
TILES = {
    80: Tiles((128, 128, 32), 4, 4, 1024, 4096, 8, 2048, measured=False),
    90: Tiles((128, 128, 64), 8, 3, 1024, 4096, 8, 2048, measured=False),
}


class Card(NamedTuple):
    tiles: Tiles
    multiprocessors: int


@functools.cache
def card(device: torch.device) -> Card:
    """Cards without a row of their own take sm_80's, which needs the least shared memory."""
    if device.type != "cuda":
        return Card(TILES[80], 1)  # the interpreter
    properties = torch.cuda.get_device_properties(device)
    tiles = TILES.get(10 * properties.major + properties.minor, TILES[80])
    return Card(tiles, properties.multi_processor_count)
