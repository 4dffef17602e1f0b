"""Where a tensor lives, how to get a large one, and how to pass over it without leaving the cache."""

import ctypes
import mmap
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

# Elements in a block: half a megabyte of float32 for each thread, to fit its L2 cache.
_BLOCK_PER_THREAD = 1 << 17
# Off the CPU, a block only bounds the float32 temporaries.
_DEVICE_BLOCK = 1 << 24
_HUGE_PAGE = 2 << 20
_MADV_HUGEPAGE = 14  # `mmap` lacks it in a Python that was built against old headers
_LIBC = ctypes.CDLL(None) if sys.platform == "linux" else None


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read without stalling a device."""
    return tensor.is_cpu


def never_on_host(tensor: Tensor) -> bool:
    """`on_host` for GPU kernels. Run on a CPU for the tests, they thus take the very paths of a GPU."""
    return False


def large_empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, on huge pages where Linux has them: faulting in small ones rivals a product."""
    tensor = torch.empty(shape, dtype=dtype, device=device)
    if _LIBC and tensor.is_cpu and tensor.nbytes >= 2 * _HUGE_PAGE:
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        # This is only advice: if it is refused, the pages stay small.
        _LIBC.madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), _MADV_HUGEPAGE)
    return tensor


def blocks(tensor: Tensor) -> Iterator[slice]:
    """Slices of the first axis, each small enough that several passes over it cost about one."""
    threads = torch.get_num_threads()
    elements = _BLOCK_PER_THREAD * threads if tensor.is_cpu else _DEVICE_BLOCK
    step = max(elements // max(tensor.shape[1:].numel(), 1), threads)
    return (slice(start, start + step) for start in range(0, len(tensor), step))
