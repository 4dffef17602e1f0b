"""What the loop is fed: laps of batches, each named by a cheap descriptor until it is loaded.

A lap is an epoch of an encoder-decoder's pairs, or a stage of a causal model's schedule.
"""

from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch

from cfe_core.data.batches import Batches
from cfe_core.train.recipe import Recipe


class Loader(Protocol):
    def labels_in(self, batch: Any, /) -> int: ...

    def load(self, batch: Any, device: torch.device, /) -> Any: ...


class Feed(Loader, Protocol):
    laps: int  # 0: no end
    steps: int  # in all the laps, perhaps estimated

    def take(self, lap: int, done: int) -> tuple[list[Any], int]:
        """The next step's batches, and what is `done` of the lap after it: 0 at its end. A pure function.

        `done` must not count batches, whose size may change when a run resumes.
        """

    def place(self, lap: int) -> dict[str, Any]:
        """The lap, for the log."""

    def halved(self, lap: int) -> list[str]:
        """The settings that cut the lap's steps into smaller batches, if there are any."""


class Epochs:
    """All the pairs, again and again. An epoch's last step may have fewer batches."""

    def __init__(self, batches: Batches, recipe: Recipe) -> None:
        self._batches, self._recipe = batches, recipe
        self._epoch = lru_cache(1)(self._cut)
        self.laps = recipe.max_epochs
        self.steps = self.laps and self.laps * -(-len(self._epoch(0)[0]) // recipe.accumulate)

    def take(self, lap: int, done: int) -> tuple[list[np.ndarray], int]:
        epoch, ends = self._epoch(lap)
        first = int(ends.searchsorted(done, "right"))
        batches = epoch[first : first + self._recipe.accumulate]
        batches[0] = batches[0][done - ends[first] :]  # all of it, unless `batch_tokens` has changed
        return batches, int(ends[first + len(batches) - 1] % ends[-1])

    def _cut(self, lap: int) -> tuple[list[np.ndarray], np.ndarray]:
        epoch = self._batches.epoch((self._recipe.seed, lap))
        return epoch, np.cumsum([len(batch) for batch in epoch])

    def place(self, lap: int) -> dict[str, Any]:
        return {"epoch": lap + 1}

    def halved(self, lap: int) -> list[str]:
        tokens, count = self._recipe.batch_tokens // 2, 2 * self._recipe.accumulate
        return [f"batch_tokens={tokens}", f"accumulate={count}"] if 2 * tokens > self._batches.longest else []

    def labels_in(self, batch: np.ndarray) -> int:
        return self._batches.labels_in(batch)

    def load(self, batch: np.ndarray, device: torch.device) -> Any:
        return self._batches.load(batch, device)
