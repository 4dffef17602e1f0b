"""From a causal model's batch, padded or packed, to segments laid end to end."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfe_core.hf.plain import refuse_own_attention
from cfe_core.hf.unpad import dtype_of, has_neftune, host_mask
from cfe_core.ops.checks import check_tensor
from cfe_core.packed import IGNORE, PackedRows

# The inputs that say where the segments are. Collators give several that say the same.
LAYOUT = (
    *("attention_mask", "position_ids", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"),
    *("max_length_q", "max_length_k"),
)


class Rows(NamedTuple):
    """On the CPU."""

    index: Tensor  # type: ignore[assignment]  # [tokens]: the flat places of those that are not masked
    positions: Tensor  # [tokens]
    lengths: Tensor  # [segments]
    labels: Tensor  # [batch, length], without those that start a segment
    is_packed: bool  # some row holds several segments

    @torch.compiler.disable
    def packed(self, input_ids: Tensor, model: nn.Module) -> PackedRows:
        refuse_own_attention(model)
        check_tensor("input_ids", input_ids, self.labels.shape, integer=True)
        ids = input_ids.take(self.index.to(input_ids.device, non_blocking=True))
        labels = self.labels.take(self.index)
        return PackedRows.of(ids, labels, self.lengths, ids.device, self.positions, dtype_of(model))

    def with_noise(self, table: Any, input_ids: Tensor) -> Tensor | None:
        """The embeddings of a table that has NEFTune, whose noise depends on the padded batch's shape."""
        if not has_neftune(table):
            return None
        return table(input_ids).flatten(0, 1).index_select(0, self.index.to(input_ids.device))

    @torch.compiler.disable
    def first_keys(self, model: Any, device: torch.device) -> Tensor | None:
        """The first token that each sees through the model's sliding window. None if that hides nothing."""
        window = getattr(model.config, "sliding_window", None)
        if window is None or self.labels.shape[1] <= window:
            return None
        starts = (self.lengths.cumsum(0) - self.lengths).repeat_interleave(self.lengths)
        firsts = torch.searchsorted(self.index, self.index - window, right=True).maximum(starts)
        return None if torch.equal(firsts, starts) else firsts.to(device, non_blocking=True)

    def padded(self, values: Tensor) -> Tensor:
        """[tokens, width] values as [batch, length, width], with zeros at the padding."""
        if len(values) < self.labels.numel():
            zeros = values.new_zeros(self.labels.numel(), values.shape[1])
            values = zeros.index_copy(0, self.index.to(values.device, non_blocking=True), values)
        return values.unflatten(0, self.labels.shape)

    def ignores_an_end(self, input_ids: Tensor, ends: int | list[int]) -> bool:
        """Whether some segment's labels run up to its end token, and leave that out."""
        last, labels = self.index[self.lengths.cumsum(0) - 1][self.lengths > 1], self.labels.flatten()
        last = last[(labels[last] == IGNORE) & (labels[last - 1] != IGNORE)]
        if not len(last):
            return False
        is_end = torch.isin(input_ids.cpu().flatten(), last.new_tensor(ends))
        return bool((is_end[last] & ~is_end[last - 1]).any())


@torch.compiler.disable  # the host's work: the compiler would break its graph at every line
def unpad_rows(
    labels: Tensor,
    attention_mask: Tensor | None,
    position_ids: Tensor | None,
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    seq_idx: Tensor | None,
    **bounds: int | None,
) -> Rows:
    """A segment starts with each row, at each offset and new `seq_idx`, and where positions fall back."""
    # The host decides what stays. These copies are the step's only waits for the device.
    labels, kept = labels.cpu().long(), host_mask("attention_mask", attention_mask, labels)
    index, width = kept.reshape(-1).nonzero()[:, 0], labels.shape[1]
    starts, positions = _changes(index // width), index % width
    rows = int(starts.sum())
    if position_ids is not None:
        positions = _take("position_ids", position_ids, labels, index)
        starts |= F.pad(positions.diff() <= 0, (1, 0))[: len(index)]
    if seq_idx is not None:
        starts |= _changes(_take("seq_idx", seq_idx, labels, index))
    if cu_seq_lens_q is not None:
        offsets = _offsets(cu_seq_lens_q, cu_seq_lens_k, labels.numel())
        starts |= _changes(torch.searchsorted(offsets, index, right=True))
    firsts = starts.nonzero()[:, 0]
    lengths = firsts.diff(append=firsts.new_tensor([len(index)]))
    if position_ids is None and len(firsts) > rows:
        positions = torch.arange(len(index), device="cpu") - firsts.repeat_interleave(lengths)

    labels = labels.flatten().index_fill(0, index[firsts], IGNORE).view(labels.shape)
    labels[:, :1] = IGNORE
    if ((labels != IGNORE) & ~(kept & kept.roll(1, 1))).any():
        raise ValueError(
            "attention_mask hides a position that has a label, or the one before it, which a packed batch "
            f"cannot express: set that label to {IGNORE}"
        )
    return Rows(index, positions, lengths, labels, len(firsts) > rows)


def _changes(values: Tensor) -> Tensor:
    return values.diff(prepend=values[:1] - 1) != 0


def _take(name: str, values: Tensor, labels: Tensor, index: Tensor) -> Tensor:
    check_tensor(name, values, integer=True)
    if values.shape not in (labels.shape, (1, labels.shape[1])):
        raise ValueError(f"{name} must have shape {list(labels.shape)}; got {list(values.shape)}")
    return values.cpu().long().expand_as(labels).take(index)


def _offsets(queries: Tensor, keys: Tensor | None, tokens: int) -> Tensor:
    offsets = queries.cpu().long().flatten()
    if keys is not None and not torch.equal(offsets, keys.cpu().long().flatten()):
        raise ValueError("cu_seq_lens_k must equal cu_seq_lens_q: a training step has no cache")
    if offsets[:1].tolist() != [0] or offsets[-1] > tokens or (offsets.diff() < 0).any():
        raise ValueError(f"cu_seq_lens_q must rise from 0 to at most {tokens}; got {offsets.tolist()}")
    return offsets
