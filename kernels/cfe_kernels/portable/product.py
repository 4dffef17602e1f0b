"""Library matrix products whose sums outlive a 16-bit type."""

import torch
from torch import Tensor

from cfe_kernels.portable.memory import allocate, blocks


def product(a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
    """out = a @ b, or out += a @ b. `out` has the operands' type or, beside 16-bit ones, float32."""
    beta = int(accumulate)
    if a.dtype == torch.float16 and not a.is_cuda:
        # The float32 result may be far past float16's range, and few CPUs multiply in float16.
        _store(a.float() @ b.float(), out, accumulate)
    elif out.dtype == a.dtype:
        torch.addmm(out, a, b, beta=beta, out=out)
    elif a.is_cuda:
        torch.addmm(out, a, b, out.dtype, beta=beta, out=out)
    else:
        # The CPU has no product with a wider result, so each partial product is rounded once.
        _store(torch.mm(a, b, out=allocate(out.shape, a.dtype, a.device)), out, accumulate)


def _store(result: Tensor, out: Tensor, accumulate: bool) -> None:
    if accumulate:
        # Adding across types converts the whole operand first.
        for rows in blocks(out):
            out[rows].add_(result[rows])
    else:
        out.copy_(result)


def scaled(tensor: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A new tensor of `dtype`: the product with a 0-dimensional factor, rounded once."""
    out = allocate(tensor.shape, dtype, tensor.device)
    factor = factor.reshape(1)  # with a dimension, its type counts in the promotion
    for rows in blocks(tensor) if tensor.is_cpu else [slice(None)]:
        torch.mul(tensor[rows], factor, out=out[rows])
    return out
