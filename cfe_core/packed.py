"""Sentence pairs laid end to end: what the packed forward reads."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cfe_core.ops.attention import Segments

IGNORE = -100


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
            both, rows, bounds = zip(queries, keys, strict=True)
            offsets_q, offsets_k = (F.pad(x.cumsum(0), (1, 0)) for x in both)
            return Segments.of((offsets_q, offsets_k), rows, bounds, causal, like)

        return PackedPairs(
            *(source, decoder, labels, teacher_nll, groups),
            segments(sources, sources, causal=False),
            segments(stacked, stacked, causal=True),
            segments(targets, sources, causal=False),
        )
