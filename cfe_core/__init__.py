"""Fused kernels and a lean trainer for translation models."""

import importlib
from types import ModuleType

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


def __getattr__(name: str) -> ModuleType:
    # These import transformers, which takes seconds that a user of the ops should not pay.
    if name in ("hf", "data", "teacher", "train", "evaluate"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
