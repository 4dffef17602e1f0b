"""A patched model's own methods. Its forward sends each call to the stock one, or to the model's kind."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from cfe_core.hf import causal
from cfe_core.hf.advice import is_learning, warn_once
from cfe_core.hf.kinds import kind_of
from cfe_core.hf.loss import Targets
from cfe_core.hf.subclasses import LISTENER, Patched, by_name
from cfe_core.ops.checks import check_tensor

SCORES = ("teacher_nll", "groups")
_BRING_A_HEAD = ("trl", "liger_kernel")  # packages that replace a model's forward, and call its backbone
_MOVE_SMOOTHING = (
    "If a Trainer removed the labels, move its label_smoothing_factor into patch(label_smoothing=...)"
)


def model_methods(stock: Any) -> dict[str, Any]:
    kind, named = kind_of(stock), by_name(stock.forward)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Patched):  # a trainer's wrapper keeps this function after `unpatch`
            return stock.forward(self, *args, **kwargs)
        return _forward(self, kind, stock.forward, **named(args), **kwargs)

    @functools.wraps(stock.generate)
    def generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        return stock.generate(self, *args, **{k: v for k, v in kwargs.items() if k not in SCORES})

    def set_attribute(self: Any, name: str, value: Any) -> None:
        if name == "forward" and hasattr(self, "cfe_settings"):
            check_smoothing_applies(value, self.cfe_settings.label_smoothing)
        if name == "peft_config":
            check_adapters(value)
        stock.__setattr__(self, name, value)

    def fast_paths(self: Any) -> tuple[str, ...]:
        lost = ["fused loss"] * brings_a_head(self.forward)
        return tuple(name for name, has in kind.fast_paths(self).items() if has and name not in lost)

    # Trainers read the signature to decide which columns of a data set to keep.
    *parameters, rest = inspect.signature(stock.forward).parameters.values()
    names = SCORES[:1] if kind is causal else SCORES  # a causal model must get the scores to refuse them
    extra = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in names]
    vars(forward).update(__signature__=inspect.Signature([*parameters, *extra, rest]), is_cfe=True)
    return {
        "forward": forward,
        "generate": generate,
        "__setattr__": set_attribute,
        "cfe_fast_paths": fast_paths,
        "extra_repr": lambda self: f"fast paths: {', '.join(fast_paths(self))}",
    }


def wrapped_by(function: Any) -> Iterator[Any]:
    """A function or a method's, and each that it wraps in turn."""
    while function is not None:
        yield getattr(function, "__func__", function)
        function = getattr(function, "__wrapped__", None)


def leads_to_ours(forward: Callable[..., Any]) -> bool:
    return any(hasattr(function, "is_cfe") for function in wrapped_by(forward))


def brings_a_head(forward: Callable[..., Any]) -> bool:
    """Whether this is, or wraps, a trainer's forward that computes its own loss from the backbone."""
    homes = (getattr(function, "__globals__", {}).get("__name__", "") for function in wrapped_by(forward))
    return any(home.partition(".")[0] in _BRING_A_HEAD for home in homes)


def check_smoothing_applies(forward: Callable[..., Any], label_smoothing: float) -> None:
    if label_smoothing and brings_a_head(forward):
        raise ValueError(
            f"this trainer computes its own loss, so patch's label_smoothing of {label_smoothing} would "
            "never be applied: leave it at 0, or train with transformers' Trainer and without Liger's loss"
        )


def check_adapters(peft_config: dict[str, Any]) -> None:
    """Most of PEFT's adapters act on each token alone. These read its row or column, or the whole batch."""
    for config in peft_config.values():
        activated = getattr(config, "alora_invocation_tokens", None)
        if activated or config.peft_type in ("LILY", "POLY"):
            name = "alora_invocation_tokens" if activated else type(config).__name__
            raise ValueError(
                f"an adapter with {name} depends on the batch's layout, which a patched model changes: "
                "train it without patch"
            )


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
    if packed is None:
        _check_scores(model, labels, teacher_nll, groups)
    if labels is None and packed is None:
        if is_learning(model):
            warn_once(model, f"A patched model is training without labels, at stock speed. {_MOVE_SMOOTHING}")
        return stock_forward(model, **inputs, **kind.AS_STOCK)

    _check_whole(model, kind)
    return_dict = inputs.pop("return_dict", None)
    if packed is not None:
        output = kind.packed_forward(model, packed, num_items_in_batch, **inputs)
    else:
        check_tensor("labels", labels, integer=True)
        if labels is None or labels.dim() != 2:
            raise ValueError("labels must be [batch, length]")
        stock = functools.partial(stock_forward, return_dict=True, **kind.AS_STOCK)
        targets = Targets(labels, teacher_nll, groups, num_items_in_batch)
        output = kind.labelled_forward(model, stock, inputs, targets)
        if not model.training and output.loss.requires_grad:
            _watch_for_learning(model, output.loss, teacher_nll)
        elif model.training and teacher_nll is not None and hasattr(model, LISTENER):
            getattr(model, LISTENER)(output, labels, num_items_in_batch)
    if model.config.return_dict if return_dict is None else return_dict:
        return output
    return (output.loss,) if output.logits is None else output.to_tuple()


def _check_scores(
    model: Any, labels: Tensor | None, teacher_nll: Tensor | None, groups: Tensor | None
) -> None:
    if teacher_nll is not None:
        if labels is None:
            raise ValueError(f"teacher_nll came without labels, so there is no CFE loss. {_MOVE_SMOOTHING}")
    elif groups is not None:
        raise ValueError("groups came without teacher_nll: something on the way dropped the teacher's scores")
    elif is_learning(model):
        _refuse_plain_training(model)


def _refuse_plain_training(model: Any) -> None:
    if getattr(model, "cfe_requires_scores", False):
        raise ValueError(
            "this model trains with CFE, and a batch came without teacher_nll: add the scores with "
            "cfe_core.teacher.add_scores, and see that no collator or wrapper drops them (try "
            "remove_unused_columns=False). For plain training, call cfe_core.hf.require_scores(model, False)"
        )


@torch.compiler.disable
def _check_whole(model: Any, kind: Any) -> None:
    if not hasattr(model, "cfe_settings") or not all(isinstance(x, Patched) for x, _ in kind.parts(model)):
        raise ValueError("this model, or one of its layers, was made after patch was called: patch it again")
    check_adapters(getattr(model, "peft_config", {}))  # `add_adapter` sets no attribute


@torch.compiler.disable
def _watch_for_learning(model: Any, loss: Tensor, teacher_nll: Tensor | None) -> None:
    """`from_pretrained` returns a model in eval mode, and Lightning leaves it so."""

    def on_backward(_: Tensor) -> None:
        if teacher_nll is None:
            _refuse_plain_training(model)
        warn_once(model, "A patched model is training in eval mode, at stock speed: call model.train()")

    loss.register_hook(on_backward)
