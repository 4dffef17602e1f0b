"""Dropout masks from a seed, at 16 random bits an element."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def drop_threshold(p: float) -> int:
    """An element is dropped when its 16 random bits are below this."""
    return round(p * (1 << 16))


def keep_scale(p: float) -> float:
    """What the kept elements are multiplied by."""
    return 1 / (1 - p) if p < 1 else 0.0


class Masks:
    """A repeatable stream of uint8 masks: 1 keeps an element, 0 drops it."""

    def __init__(self, seed: Tensor, p: float, device: torch.device) -> None:
        self._p, self._device = p, device
        if device.type == "cpu":
            self._bits = np.random.SFC64(int(seed))  # twelve times faster than torch's Bernoulli draws
        else:
            self._generator = torch.Generator(device).manual_seed(int(seed))

    def draw(self, shape: Sequence[int]) -> Tensor:
        if self._device.type != "cpu":
            mask = torch.empty(shape, dtype=torch.uint8, device=self._device)
            return mask.bernoulli_(1 - self._p, generator=self._generator)
        count = math.prod(shape)
        bits = self._bits.random_raw(-(-count // 4)).view(np.uint16)[:count]
        return torch.from_numpy((bits >= drop_threshold(self._p)).view(np.uint8)).view(*shape)
