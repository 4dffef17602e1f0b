"""Autograd for the loss of given logits: the row kernel, once for the loss and once for the gradient.

The upstream gradient is thus applied before rounding. float32 and float64 have no such rounding, and on the
CPU the exponential is what costs, so there the kernel runs once, and its gradient is kept instead.
"""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import refuse_double_backward
from cfe_core.ops.saved import holds_values, may_overwrite_saved
from cfe_core.ops.targets import SKIP
from cfe_kernels import backend
from cfe_kernels.portable.memory import large_empty
from cfe_kernels.precision import wide


def logit_losses(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    """Each row's smoothed NLL. logits: [rows, V]; target: [rows], from `kernel_targets`."""
    trained = torch.is_grad_enabled() and logits.requires_grad
    if trained and holds_values(logits) and logits.itemsize > 2 and backend(logits).on_host(logits):
        return _InOnePass.apply(logits, target, smoothing)
    return _logit_losses(logits, target, smoothing)


class _InOnePass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
        gradient, ones = large_empty(logits.shape, logits.dtype, logits.device), logits.new_ones(len(logits))
        ctx.save_for_backward(gradient, target)
        return backend(logits).softmax_rows(logits, target, smoothing, scale=ones, out=gradient)

    @staticmethod
    def backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor, None, None]:
        refuse_double_backward()
        (gradient, target), factor = ctx.saved_tensors, d_losses[:, None]
        unused = (d_losses == 0) | (target == SKIP)  # such a row, or its upstream gradient, may hold NaN
        if may_overwrite_saved(ctx, d_losses):
            return gradient.mul_(factor).index_fill_(0, unused.nonzero()[:, 0], 0), None, None
        return (gradient * factor).masked_fill_(unused[:, None], 0), None, None


@torch.library.custom_op("cfe::logit_losses", mutates_args=())
def _logit_losses(logits: Tensor, target: Tensor, smoothing: float) -> Tensor:
    return backend(logits).softmax_rows(logits, target, smoothing)


@_logit_losses.register_fake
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


_logit_losses.register_autograd(_backward, setup_context=_keep_inputs)
