"""Autograd for the loss of given logits: the row kernel, once for the loss and once for the gradient.

Nothing the size of the logits is kept in between, and the upstream gradient is applied before rounding.
"""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import refuse_double_backward
from cfe_core.ops.targets import SKIP
from cfe_kernels import backend
from cfe_kernels.portable.memory import large_empty
from cfe_kernels.precision import wide


@torch.library.custom_op("cfe::logit_losses", mutates_args=())
def logit_losses(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Each row's smoothed NLL. logits: [rows, V]; target: [rows], from `kernel_targets`."""
    return backend(logits).softmax_rows(logits, target, smoothing)


@logit_losses.register_fake
def _(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    return target.new_empty(target.shape, dtype=wide(logits.dtype))


@torch.library.custom_op("cfe::logit_gradients", mutates_args=())
def _logit_gradients(logits: Tensor, target: Tensor, smoothing: float, d_losses: Tensor) -> Tensor:
    out = large_empty(logits.shape, logits.dtype, logits.device)
    target = torch.where(d_losses == 0, SKIP, target)
    backend(logits).softmax_rows(logits, target, smoothing, scale=d_losses.contiguous(), out=out)
    return out


@_logit_gradients.register_fake
def _(logits: Tensor, target: Tensor, smoothing: float, d_losses: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def _keep_inputs(ctx: Any, inputs: tuple[Tensor, Tensor, float], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.smoothing = inputs[2]


def _backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor, None, None]:
    refuse_double_backward()
    return _logit_gradients(*ctx.saved_tensors, ctx.smoothing, d_losses), None, None


logit_losses.register_autograd(_backward, setup_context=_keep_inputs)
