"""Library matrix products whose sums outlive a 16-bit type."""

import torch
from torch import Tensor

from cfe_kernels.portable.memory import blocks

_PARTIAL_ELEMENTS = 1 << 21  # a partial product is added while it is still in the cache


def product(a: Tensor, b: Tensor, out: Tensor, *, accumulate: bool = False) -> None:
    """out = a @ b, or out += a @ b. `out` has the operands' type or, beside 16-bit ones, float32."""
    if out.dtype == a.dtype and (a.is_cuda or a.dtype != torch.float16):
        torch.addmm(out, a, b, beta=int(accumulate), out=out)
    elif a.is_cuda and (a.dtype == torch.float16 or torch.cuda.get_device_capability(a.device) >= (8, 0)):
        torch.addmm(out, a, b, out.dtype, beta=int(accumulate), out=out)
    else:
        # Here the library has no product with a wider result, so each partial product is rounded once.
        # float16 would overflow in that, and few CPUs multiply in it.
        dtype = torch.float32 if a.dtype == torch.float16 else a.dtype
        b, step = b.to(dtype), max(_PARTIAL_ELEMENTS // b.shape[1], 512)
        for left, rows in zip(a.split(step), out.split(step), strict=True):
            (rows.add_ if accumulate else rows.copy_)(left.to(dtype) @ b)


def column_means(matrix: Tensor) -> Tensor:
    """The mean row, in float32."""
    if not matrix.is_cpu or matrix.dtype == torch.float32:
        return matrix.mean(0, dtype=torch.float32)
    return torch.stack([matrix[rows].float().sum(0) for rows in blocks(matrix)]).sum(0) / len(matrix)


def scaled(tensor: Tensor, factor: Tensor, out: Tensor) -> Tensor:
    """Fills `out`, which may be the tensor, with its product with a 0-dimensional factor, rounded once."""
    factor = factor.reshape(1)  # with a dimension, its type counts in the promotion
    copies = tensor.is_cpu and not tensor.dtype == factor.dtype == out.dtype
    for rows in blocks(tensor) if copies else [slice(None)]:
        torch.mul(tensor[rows], factor, out=out[rows])
    return out
