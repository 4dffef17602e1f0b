"""Sentences laid end to end: what the packed forwards read."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cfe_core.ops.attention import Segments

IGNORE = -100


def _offsets(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


class PackedText(NamedTuple):
    """One side's inputs."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sentence; −1 is a token without a position
    span: int  # more than any position


class PackedPairs(NamedTuple):
    source: PackedText
    decoder: PackedText
    labels: Tensor  # [decoder tokens], as are the next two
    teacher_nll: Tensor | None  # given, the decoder runs CFE's two passes
    groups: Tensor | None  # no run of equal ids crosses from one sentence to the next
    source_attention: Segments
    decoder_attention: Segments  # over both passes, the second stacked below the first
    cross_attention: Segments

    @staticmethod
    def of(
        source: PackedText,
        decoder: PackedText,
        labels: Tensor,
        teacher_nll: Tensor | None,
        groups: Tensor | None,
        lengths: Tensor,
        longest: tuple[int, int],
        dtype: torch.dtype = torch.float32,
    ) -> "PackedPairs":
        """`lengths` is [2, sentences] on the CPU, and `longest` bounds it: for the sources, then the targets.

        The sentences cover all of the decoder's rows. Rows of the source may be left over.
        """
        like, passes = labels.new_empty(0, dtype=dtype), 1 if teacher_nll is None else 2
        sources, targets = (
            (lengths[side], len(text.ids), longest[side]) for side, text in enumerate((source, decoder))
        )
        stacked = lengths[1].repeat(passes), passes * len(labels), longest[1]

        def segments(
            queries: tuple[Tensor, int, int], keys: tuple[Tensor, int, int], causal: bool
        ) -> Segments:
            (lengths_q, rows_q, longest_q), (lengths_k, rows_k, longest_k) = queries, keys
            offsets = _offsets(lengths_q), _offsets(lengths_k)
            return Segments.of(offsets, (rows_q, rows_k), (longest_q, longest_k), causal, like)

        return PackedPairs(
            *(source, decoder, labels, teacher_nll, groups),
            segments(sources, sources, causal=False),
            segments(stacked, stacked, causal=True),
            segments(targets, sources, causal=False),
        )


class PackedRows(NamedTuple):
    """A causal model's batch: its rows as one sequence of segments, none of which sees another."""

    text: PackedText
    predicting: Tensor  # [targets]: the tokens that get logits
    labels: Tensor  # [targets]: what each of those must predict
    attention: Segments

    @staticmethod
    def of(
        ids: Tensor,
        labels: Tensor,
        lengths: Tensor,
        device: torch.device,
        positions: Tensor | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> "PackedRows":
        """From [tokens] ids and labels, and the segments' lengths. All but the ids are on the CPU.

        A label stands at its own token, as in `transformers`, or is `IGNORE`. A segment's first token is
        never predicted. Positions restart in each segment unless they are given. Tokens past the last
        segment are padding.
        """
        offsets, tokens = _offsets(lengths), len(ids)
        used, longest = int(offsets[-1]), max(lengths.tolist(), default=0)
        starts = offsets[:-1].repeat_interleave(lengths)
        places = F.pad(torch.arange(used, device="cpu") - starts, (0, tokens - used))
        predicted = ((labels != IGNORE) & (places > 0)).nonzero()[:, 0]
        positions = places if positions is None else positions
        span = int(positions.max()) + 1 if tokens else 0
        ids, positions, predicting, labels = (
            x.to(device, non_blocking=True) for x in (ids, positions, predicted - 1, labels[predicted])
        )
        like = ids.new_empty(0, dtype=dtype)
        attention = Segments.of((offsets, offsets), (tokens, tokens), (longest, longest), True, like)
        return PackedRows(PackedText(ids, positions, span), predicting, labels, attention)
