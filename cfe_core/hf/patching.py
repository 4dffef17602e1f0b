"""`patch`: gives one model, and some of its parts, subclasses whose forwards can run packed."""

import functools
import inspect
import warnings
from types import ModuleType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from cfe_core.hf import causal, translator
from cfe_core.hf.loss import LossSettings
from cfe_core.hf.subclasses import Patched, has_stock_forward, swap_class
from cfe_core.ops.checks import check_finite, check_smoothing, check_tensor

Model = TypeVar("Model", bound=nn.Module)

# Each kind of model says which parts are patched, with which methods, and what a labelled call does.
_KINDS = {name: kind for kind in (translator, causal) for name in kind.ARCHITECTURES}
_CFE_INPUTS = ("teacher_nll", "groups")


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
    inner, kind = _find(model)
    if kind is causal:
        causal.check_config(inner.config)
    unpatched = [module for module in (inner, *kind.parts(inner)) if not isinstance(module, Patched)]
    for module in unpatched:
        if "forward" in vars(module) or not has_stock_forward(module):
            raise ValueError(
                f"{type(module).__name__} has a forward of its own, which the packed path would go "
                "around: patch a stock model, before anything wraps it"
            )
    for module in unpatched:
        swap_class(module, _model_methods if module is inner else kind.part_methods)
    inner.cfe_settings = LossSettings(label_smoothing, smoothing, margin)
    return model


def _kind_of(model_class: type) -> ModuleType | None:
    return next((_KINDS[base.__name__] for base in model_class.__mro__ if base.__name__ in _KINDS), None)


def _find(model: nn.Module) -> tuple[Any, ModuleType]:
    for module in model.modules():
        if kind := _kind_of(type(module)):
            return module, kind
    raise TypeError(f"patch supports {', '.join(_KINDS)}; got {type(model).__name__}")


def _model_methods(stock: Any) -> dict[str, Any]:
    *named, rest = inspect.signature(stock.forward).parameters.values()
    positional, kind = [parameter.name for parameter in named[1:]], _kind_of(stock)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, kind, stock.forward, **dict(zip(positional, args, strict=False)), **kwargs)

    @functools.wraps(stock.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return stock.generate(self, *args, **{k: v for k, v in kwargs.items() if k not in _CFE_INPUTS})

    # Trainers read the signature to decide which columns of a data set to keep.
    names = _CFE_INPUTS if kind is translator else ()
    extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    forward.__signature__ = inspect.Signature([*named, *extra, rest])  # type: ignore[attr-defined]
    return {"forward": forward, "generate": generate}


def _forward(
    model: Any,
    kind: Any,
    stock_forward: Any,
    labels: Tensor | None = None,
    teacher_nll: Tensor | None = None,
    groups: Tensor | None = None,
    packed: Any = None,
    num_items_in_batch: Tensor | int | None = None,
    **inputs: Any,
) -> Any:
    if groups is not None and teacher_nll is None:
        raise ValueError("groups came without teacher_nll: something on the way dropped the teacher's scores")
    if labels is None and packed is None:
        _check_unlabelled(model, teacher_nll)
        return stock_forward(model, **inputs)

    if not hasattr(model, "cfe_settings") or not all(isinstance(x, Patched) for x in kind.parts(model)):
        raise ValueError("this model, or one of its layers, was made after patch was called: patch it again")
    return_dict = inputs.pop("return_dict", None)
    if packed is not None:
        output = kind.packed_forward(model, packed, num_items_in_batch, **inputs)
    else:
        check_tensor("labels", labels, integer=True)
        if labels is None or labels.dim() != 2:
            raise ValueError("labels must be [batch, length]")
        stock = functools.partial(stock_forward, model, return_dict=True)
        output = kind.labelled_forward(model, stock, inputs, labels, teacher_nll, groups, num_items_in_batch)
    if model.config.return_dict if return_dict is None else return_dict:
        return output
    return (output.loss,) if output.logits is None else output.to_tuple()


def _check_unlabelled(model: Any, teacher_nll: Tensor | None) -> None:
    advice = (
        "If a Trainer removed the labels, move its label_smoothing_factor into patch(label_smoothing=...)"
    )
    if teacher_nll is not None:
        raise ValueError(f"teacher_nll came without labels, so there is no CFE loss. {advice}")
    if model.training and torch.is_grad_enabled() and not getattr(model, "_cfe_warned", False):
        model._cfe_warned = True
        warnings.warn(f"A patched model is training without labels, at stock speed. {advice}", stacklevel=5)
