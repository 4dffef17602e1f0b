"""Triton's interpreter stores bfloat16 as uint16, computes on those bits, and truncates in casts."""

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def widen(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def narrow(values):
    """To bfloat16, rounding to the nearest and ties to even."""
    values = np.asarray(values, dtype=np.float32)
    bits = values.view(np.uint32).astype(np.uint64)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16), tl.bfloat16)


def mend_bfloat16():
    builder = InterpreterBuilder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op

    def cast_impl(self, source, kind):
        return narrow(widen(source).data) if kind.scalar == tl.bfloat16 else cast(self, widen(source), kind)

    def binary_op(self, left, right, op):
        result = binary(self, widen(left), widen(right), op)
        return (
            narrow(result.data) if left.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result
        )

    def create_dot(self, a, b, total, *rest):
        if a.dtype.scalar != tl.float32:
            return dot(self, widen(a), widen(b), total, *rest)
        # In order, as a GPU sums float32. BLAS would give a·b and (bᵀ·aᵀ)ᵀ different roundings.
        terms = np.concatenate([total.data[None], a.data.T[:, :, None] * b.data[:, None, :]])
        return TensorHandle(terms.cumsum(0)[-1], tl.float32)

    builder.cast_impl, builder.binary_op, builder.create_dot = cast_impl, binary_op, create_dot
    builder.get_bf16 = lambda self, value: narrow([value])
