"""The primitives behind `cfe_core`: tensors in and out, no autograd, one folder for each back end.

Every back end exports the same names. The portable one documents them.
"""

import functools
import importlib
import importlib.util
import os
from types import ModuleType
from typing import NamedTuple

import torch

BACKENDS = ("portable", "triton")


class Choice(NamedTuple):
    name: str
    reason: str


def choose(device: torch.device, dtype: torch.dtype = torch.float32) -> Choice:
    """Which back end serves tensors of this device and type, and why."""
    if dtype == torch.float64:
        return Choice("portable", "float64 has no fused kernels")
    if name := os.environ.get("CFE_BACKEND"):
        if name not in BACKENDS:
            raise ValueError(f"CFE_BACKEND must be one of {', '.join(BACKENDS)}; got {name!r}")
        return Choice(name, "CFE_BACKEND asks for it")
    return _best_for(device)


@functools.cache
def _best_for(device: torch.device) -> Choice:
    if device.type != "cuda" or torch.version.hip:
        return Choice("portable", "the device is not an NVIDIA GPU")
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return Choice("portable", f"Triton needs sm_80 or newer, and this card is sm_{major}{minor}")
    if importlib.util.find_spec("triton") is None:
        return Choice("portable", "Triton is not installed")
    return Choice("triton", f"the card is sm_{major}{minor}")


def backend(like: torch.Tensor) -> ModuleType:
    """The back end for a tensor. One that fails to load raises: nothing falls back."""
    return importlib.import_module(f"{__name__}.{choose(like.device, like.dtype).name}")
