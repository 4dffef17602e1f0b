"""`patch`: gives one model, and some of its parts, subclasses whose forwards can run packed."""

from typing import Any, TypeVar

from torch import nn

from cfe_core.hf.forward import (
    brings_a_head,
    check_adapters,
    check_smoothing_applies,
    leads_to_ours,
    model_methods,
    wrapped_by,
)
from cfe_core.hf.kinds import find
from cfe_core.hf.loss import LossSettings
from cfe_core.hf.subclasses import LISTENER, Patched, has_stock_forward, restore_class, swap_class
from cfe_core.ops.checks import check_finite, check_smoothing

Model = TypeVar("Model", bound=nn.Module)


def patch(
    model: Model, *, label_smoothing: float = 0.0, smoothing: str = "torch", margin: float = 0.1
) -> Model:
    """Makes an encoder-decoder or a causal language model train on the fused path, and returns it.

    Given `labels` in training mode, the model drops the padding, runs packed and returns `.loss` with
    no logits. Given `teacher_nll` too (and optionally `groups`), shaped like `labels`, an encoder-decoder's
    is the CFE loss. In eval mode the loss means the same and logits come back. Without labels nothing
    changes. `model` may be a wrapper, such as PEFT's. Patching again changes the settings.
    """
    check_smoothing(label_smoothing, smoothing)
    check_finite("margin", margin)
    inner, kind = find(model)
    kind.check_config(inner.config)
    if any(isinstance(module, nn.Embedding) and module.scale_grad_by_freq for module in inner.modules()):
        raise ValueError(
            "an embedding has scale_grad_by_freq, whose counts depend on the padding that a patched model "
            "drops: turn it off, or train without patch"
        )
    check_smoothing_applies(inner.forward, label_smoothing)
    check_adapters(getattr(inner, "peft_config", {}))
    parts = [(inner, model_methods), *kind.parts(inner)]  # a layer that is shared comes more than once
    unpatched = {module: methods for module, methods in parts if not isinstance(module, Patched)}
    for module in unpatched:
        _check_reachable(module)
    # A wrapper may have kept the stock forward as its own, as PEFT's adaption prompts do.
    keepers = [x for x in model.modules() if x is not inner and vars(x).get("forward") == inner.forward]
    for module, methods in unpatched.items():
        if _is_class_forward(module):
            vars(module).pop("forward", None)  # as Accelerate leaves it, on taking its wrapper off
        swap_class(module, methods)
    for wrapper in keepers:
        wrapper.forward = inner.forward
    inner.cfe_settings = LossSettings(label_smoothing, smoothing, margin)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch` and `require_scores`, and returns the model. A stock model stays as it is."""
    for module in model.modules():
        restore_class(module)
        for name in ("cfe_settings", "cfe_requires_scores", "_cfe_warnings", LISTENER):
            vars(module).pop(name, None)
    return model


def fast_paths(model: nn.Module) -> tuple[str, ...]:
    """What a training step of this model gains, as it is now. An unpatched model has none of these.

    "no padding"          padding is dropped before the first layer
    "packed attention"    our attention kernels
    "fused layers"        our kernels for residual, dropout and norm, and for the activation
    "fused loss"          the output layer and the loss as one op
    "all-ones shortcut"   CFE's second pass reads a constant in place of cross-attention
    """
    inner, _ = find(model)
    return inner.cfe_fast_paths() if issubclass(type(inner), Patched) else ()


def _is_class_forward(module: Any) -> bool:
    return getattr(module.forward, "__func__", None) in wrapped_by(type(module).forward)


def _check_reachable(module: Any) -> None:
    reaches_us = _is_class_forward(module) or leads_to_ours(module.forward) or brings_a_head(module.forward)
    if not (reaches_us and has_stock_forward(module)):
        raise ValueError(
            f"{type(module).__name__} has a forward of its own, which the packed path would go around: "
            "patch a stock model, before anything wraps it. If mixed precision has, call "
            "accelerator.unwrap_model(model, keep_fp32_wrapper=False) first"
        )
