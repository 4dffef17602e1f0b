"""The one rule of precision that the ops and every back end share."""

import torch


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums, losses and statistics of `dtype` are kept."""
    return torch.promote_types(dtype, torch.float32)
