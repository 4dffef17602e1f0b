"""Whether a module may be gone around, by reading its weights instead of calling it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from cfe_core.hf.subclasses import has_stock_forward

_MARKS_EMBEDDINGS = "transformers.modeling_utils", "make_inputs_require_grads"


def is_intercepted(module: nn.Module) -> bool:
    """Whether anything but its class's forward runs when the module is called."""
    hooks = (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    )
    return "forward" in vars(module) or not all(map(_is_harmless, hooks))


def _is_harmless(hook: object) -> bool:
    """transformers leaves idle hooks behind once it has been asked for attentions or hidden states.

    For checkpointing it also marks the outputs of the embeddings, which are always called.
    """
    home, name = getattr(hook, "__module__", None), getattr(hook, "__name__", None)
    return home == "transformers.utils.output_capturing" or (home, name) == _MARKS_EMBEDDINGS


def is_plain(module: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """False for LoRA, quantised, sharded, parametrised and hooked modules, which must be called."""
    return (
        type(module) is kind
        and type(module.weight) in (nn.Parameter, torch.Tensor)
        and not is_intercepted(module)
    )


def is_sharded(module: nn.Module) -> bool:
    """A linear layer that would be plain, if its weight were whole."""
    return type(module) is nn.Linear and isinstance(module.weight, DTensor) and not is_intercepted(module)


def is_fusable(head: nn.Module) -> bool:
    """As seen from outside a step: FSDP2 makes the weights of the model's own unit whole only within it."""
    return is_plain(head) or is_sharded(head)


def refuse_intercepted(model: nn.Module, skipped: Iterable[nn.Module]) -> None:
    """Raises unless these modules of the model can be left uncalled."""
    for module in skipped:
        if is_intercepted(module) or not has_stock_forward(module):
            name = next(name for name, candidate in model.named_modules() if candidate is module)
            raise ValueError(
                f"{name} has a hook or a forward of its own, which the packed path would go around: "
                "move it to a layer or to a projection"
            )


def refuse_own_attention(model: Any) -> None:
    """transformers' attention functions and the Hub's kernels compute what ours does. A user's need not."""
    name = model.config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get(name)
    if function is not None and "/" not in name and not function.__module__.startswith("transformers."):
        raise ValueError(
            f"the attn_implementation {name!r} is a function from {function.__module__}, which a patched "
            "model would go around: use one of transformers' own, or train without patch"
        )
