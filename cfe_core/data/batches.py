"""From a token store to packed batches, filled to a token count in random order."""

from dataclasses import dataclass

import numpy as np
import torch

from cfe_core.data.store import Scores, Sentences
from cfe_core.packed import PackedPairs, PackedText


@dataclass(frozen=True, eq=False)
class Batches:
    """Packed batches have no padding, so lengths need no sorting and every batch is a fair sample."""

    source: Sentences
    target: Sentences
    batch_tokens: int  # on either side; a pair that is longer goes alone
    start_id: int
    scores: Scores | None = None  # given, the batches are CFE's
    sentence_hinge: bool = False

    def epoch(self, seed: tuple[int, ...] | None = None) -> list[np.ndarray]:
        """The pairs of each batch: every pair once, shuffled if there is a seed."""
        count = len(self.source)
        order = np.arange(count) if seed is None else np.random.default_rng(seed).permutation(count)
        edges = [np.concatenate([[0], side.lengths[order].cumsum()]) for side in (self.source, self.target)]
        cuts = [0]
        while (start := cuts[-1]) < count:
            fits = min(side.searchsorted(side[start] + self.batch_tokens, "right") - 1 for side in edges)
            cuts.append(max(int(fits), start + 1))
        return np.split(order, cuts[1:-1])

    def labels_in(self, pairs: np.ndarray) -> int:
        return int(self.target.lengths[pairs].sum())

    def load(self, pairs: np.ndarray, device: torch.device) -> PackedPairs:
        def send(array: np.ndarray, dtype: torch.dtype = torch.int64) -> torch.Tensor:
            return torch.from_numpy(array).to(dtype).to(device, non_blocking=True)

        def text(ids: np.ndarray, positions: np.ndarray, side: Sentences) -> PackedText:
            lengths = side.lengths[pairs]
            return PackedText(send(ids), send(positions), int(lengths.max()), torch.from_numpy(lengths))

        source_index, source_positions = _locate(self.source, pairs)
        index, positions = _locate(self.target, pairs)
        labels, first = self.target.tokens[index], positions == 0
        teacher_nll = groups = None
        if self.scores is not None:
            teacher_nll = send(self.scores.nll[index], torch.float32)
            if self.sentence_hinge:
                groups = send(first.cumsum())
            elif self.scores.starts is not None:
                groups = send(self.scores.starts[index].cumsum())
        return PackedPairs.of(
            text(self.source.tokens[source_index], source_positions, self.source),
            text(np.where(first, self.start_id, np.roll(labels, 1)), positions, self.target),
            send(labels),
            teacher_nll,
            groups,
        )


def _locate(side: Sentences, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each token's place in the store, and in its sentence."""
    lengths = side.lengths[pairs]
    positions = np.arange(lengths.sum()) - np.repeat(lengths.cumsum() - lengths, lengths)
    return np.repeat(side.offsets[pairs], lengths) + positions, positions
