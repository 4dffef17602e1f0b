"""`patch`: gives one model, and each of its layers, a subclass whose forward can run packed.

A subclass, unlike a replaced method, follows the model into copies and replicas, and leaves
`transformers` its own way of checkpointing a layer.
"""

import functools
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import Seq2SeqLMOutput

from cfe_core.hf.encoder_decoder import decoder_states
from cfe_core.hf.families import FAMILIES, decoder_inputs
from cfe_core.hf.layer import LayerPlan, packed_layer
from cfe_core.hf.loss import LossSettings, per_token, sums_from_logits, sums_from_states
from cfe_core.hf.plain import is_intercepted
from cfe_core.hf.unpad import unpad
from cfe_core.ops.checks import check_finite, check_smoothing, check_tensor
from cfe_core.packed import PackedPairs

Model = TypeVar("Model", bound=nn.Module)

_CFE_INPUTS = ("teacher_nll", "groups")
_PACKABLE = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")
_RECORDING = ("output_attentions", "output_hidden_states")  # which the config may ask for too
_WITHOUT_EFFECT = ("use_cache", "return_dict")


@dataclass
class PackedOutput(Seq2SeqLMOutput):
    """A packed step's `loss`, without logits, and the detached parts that `CFELossOutput` describes."""

    mle: Tensor | None = None
    hinge: Tensor | None = None
    fluency_nll: Tensor | None = None
    open_share: Tensor | None = None


def patch(
    model: Model, *, label_smoothing: float = 0.0, smoothing: str = "torch", margin: float = 0.1
) -> Model:
    """Makes a Marian, BART, mBART or M2M100/NLLB model train on the fused path, and returns it.

    Given `labels` in training mode, the model drops the padding, runs packed and returns `.loss` with
    no logits. Given `teacher_nll` too (and optionally `groups`), shaped like `labels`, that is the CFE
    loss. In eval mode the loss means the same and logits come back. Without labels nothing changes.
    `model` may be a wrapper, such as PEFT's. Patching again changes the settings.
    """
    check_smoothing(label_smoothing, smoothing)
    check_finite("margin", margin)
    inner = _find_translator(model)
    unpatched = [module for module in (inner, *_layers(inner)) if not isinstance(module, _Patched)]
    for module in unpatched:
        if "forward" in vars(module) or not _has_stock_forward(module):
            raise ValueError(
                f"{type(module).__name__} has a forward of its own, which the packed path would go "
                "around: patch a stock model, before anything wraps it"
            )
    for module in unpatched:
        _swap_class(module, _model_methods if module is inner else _layer_methods)
    inner.cfe_settings = LossSettings(label_smoothing, smoothing, margin)
    return model


def _find_translator(model: nn.Module) -> Any:
    names = [family.architecture for family in FAMILIES.values()]
    for module in model.modules():
        if any(kind.__name__ in names for kind in type(module).__mro__):
            return module
    raise TypeError(f"patch supports {', '.join(names)}; got {type(model).__name__}")


def _layers(model: Any) -> list[nn.Module]:
    return [*model.model.encoder.layers, *model.model.decoder.layers]


def _has_stock_forward(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("transformers.models.")


class _Patched:
    """Marks the subclasses, and lets `pickle` and `copy` rebuild them."""

    _recipe: tuple[Any, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, self._recipe, self.__getstate__()


def _swap_class(module: Any, methods: Callable[[Any], dict[str, Any]]) -> None:
    module.__class__ = _subclass(module.__class__, methods)


def _blank(*recipe: Any) -> object:
    return object.__new__(_subclass(*recipe))


@functools.cache
def _subclass(stock: type, methods: Callable[[Any], dict[str, Any]]) -> type:
    # The stock name and module, by which transformers saves the model and looks up what it can do.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "_recipe": (stock, methods)}
    return type(stock.__name__, (stock, _Patched), names | methods(stock))


def _layer_methods(stock: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, packed: LayerPlan | None = None, **kwargs: Any) -> Any:
        return stock.forward(self, *args, **kwargs) if packed is None else packed_layer(self, packed, *args)

    return {"forward": forward}


def _model_methods(stock: Any) -> dict[str, Any]:
    *named, rest = inspect.signature(stock.forward).parameters.values()
    positional = [parameter.name for parameter in named[1:]]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return _forward(self, stock.forward, **dict(zip(positional, args, strict=False)), **kwargs)

    @functools.wraps(stock.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return stock.generate(self, *args, **{k: v for k, v in kwargs.items() if k not in _CFE_INPUTS})

    # Trainers read the signature to decide which columns of a data set to keep.
    extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in _CFE_INPUTS]
    forward.__signature__ = inspect.Signature([*named, *extra, rest])  # type: ignore[attr-defined]
    return {"forward": forward, "generate": generate}


def _forward(
    model: Any,
    stock_forward: Callable[..., Any],
    labels: Tensor | None = None,
    teacher_nll: Tensor | None = None,
    groups: Tensor | None = None,
    packed: PackedPairs | None = None,
    num_items_in_batch: Tensor | int | None = None,
    **inputs: Any,
) -> Any:
    if groups is not None and teacher_nll is None:
        raise ValueError("groups came without teacher_nll: something on the way dropped the teacher's scores")
    if labels is None and packed is None:
        _check_unlabelled(model, teacher_nll)
        return stock_forward(model, **inputs)

    if not hasattr(model, "cfe_settings") or not all(isinstance(x, _Patched) for x in _layers(model)):
        raise ValueError("this model, or one of its layers, was made after patch was called: patch it again")
    return_dict = inputs.pop("return_dict", None)
    if packed is None:
        check_tensor("labels", labels, integer=True)
        if labels is None or labels.dim() != 2:
            raise ValueError("labels must be [batch, length]")
        if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
            inputs["decoder_input_ids"] = decoder_inputs(model, labels)
        if model.training:
            _refuse_unpackable({name: getattr(model.config, name) for name in _RECORDING} | inputs)
            given: dict[str, Any] = {name: inputs.get(name) for name in _PACKABLE}
            packed = unpad(model, labels=labels, teacher_nll=teacher_nll, groups=groups, **given)

    if packed is not None:
        _refuse_intercepted(model)
        sums = sums_from_states(model, model.cfe_settings, decoder_states(model, packed), packed)
        output = PackedOutput(**per_token(sums, packed.labels, num_items_in_batch))
    else:
        assert labels is not None
        inputs |= {"use_cache": False, "return_dict": True}
        output = stock_forward(model, **inputs)
        logits = [output.logits]
        if teacher_nll is not None:
            ones = output.logits.new_ones(len(labels), 1, model.config.d_model, dtype=model.dtype)
            logits.append(
                stock_forward(model, **inputs | {"encoder_outputs": (ones,), "attention_mask": None}).logits
            )
        sums = sums_from_logits(model.cfe_settings, logits, labels, teacher_nll, groups)
        output = type(output)(loss=per_token(sums, labels, num_items_in_batch)["loss"], **output)
    if model.config.return_dict if return_dict is None else return_dict:
        return output
    return (output.loss,) if packed is not None else output.to_tuple()


def _check_unlabelled(model: Any, teacher_nll: Tensor | None) -> None:
    advice = (
        "If a Trainer removed the labels, move its label_smoothing_factor into patch(label_smoothing=...)"
    )
    if teacher_nll is not None:
        raise ValueError(f"teacher_nll came without labels, so there is no CFE loss. {advice}")
    if model.training and torch.is_grad_enabled() and not getattr(model, "_cfe_warned", False):
        model._cfe_warned = True
        warnings.warn(f"A patched model is training without labels, at stock speed. {advice}", stacklevel=5)


def _refuse_unpackable(inputs: dict[str, Any]) -> None:
    for name, value in inputs.items():
        if name not in (*_PACKABLE, *_WITHOUT_EFFECT) and value is not None and value is not False:
            raise ValueError(
                f"a patched model's training step cannot take {name}: leave it out, or call eval()"
            )


def _refuse_intercepted(model: Any) -> None:
    """The packed forward calls the layers and their parts, but none of these modules."""
    stacks = model.model.encoder, model.model.decoder
    layers = _layers(model)
    attentions = [
        getattr(x, name) for x in layers for name in ("self_attn", "encoder_attn") if hasattr(x, name)
    ]
    for module in (model.model, *stacks, *attentions):
        if is_intercepted(module) or not _has_stock_forward(module):
            name = next(name for name, candidate in model.named_modules() if candidate is module)
            raise ValueError(
                f"{name} has a hook or a forward of its own, which the packed path would go around: "
                "move it to a layer or to a projection"
            )
