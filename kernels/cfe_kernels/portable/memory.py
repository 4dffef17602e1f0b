"""Where a tensor lives, and how to pass over it without leaving the cache."""

from collections.abc import Iterator

import torch
from torch import Tensor

# Elements in a block: half a megabyte of float32 for each thread, to fit its L2 cache.
_BLOCK_PER_THREAD = 1 << 17
# Off the CPU, a block only bounds the float32 temporaries.
_DEVICE_BLOCK = 1 << 24


def on_host(tensor: Tensor) -> bool:
    """Whether the tensor's values can be read without stalling a device."""
    return tensor.is_cpu


def never_on_host(tensor: Tensor) -> bool:
    """`on_host` for GPU kernels. Run on a CPU for the tests, they thus take the very paths of a GPU."""
    return False


def blocks(tensor: Tensor) -> Iterator[slice]:
    """Slices of the first axis, each small enough that several passes over it cost about one."""
    threads = torch.get_num_threads()
    elements = _BLOCK_PER_THREAD * threads if tensor.is_cpu else _DEVICE_BLOCK
    step = max(elements // max(tensor.shape[1:].numel(), 1), threads)
    return (slice(start, start + step) for start in range(0, len(tensor), step))
