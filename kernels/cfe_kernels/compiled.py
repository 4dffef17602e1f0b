"""The module that `pip install` builds from `csrc` and `bindings`, where it finds a CUDA compiler."""

import functools
import importlib.util
import os
from pathlib import Path
from types import ModuleType

_NAME = "cfe_kernels._native"
REMEDY = "install cfe-core again with CUDA 12's nvcc on PATH or in CUDACXX (docs/cards.md has the commands)"


@functools.cache
def module() -> ModuleType | None:
    """None if it was not built. CFE_CUDA_MODULE names the file of a build that is not installed."""
    if path := os.environ.get("CFE_CUDA_MODULE"):
        if not Path(path).is_file():
            raise ValueError(f"CFE_CUDA_MODULE must name a file; got {path!r}")
        spec = importlib.util.spec_from_file_location(_NAME, path)
    else:
        spec = importlib.util.find_spec(_NAME)
    if spec is None or spec.loader is None:
        return None
    loaded = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(loaded)
    return loaded


def describe() -> str:
    if (built := module()) is None:
        return "not built"
    version = f"{built.CUDA_VERSION // 1000}.{built.CUDA_VERSION % 1000 // 10}"
    return f"built with CUDA {version}, for sm_{built.OLDEST_ARCHITECTURE} and newer"


def lack(architecture: int) -> str | None:
    """Why the CUDA kernels cannot run on this architecture, or None if they can."""
    if (built := module()) is None:
        return "the CUDA kernels were not built"
    if architecture < built.OLDEST_ARCHITECTURE:
        return f"the CUDA kernels were built for sm_{built.OLDEST_ARCHITECTURE} and newer"
    return None
