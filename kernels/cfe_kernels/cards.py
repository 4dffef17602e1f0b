"""A profile for each paper's card: its limits, as its maker gives them, and the settings that follow.

Tiles are beside their kernels: in `triton/tiles.py` by architecture, and in `csrc` for Pascal's 48 KB.
"""

import functools
import math
from typing import NamedTuple

import torch

_PAPER_BATCH = 3584  # tokens
_USUAL_VOCABULARY = 65_536  # holds that of any model for one language pair


class Profile(NamedTuple):
    name: str
    architecture: int  # as in sm_61
    memory: int  # bytes
    multiprocessors: int
    precision: torch.dtype  # the fastest that is safe to train in
    flops: float  # a second, in that precision
    bandwidth: float  # bytes a second

    @property
    def workspace(self) -> int:
        """Bytes of logits. The paper's batch is one chunk, as grouped hinges cost a product more in two."""
        return min(_PAPER_BATCH * _USUAL_VOCABULARY * self.precision.itemsize, self.memory // 12)

    @property
    def fewest_rows(self) -> int:
        """In a chunk. For each weight, re-reading its gradient is 8 bytes and a row is 6 FLOPs: with this
        many rows, the first takes a tenth of the time of the second."""
        return 256 * math.ceil(10 * (8 / self.bandwidth) / (6 / self.flops) / 256)


GTX_1080_TI = Profile("GTX 1080 Ti", 61, 11 << 30, 28, torch.float32, 11.3e12, 484e9)
A800 = Profile("A800", 80, 80 << 30, 108, torch.bfloat16, 312e12, 2039e9)
PROFILES = GTX_1080_TI, A800


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def profile(device: torch.device) -> Profile:
    """The 1080 Ti's before sm_80 and the A800's from there on, with this card's own size."""
    if device.type != "cuda":
        return A800._replace(multiprocessors=1)  # the tests, which run the kernels on a CPU
    found, card = architecture(device), torch.cuda.get_device_properties(device)
    return (A800 if found >= A800.architecture else GTX_1080_TI)._replace(
        architecture=found, memory=card.total_memory, multiprocessors=card.multi_processor_count
    )
