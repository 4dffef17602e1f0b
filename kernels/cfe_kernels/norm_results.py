"""Room for what `norm_forward` returns."""

import torch
from torch import Tensor

from cfe_kernels.precision import wide


def norm_results(
    x: Tensor, residual: Tensor, seed: Tensor | None, want_out: bool, operand_rows: int
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """out, operand, total, mean, 1/σ and the dropout mask, all unwritten."""
    (rows, width), dtype = residual.shape, torch.promote_types(x.dtype, residual.dtype)
    return (
        x.new_empty(rows if want_out else 0, width, dtype=dtype),
        x.new_empty(operand_rows, width),
        x.new_empty(rows, width, dtype=dtype),
        x.new_empty(rows, dtype=wide(dtype)),
        x.new_empty(rows, dtype=wide(dtype)),
        x.new_empty(0 if seed is None else rows, width, dtype=torch.uint8),
    )
