"""CFE's hinge, max(0, margin + nll − teacher_nll), on tokens or on runs of them."""

from typing import NamedTuple

import torch
from torch import Tensor

from cfe_core.ops.targets import SKIP


def number_runs(groups: Tensor, counted: Tensor) -> Tensor:
    """Numbers each run of equal ids along the last axis, in rising order over the flattened tensor.

    A token that is not counted ends no run, and its own id is never used.
    """
    if groups.numel() == 0 or groups.dim() == 0:
        return groups.new_zeros(groups.numel(), dtype=torch.int64)
    counted = counted.view(groups.shape)
    place = torch.arange(groups.shape[-1], device=groups.device)
    latest = torch.where(counted, place, -1).cummax(-1).values
    previous = torch.nn.functional.pad(latest[..., :-1], (1, 0), value=-1)
    starts = counted & ((previous < 0) | (groups != groups.gather(-1, previous.clamp(min=0))))
    return (starts.reshape(-1).cumsum(0) - 1).clamp(min=0)


class Hinge(NamedTuple):
    """What the hinge needs beside the model's NLL. Tensors are [tokens]."""

    target: Tensor  # SKIP for the tokens outside the hinge
    teacher_nll: Tensor
    runs: Tensor | None  # from `number_runs`; None gives each token its own hinge
    margin: float

    def __call__(self, nll: Tensor, rows: Tensor | slice | None = None) -> tuple[Tensor, Tensor]:
        """Each token's share of its hinge, and whether that is open. `rows` must hold whole runs."""
        rows = slice(None) if rows is None else rows
        scored = self.target[rows] != SKIP
        if self.runs is None:
            excess = self.margin + nll - self.teacher_nll[rows]
        else:
            runs, zeros = self.runs[rows], nll.new_zeros(self.runs.shape)
            gaps = zeros.index_add(0, runs, torch.where(scored, nll - self.teacher_nll[rows], 0))
            sizes = zeros.index_add(0, runs, scored.to(nll.dtype))
            excess = ((self.margin + gaps) / sizes.clamp(min=1))[runs]
        is_open = scored & ~(excess <= 0)  # NaN counts as open, so that it reaches the gradients
        return torch.where(is_open, excess, 0), is_open
