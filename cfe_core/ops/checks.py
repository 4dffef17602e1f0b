"""The argument checks that the ops share."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_tensor(
    name: str,
    value: object,
    shape: Sequence[int] | None = None,
    device: torch.device | None = None,
    *,
    integer: bool = False,
) -> None:
    """Raises unless `value` is a floating-point (or integer) tensor of this shape, on this device."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor; got {type(value).__name__}")
    if value.dtype not in (_INTEGERS if integer else _FLOATS):
        expected = "integers" if integer else "float32, bfloat16, float16 or float64"
        raise TypeError(f"{name} must hold {expected}; got {value.dtype}")
    if shape is not None and value.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}; got {list(value.shape)}")
    if device is not None and value.device != device:
        raise ValueError(f"{name} must be on {device}, like the other inputs; got {value.device}")


def check_share(name: str, value: float) -> None:
    if not 0 <= value <= 1:
        raise ValueError(f"{name} must be between 0 and 1; got {value}")


def check_count(name: str, value: Any) -> int:
    """A whole number that is not negative, which may come as a tensor or from numpy. Returns it as an int."""
    if not isinstance(value, int | torch.SymInt):
        if not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer; got {value!r}")
        value = operator.index(value)
    if value < 0:
        raise ValueError(f"{name} must not be negative; got {value}")
    return value


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")


def check_reduction(reduction: str) -> None:
    check_choice("reduction", reduction, ("mean", "sum", "none"))


def check_smoothing(label_smoothing: float, smoothing: str) -> None:
    check_share("label_smoothing", label_smoothing)
    check_choice("smoothing", smoothing, ("torch", "fairseq"))


def check_finite(name: str, value: float, least: float = -math.inf) -> None:
    if not (-math.inf < value < math.inf and value >= least):  # the compiler cannot trace `isfinite`
        raise ValueError(
            f"{name} must be finite{f' and at least {least}' * (least > -math.inf)}; got {value}"
        )


def product_dtype(**operands: Tensor) -> torch.dtype:
    """The type that `F.linear` would multiply these in: autocast's, or the one that they share."""
    device = next(iter(operands.values())).device.type
    dtypes = {name: tensor.dtype for name, tensor in operands.items()}
    if device != "meta" and torch.is_autocast_enabled(device):
        low = torch.get_autocast_dtype(device)
        dtypes = {name: dtype if dtype == torch.float64 else low for name, dtype in dtypes.items()}
    first, *others = dtypes.values()
    if any(dtype != first for dtype in others):
        got = ", ".join(f"{name} {tensor.dtype}" for name, tensor in operands.items())
        raise TypeError(f"{' and '.join(operands)} must have one type, or run under autocast; got {got}")
    return first


def refuse_double_backward() -> None:
    """Call first in a backward pass. `once_differentiable` would let a gradient penalty vanish silently."""
    if torch.is_grad_enabled():
        raise RuntimeError("cfe_core's ops have no double backward: call backward without create_graph")
