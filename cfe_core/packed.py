"""Sentence pairs laid end to end: what the packed forward reads."""

from dataclasses import dataclass

import torch
from torch import Tensor

from cfe_core.ops.attention import Segments

IGNORE = -100


@dataclass(frozen=True)
class PackedText:
    """One side's inputs."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sentence; −1 is a token without a position
    span: int  # more than any position
    lengths: Tensor  # [sentences], on the CPU


@dataclass(frozen=True)
class PackedPairs:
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
        teacher_nll: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> "PackedPairs":
        device = labels.device
        stacked = decoder.lengths if teacher_nll is None else torch.cat([decoder.lengths] * 2)
        return PackedPairs(
            source,
            decoder,
            labels,
            teacher_nll,
            groups,
            Segments.of(source.lengths, source.lengths, False, device),
            Segments.of(stacked, stacked, True, device),
            Segments.of(decoder.lengths, source.lengths, False, device),
        )
