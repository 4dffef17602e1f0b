"""Where a command runs, in which precision, and what it says when memory runs out."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from cfe_kernels import cards

# What `base-cfe` with 32,000 tokens takes, from `bench.roofline`'s count.
_KEPT_BYTES = 1 << 30  # the weights, their gradients' sums and two moments
_GRADIENT_BYTES = 320 << 20
_TOKEN_BYTES = {torch.float32: 480 << 10, torch.bfloat16: 336 << 10}
_USABLE = 0.85  # of a card's memory; CUDA itself and the allocator's gaps take the rest
# Only CUDA's allocator has an exception of its own.
_OUT_OF_MEMORY = re.compile(r"out of memory|allocate memory|not enough memory|ALLOC_FAILED|bad_alloc", re.I)


def default_device() -> torch.device:
    """The current GPU if there is one, else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    built = [int(x) for x in re.findall(r"sm_(\d+)", " ".join(torch.cuda.get_arch_list()))]
    if built and cards.architecture(device) < min(built):
        raise ValueError(
            f"torch {torch.__version__} has no code for the {describe(device)}: install a cu126 build of it "
            "(docs/cards.md has the command), or set CUDA_VISIBLE_DEVICES= to use the CPU"
        )
    return device


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies in it, else float32. float16 is never safe by default."""
    if device.type == "cuda":
        return cards.profile(device).precision
    features = torch.cpu.get_capabilities()
    native = any(features.get(name, False) for name in ("avx512_bf16", "amx_bf16"))
    return torch.bfloat16 if native else torch.float32


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def largest_batch(card: cards.Profile) -> int:
    """The `batch_tokens` up to which `base-cfe` should fit.

    A step's memory counts twice, as a margin: a graph's pool has gaps, and validation runs beside it.
    """
    step = (_USABLE * card.memory - _KEPT_BYTES) / 2 - _GRADIENT_BYTES - card.workspace
    return max(int(step / _TOKEN_BYTES[card.precision]) // 512 * 512, 0)


def describe(device: torch.device) -> str:
    """The hardware's name, for reports."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{torch.cpu.get_capabilities()['cpu_name']}, {threads} thread{'s' * (threads > 1)}"


@contextmanager
def advising(remedy: Callable[[], str]) -> Iterator[None]:
    """Makes running out of memory, on a GPU or the CPU, an error that says what to change."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        raise OSError(f"out of memory: {remedy()}") from error
