"""Fused kernels and a lean trainer for translation models."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from cfe_core import nn
    from cfe_core.ops.attention import varlen_attention
    from cfe_core.ops.loss import (
        CFELossOutput,
        cfe_hinge,
        cfe_loss,
        cross_entropy,
        linear_cfe_hinge,
        linear_cross_entropy,
    )
    from cfe_core.ops.norm import residual_layer_norm
    from cfe_core.ops.ones import ones_cross_attention
    from cfe_core.packing import pack

__all__ = [
    "CFELossOutput",
    "cfe_hinge",
    "cfe_loss",
    "cross_entropy",
    "linear_cfe_hinge",
    "linear_cross_entropy",
    "nn",
    "ones_cross_attention",
    "pack",
    "residual_layer_norm",
    "varlen_attention",
]

# All is loaded on first use. torch and transformers take seconds each, and many a command needs neither.
_MODULES = ("nn", "hf", "data", "teacher", "train", "evaluate", "comparison")
_HOMES = dict.fromkeys(__all__, "ops.loss") | {
    "varlen_attention": "ops.attention",
    "residual_layer_norm": "ops.norm",
    "ones_cross_attention": "ops.ones",
    "pack": "packing",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_MODULES})
