"""What the loop is fed: laps of batches, each named by a cheap descriptor until it is loaded.

A lap is an epoch of an encoder-decoder's pairs, or a stage of a causal model's schedule.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch

from cfe_core.data.batches import Batches
from cfe_core.train.recipe import Recipe


class Loader(Protocol):
    def labels_in(self, batch: Any, /) -> int: ...

    def load(self, batch: Any, device: torch.device, /) -> Any: ...


class HeldOut(Loader, Protocol):
    def epoch(self) -> Sequence[Any]:
        """Every batch, the same each time."""


class Feed(Loader, Protocol):
    laps: int  # 0: no end
    steps: int  # in all the laps, perhaps estimated

    def take(self, lap: int, done: int) -> tuple[list[Any], bool]:
        """The step that follows `done` batches of a lap, and whether it ends the lap. A pure function."""

    def place(self, lap: int) -> dict[str, Any]:
        """The lap, for the log."""


class Epochs:
    """All the pairs, again and again. An epoch's last step may have fewer batches."""

    def __init__(self, batches: Batches, recipe: Recipe) -> None:
        self._batches, self._accumulate = batches, recipe.accumulate
        self._epoch = lru_cache(1)(lambda lap: batches.epoch((recipe.seed, lap)))
        self.laps = recipe.max_epochs
        self.steps = self.laps and self.laps * -(-len(self._epoch(0)) // recipe.accumulate)

    def take(self, lap: int, done: int) -> tuple[list[np.ndarray], bool]:
        epoch, stop = self._epoch(lap), done + self._accumulate
        return epoch[done:stop], stop >= len(epoch)

    def place(self, lap: int) -> dict[str, Any]:
        return {"epoch": lap + 1}

    def labels_in(self, batch: np.ndarray) -> int:
        return self._batches.labels_in(batch)

    def load(self, batch: np.ndarray, device: torch.device) -> Any:
        return self._batches.load(batch, device)
