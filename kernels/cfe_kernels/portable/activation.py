"""An activation and dropout, whose mask is drawn again from its seed and never kept."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from cfe_kernels.portable.dropout import Masks, keep_scale
from cfe_kernels.precision import wide

# Each function, and its backward pass from the upstream gradient and the input.
_KINDS: dict[str, tuple[Callable[..., Tensor], Callable[..., Tensor]]] = {
    "relu": (F.relu, lambda d_out, x: torch.ops.aten.threshold_backward(d_out, x, 0)),
    "gelu": (F.gelu, torch.ops.aten.gelu_backward),
    "silu": (F.silu, torch.ops.aten.silu_backward),
    "identity": (torch.clone, lambda d_out, x: d_out.clone()),
}


def _drop(x: Tensor, p: float, seed: Tensor | None) -> Tensor:
    return x if seed is None else x.mul_(Masks(seed, p, x.device).draw(x.shape)).mul_(keep_scale(p))


def activate(x: Tensor, kind: str, p: float, seed: Tensor | None) -> Tensor:
    """dropout(f(x)) for a contiguous x [rows, width], with f "relu", "gelu", "silu" or "identity"."""
    return _drop(_KINDS[kind][0](x), p, seed)


def activate_backward(
    d_out: Tensor, x: Tensor, kind: str, p: float, seed: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and its sum over the rows in float32 or wider: that of a bias within x."""
    d_x = _drop(_KINDS[kind][1](d_out, x), p, seed)
    return d_x, d_x.sum(0).to(wide(x.dtype))
