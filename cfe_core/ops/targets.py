"""Targets in the one form that the kernels read, and the check for bad values."""

import math

import torch
from torch import Tensor

from cfe_kernels import backend

SKIP = -1


@torch.library.custom_op("cfe::kernel_targets", mutates_args=())
def kernel_targets(target: Tensor, teacher_nll: Tensor | None, vocabulary: int, ignore_index: int) -> Tensor:
    """Flat int64 targets, with `SKIP` for the ignored ones.

    A target out of range, or a teacher's score of NaN or −inf, raises on the CPU. On a GPU, where
    looking would stall, its row gets the target `vocabulary`, for which the kernels give NaN.
    """
    target = target.reshape(-1).long()
    counted = target != ignore_index
    bad = (target < 0) | (target >= vocabulary)
    on_host = backend(target).on_host(target)
    if on_host and (wrong := target[bad & counted]).numel():
        raise ValueError(
            f"target must be in [0, {vocabulary}) or equal ignore_index ({ignore_index}); got {int(wrong[0])}"
        )
    if teacher_nll is not None:
        teacher_nll = teacher_nll.reshape(-1)
        bad |= ~(teacher_nll > -math.inf)
        if on_host and (wrong := teacher_nll[bad & counted]).numel():
            raise ValueError(
                f"teacher_nll must be finite, or +inf to leave a token out of the hinge; "
                f"got {float(wrong[0])}"
            )
    return torch.where(counted, target.masked_fill(bad, vocabulary), SKIP)


@kernel_targets.register_fake
def _(target: Tensor, teacher_nll: Tensor | None, vocabulary: int, ignore_index: int) -> Tensor:
    return target.new_empty(target.numel(), dtype=torch.int64)
