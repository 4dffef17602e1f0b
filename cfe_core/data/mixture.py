"""Rows of several corpora, spread evenly over a run of batches."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from cfe_core.data.rows import Rows
from cfe_core.packed import IGNORE, PackedRows

Draw = tuple[tuple[Rows, range], ...]  # which rows of which corpora


@dataclass(frozen=True, eq=False)
class Mixture:
    """Each row of `draw` is in one of the `batches`, and after any batch each corpus is equally far along."""

    draw: Draw
    batches: int

    def batch(self, index: int) -> Draw:
        """Costs a few integer operations, whatever the index."""
        spans = zip(self.draw, self._used(index), self._used(index + 1), strict=True)
        return tuple((rows, numbers[start:stop]) for (rows, numbers), start, stop in spans)

    def epoch(self) -> Sequence[Draw]:
        return [self.batch(index) for index in range(self.batches)]

    def _used(self, batches: int) -> list[int]:
        """Each corpus's rows in the first batches. It takes its part of what those before it have left."""
        left = sum(len(numbers) for _, numbers in self.draw)
        wanted, used = batches * left // self.batches, []
        for _, numbers in self.draw:
            used.append(wanted * len(numbers) // max(left, 1))
            wanted, left = wanted - used[-1], left - len(numbers)
        return used


def labels_in(batch: Draw) -> int:
    return sum(rows.labels_in(number) for rows, numbers in batch for number in numbers)


def packed(batch: Draw, device: torch.device, padded_to: int = 0) -> PackedRows:
    """With `padded_to` tokens at least."""
    pieces, segments = [], []
    for rows, numbers in batch:
        for row in map(rows.pieces, numbers):
            pieces += row
            lengths = [len(piece.ids) for piece in row]
            segments += lengths if rows.isolated else [sum(lengths)]
    ids = np.concatenate([piece.ids for piece in pieces], dtype=np.int64)
    labels, start = ids.copy(), 0
    for piece in pieces:
        labels[start : start + piece.given] = IGNORE
        start += len(piece.ids)
    padding = 0, max(padded_to - len(ids), 0)
    padded_ids, padded_labels = (torch.from_numpy(np.pad(x, padding)) for x in (ids, labels))
    return PackedRows.of(padded_ids, padded_labels, torch.tensor(segments), device)
