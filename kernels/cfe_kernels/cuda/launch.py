"""From tensors to a launch, on their device and its current stream, where a graph can capture it."""

from typing import Any

import torch
from torch import Tensor

from cfe_kernels import compiled
from cfe_kernels.portable.dropout import drop_threshold, keep_scale

native: Any = compiled.module()
if native is None:
    raise ImportError(f"the CUDA kernels were not built: {compiled.REMEDY}")

_TYPES = {getattr(torch, kind.name): kind for kind in native.Type}


def launch(kernel: str, like: Tensor, **fields: Any) -> None:
    """`fields` are those of the kernel's job in `csrc/jobs.h`. A tensor without elements counts as absent."""
    if like.device.type != native.DEVICE:
        raise ValueError(f"the CUDA back end needs tensors on a GPU; got one on {like.device}")
    with torch.cuda.device_of(like):
        stream = torch.cuda.current_stream(like.device).cuda_stream if like.is_cuda else 0
        getattr(native, kernel)(stream, {name: _plain(x) for name, x in fields.items()})


def dropout(p: float, seed: Tensor | None) -> tuple[Any, int, float]:
    """A job's `dropout` field."""
    return _plain(seed), drop_threshold(p), keep_scale(p)


def _plain(x: Any) -> Any:
    return (x.data_ptr() if x.numel() else 0, _TYPES[x.dtype], x.stride()) if isinstance(x, Tensor) else x
