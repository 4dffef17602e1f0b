"""The primitives behind `cfe_core`: tensors in and out, no autograd, one folder for each back end.

Every back end exports the same names. The portable one documents them.
"""

import functools
import importlib
import importlib.util
import os
import warnings
from types import ModuleType
from typing import NamedTuple

import torch

from cfe_kernels import cards, compiled

BACKENDS = ("portable", "triton", "cuda")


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
        if name == "cuda" and compiled.module() is None:
            raise ValueError(f"CFE_BACKEND is cuda, but those kernels were not built: {compiled.REMEDY}")
        return Choice(name, "CFE_BACKEND asks for it")
    return _best_for(device)


@functools.cache
def _best_for(device: torch.device) -> Choice:
    if device.type != "cuda" or torch.version.hip:
        return Choice("portable", "the device is not an NVIDIA GPU")
    architecture = cards.architecture(device)
    if architecture < 80:
        no_triton = f"Triton needs sm_80 or newer, this card is sm_{architecture}"
    elif importlib.util.find_spec("triton") is None:
        no_triton = "Triton is not installed"
    else:
        return Choice("triton", f"the card is sm_{architecture}")
    if (lack := compiled.lack(architecture)) is None:
        return Choice("cuda", f"{no_triton}, and the CUDA kernels are built")
    reason = f"{no_triton}, and {lack}"
    remedy = compiled.REMEDY + f", and with CUDAARCHS={architecture}" * (
        architecture < cards.GTX_1080_TI.architecture
    )
    warnings.warn(f"cfe-core runs unfused, since {reason}: {remedy}", stacklevel=2)
    return Choice("portable", reason)


def backend(like: torch.Tensor) -> ModuleType:
    """The back end for a tensor. One that fails to load raises: nothing falls back."""
    return importlib.import_module(f"{__name__}.{choose(like.device, like.dtype).name}")
