"""From a token store to packed batches of one shape, filled to a token count in random order."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfe_core.data.scores import Scores
from cfe_core.data.sentences import Sentences
from cfe_core.packed import IGNORE, PackedPairs, PackedText

_ROW_TILE = 16  # tensor cores sum over the tokens in multiples of this
_COARSE_TILE = 128  # few shapes, since libraries choose a kernel for each
_LOWEST_BOUND = 128  # on the length of a batch's sentences; each doubling of it is another shape


class Room(NamedTuple):
    """What a batch holds at most."""

    source: int  # tokens
    target: int
    pairs: int


@dataclass(frozen=True, eq=False)
class Batches:
    """Sentences need no padding, so lengths need no sorting and every batch is a fair sample.

    Only the end of a batch is padded, to the `room` that all share, so that a GPU can replay one graph.
    """

    source: Sentences
    target: Sentences
    batch_tokens: int  # on the side that has more; a pair that outgrows the room goes alone
    start_id: int
    scores: Scores | None = None  # given, the batches are CFE's
    sentence_hinge: bool = False
    one_shape: bool = True  # without it, a batch that is far from full gets less room

    @cached_property
    def room(self) -> Room:
        """The sides keep the corpus's proportions, so that both are about full when one is."""
        totals = int(self.source.offsets[-1]), int(self.target.offsets[-1])
        share = min(self.batch_tokens / max(totals), 1)
        source, target = (
            min(_ROW_TILE * math.ceil(x * share / _ROW_TILE), self.batch_tokens) for x in totals
        )
        # No more spare offsets than chance needs: attention judges the segments' length by their number.
        pairs = share * len(self.source)
        return Room(source, target, min(math.ceil(pairs + 3 * math.sqrt(pairs)), len(self.source)))

    @cached_property
    def longest(self) -> int:
        return int(max(self.source.lengths.max(), self.target.lengths.max()))

    def epoch(self, seed: tuple[int, ...] | None = None) -> list[np.ndarray]:
        """The pairs of each batch: every pair once, shuffled if there is a seed."""
        count = len(self.source)
        order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
        edges = [np.concatenate([[0], side.lengths[order].cumsum()]) for side in (self.source, self.target)]
        limits, cuts = list(zip([*edges, np.arange(count + 1)], self.room, strict=True)), [0]
        while (start := cuts[-1]) < count:
            fits = min(used.searchsorted(used[start] + room, "right") - 1 for used, room in limits)
            cuts.append(max(int(fits), start + 1))
        return np.split(order, cuts[1:-1])

    def labels_in(self, pairs: np.ndarray) -> int:
        return int(self.target.lengths[pairs].sum())

    def load(self, pairs: np.ndarray, device: torch.device) -> PackedPairs:
        real = np.stack([self.source.lengths[pairs], self.target.lengths[pairs]])
        needed = *real.sum(1).tolist(), len(pairs)
        room = Room(*map(_at_least, self.room, needed))
        if not self.one_shape:
            room = Room(*map(min, room, (_COARSE_TILE * math.ceil(x / _COARSE_TILE) for x in needed)))
        bound = min(_at_least(_LOWEST_BOUND, real.max()), self.longest)

        def send(array: np.ndarray, rows: int = room.target, padding: int = 0) -> Tensor:
            padded = np.full(rows, padding, np.float32 if array.dtype.kind == "f" else np.int64)
            padded[: len(array)] = array
            return torch.from_numpy(padded).to(device, non_blocking=True)

        def text(ids: np.ndarray, positions: np.ndarray, rows: int) -> PackedText:
            return PackedText(send(ids, rows), send(positions, rows), self.longest)

        source_index, source_positions = _locate(self.source, pairs)
        index, positions = _locate(self.target, pairs)
        labels, first = self.target.tokens[index], positions == 0
        teacher_nll = groups = None
        if self.scores is not None:
            teacher_nll = send(self.scores.nll[index])
            if self.sentence_hinge:
                groups = send(first.cumsum())
            elif self.scores.starts is not None:
                groups = send(self.scores.starts[index].cumsum())
        return PackedPairs.of(
            text(self.source.tokens[source_index], source_positions, room.source),
            text(np.where(first, self.start_id, np.roll(labels, 1)), positions, room.target),
            *(send(labels, padding=IGNORE), teacher_nll, groups),
            torch.from_numpy(_filled(real, room, bound)),
            (bound, bound),
        )


def _at_least(usual: int, needed: int) -> int:
    return usual if needed <= usual else 1 << int(needed - 1).bit_length()


def _filled(real: np.ndarray, room: Room, bound: int) -> np.ndarray:
    """The pairs' lengths, then sourceless sentences over the target's padding, then empty ones.

    That padding lies between CFE's two passes, where offsets cannot skip it.
    """
    lengths = np.zeros((2, room.pairs + math.ceil(room.target / bound)), np.int64)
    lengths[:, : real.shape[1]] = real
    fillers = lengths[1, real.shape[1] :]
    fillers[:] = (room.target - real[1].sum() - bound * np.arange(len(fillers))).clip(0, bound)
    return lengths


def _locate(side: Sentences, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's place in the store, and in its sentence."""
    lengths = side.lengths[pairs]
    positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return np.repeat(side.offsets[pairs], lengths) + positions, positions
