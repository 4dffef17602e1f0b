"""Lays short sentences side by side in the rows of a padded batch, for stock layers with relative positions.

Those give a sentence the same states wherever it stands in a row, so masks alone can keep sentences apart.
"""

import itertools
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cfe_core.hf.unpad import host_mask, up_to_the_last
from cfe_core.packed import IGNORE
from cfe_core.packing import pack


class SharedRows(NamedTuple):
    """For each slot of the new rows, the flat place in the padded batch that it comes from, or −1."""

    source: Tensor  # [rows, slots]
    target: Tensor
    widths: tuple[int, int]  # of the padded batch's sides

    def inputs(self, given: dict[str, Any], dtype: torch.dtype) -> tuple[Tensor, dict[str, Tensor]]:
        """The encoder's mask, and the model's inputs, whose `attention_mask` is that of cross-attention."""
        source, target = self.source // self.widths[0], self.target // self.widths[1]
        causal = target.new_full((target.shape[1],) * 2, -math.inf, dtype=dtype).triu(1)
        return _mask(source, source, dtype), {
            "input_ids": given["input_ids"].take(self.source),
            "attention_mask": _mask(target, source, dtype),
            "decoder_input_ids": given["decoder_input_ids"].take(self.target),
            "decoder_attention_mask": _mask(target, target, dtype) + causal,
        }

    def slots_of(self, places: Tensor) -> Tensor:
        """The flat slots that these flat places of the target went to."""
        origins, slots = self.target.flatten().sort()
        return slots[torch.searchsorted(origins, places)]


def share_rows(given: dict[str, Any], labels: Tensor) -> SharedRows | None:
    """For a batch on the CPU. None unless it gets smaller, and its masks hide only padding."""
    ids, masks = given["input_ids"], (given["attention_mask"], given["decoder_attention_mask"])
    if len(ids) < 2 or any(mask is not None and mask.dim() != 2 for mask in masks):
        return None
    source, target = host_mask("attention_mask", masks[0], ids), up_to_the_last(labels != IGNORE)
    in_one_piece = (source & ~F.pad(source, (1, -1))).sum(1) == 1
    hidden = target & ~host_mask("decoder_attention_mask", masks[1], labels)
    if not in_one_piece.all() or hidden.any() or not target.any():
        return None
    lengths = source.sum(1) + target.sum(1)
    rows = [list(row) for row in pack(lengths.numpy(), int(lengths.max()))]
    shared = SharedRows(_origins(source, rows), _origins(target, rows), (ids.shape[1], labels.shape[1]))
    return shared if shared.source.numel() + shared.target.numel() < ids.numel() + labels.numel() else None


def _origins(kept: Tensor, rows: list[list[int]]) -> Tensor:
    order, lengths = torch.tensor([*itertools.chain(*rows)], device="cpu"), kept.sum(1).tolist()
    places = torch.arange(kept.numel(), device="cpu").view(kept.shape)[order][kept[order]]
    by_row = places.split([sum(lengths[sentence] for sentence in row) for row in rows])
    return torch.nn.utils.rnn.pad_sequence(list(by_row), batch_first=True, padding_value=-1)


def _mask(queries: Tensor, keys: Tensor, dtype: torch.dtype) -> Tensor:
    """From each slot's sentence to [rows, 1, queries, keys]. Padding sees all, or it would give NaN."""
    queries = queries[:, None, :, None]
    apart = (queries != keys[:, None, None]) & (queries >= 0)
    return torch.zeros_like(apart, dtype=dtype).masked_fill_(apart, -math.inf)
