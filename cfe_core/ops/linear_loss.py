"""Autograd for the losses of an output layer. Inputs are flat, and targets come from `kernel_targets`.

`summed_losses` finds the gradients during the forward pass, and its backward pass only scales them.
`token_losses` cannot know its upstream gradients that early, so its backward pass recomputes.
"""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import refuse_double_backward
from cfe_core.ops.head import Head, d_hidden_dtype, d_weight_dtype, headroom
from cfe_core.ops.hinge import Hinge
from cfe_core.ops.saved import holds_values, may_overwrite_saved
from cfe_core.ops.targets import SKIP
from cfe_kernels import backend
from cfe_kernels.portable.memory import large_empty
from cfe_kernels.precision import wide


@torch.library.custom_op("cfe::scaled", mutates_args=())
def _scaled(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return backend(gradient).scaled(gradient, factor, large_empty(gradient.shape, dtype, gradient.device))


@_scaled.register_fake
def _(gradient: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(gradient.shape, dtype=dtype)


def _scale(gradient: Tensor, factor: Tensor, dtype: torch.dtype, *, in_place: bool) -> Tensor:
    """`in_place` spares a second tensor of the weight's size, unless the result is to be narrowed."""
    if in_place and gradient.dtype == dtype:
        return backend(gradient).scaled(gradient, factor, gradient)
    return _scaled(gradient, factor, dtype)


@torch.library.custom_op("cfe::summed_losses", mutates_args=())
def summed_losses(
    hidden: Tensor | None,
    fluency_hidden: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    smoothing: float,
    row_weights: Tensor | None,
    hinge_target: Tensor | None,
    teacher_nll: Tensor | None,
    runs: Tensor | None,
    margin: float,
    dtype: torch.dtype,
    d_weight_kind: torch.dtype,
    wanted: list[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Σ row_weights·(smoothed NLL of `hidden`) + Σ hinge(NLL of `fluency_hidden`); either may be None.

    Returns that sum, the two NLLs of each row, and the gradients of the first four arguments times
    `headroom`. One that is not `wanted` is empty.
    """
    with torch.autocast(weight.device.type, enabled=False):
        head = Head(weight, bias, dtype, d_weight_kind if wanted[2] else None, wanted[3])
        d_hidden, d_fluency = (
            x.new_zeros(x.shape, dtype=d_hidden_dtype(dtype)) if x is not None and want else None
            for x, want in zip((hidden, fluency_hidden), wanted, strict=False)
        )
        total = weight.new_zeros((), dtype=head.wide)
        loss = fluency_nll = None
        if hidden is not None:
            weights = target != SKIP if row_weights is None else row_weights
            weigh = (lambda rows, _: weights[rows]) if wanted[0] or any(wanted[2:]) else None
            loss = head.sweep(hidden, target, smoothing, weigh, d_hidden)
            total += (loss * weights).sum()
        if fluency_hidden is not None:
            assert hinge_target is not None and teacher_nll is not None
            hinge = Hinge(hinge_target, teacher_nll, runs, margin)
            if any(wanted[1:]):
                fluency_nll = head.sweep_hinge(fluency_hidden, hinge, d_fluency)
            else:
                fluency_nll = head.sweep(fluency_hidden, hinge_target, 0.0)
            total += hinge(fluency_nll)[0].sum()
        results = loss, fluency_nll, d_hidden, d_fluency, *head.gradients()
    return total, *(total.new_empty(0) if x is None else x for x in results)  # type: ignore[return-value]


@summed_losses.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, target, (dtype, d_weight_kind, wanted) = arguments[:4], arguments[4], arguments[-3:]
    sums = wide(dtype)
    losses = (target.new_empty(0 if x is None else target.shape, dtype=sums) for x in inputs[:2])
    kinds = d_hidden_dtype(dtype), d_hidden_dtype(dtype), d_weight_kind, sums
    gradients = (
        x.new_empty(x.shape, dtype=kind) if want else target.new_empty(0, dtype=sums)
        for x, kind, want in zip(inputs, kinds, wanted, strict=True)
    )
    return target.new_empty((), dtype=sums), *losses, *gradients


def _keep_gradients(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.dtypes = [x.dtype if want else None for x, want in zip(inputs, inputs[-1], strict=False)]
    ctx.headroom, ctx.others = headroom(inputs[-3]), len(inputs) - 4
    ctx.save_for_backward(*output[3:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _scale_gradients(ctx: Any, d_total: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    if d_total is None:
        return (None,) * (4 + ctx.others)
    factor, in_place = d_total / ctx.headroom, may_overwrite_saved(ctx, d_total)
    gradients = (
        None if dtype is None else _scale(gradient, factor, dtype, in_place=in_place)
        for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
    )
    return *gradients, *[None] * ctx.others


summed_losses.register_autograd(_scale_gradients, setup_context=_keep_gradients)


@torch.library.custom_op("cfe::token_losses", mutates_args=())
def token_losses(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float, dtype: torch.dtype
) -> Tensor:
    """Each row's smoothed NLL."""
    with torch.autocast(weight.device.type, enabled=False):
        return Head(weight, bias, dtype).sweep(hidden, target, smoothing)


@token_losses.register_fake
def _(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, smoothing: float, dtype: torch.dtype
) -> Tensor:
    return target.new_empty(target.shape, dtype=wide(dtype))


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.smoothing, ctx.dtype = inputs[4:]


def _recompute(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
    refuse_double_backward()
    hidden, weight, bias, target = ctx.saved_tensors
    d_losses = torch.where(target == SKIP, 0, d_losses)
    # The products see weights from −1 to 1; their common size, a loss scale included, follows in float32.
    size = torch.nn.functional.pad(d_losses.abs(), (0, 1), value=torch.finfo(d_losses.dtype).tiny).amax()
    inputs = hidden, None, weight, bias
    wanted = [ctx.needs_input_grad[0], False, *ctx.needs_input_grad[1:3]]
    target = torch.where(d_losses == 0, SKIP, target)
    no_hinge, dtypes = (None, None, None, 0.0), (ctx.dtype, d_weight_dtype(weight, target, ctx.dtype))
    results = summed_losses(*inputs, target, ctx.smoothing, d_losses / size, *no_hinge, *dtypes, wanted)
    factor = size / headroom(ctx.dtype)
    d_hidden, _, d_weight, d_bias = (
        _scale(gradient, factor, x.dtype, in_place=holds_values(factor)) if x is not None and want else None
        for gradient, x, want in zip(results[3:], inputs, wanted, strict=True)
    )
    return d_hidden, d_weight, d_bias, None, None, None


token_losses.register_autograd(_recompute, setup_context=_keep_inputs)
