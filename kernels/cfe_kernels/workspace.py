"""The loss's workspace on a GPU."""

import torch
from torch import Tensor

from cfe_kernels import cards

# Rows are padded to this, so that any vocabulary gets 16-byte accesses and cuBLAS's fast path.
_ALIGNMENT = 16


def chunk_rows(vocabulary: int, dtype: torch.dtype, device: torch.device) -> int:
    profile = cards.profile(device)
    return max(profile.workspace // (padded(vocabulary) * dtype.itemsize) // 256 * 256, profile.fewest_rows)


def padded(vocabulary: int) -> int:
    return -(-vocabulary // _ALIGNMENT) * _ALIGNMENT


def logits_workspace(rows: int, vocabulary: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(rows, padded(vocabulary), dtype=dtype, device=device)[:, :vocabulary]
