"""Whether a module may be gone around, by reading its weights instead of calling it."""

import torch
from torch import nn


def is_intercepted(module: nn.Module) -> bool:
    """Whether anything but its class's forward runs when the module is called."""
    hooks = (
        *module._forward_pre_hooks.values(),
        *module._forward_hooks.values(),
        *module._backward_pre_hooks.values(),
        *module._backward_hooks.values(),
    )
    # transformers leaves idle hooks behind once it has been asked for attentions or hidden states.
    return "forward" in vars(module) or any(
        getattr(hook, "__module__", None) != "transformers.utils.output_capturing" for hook in hooks
    )


def is_plain(module: nn.Module, kind: type[nn.Module] = nn.Linear) -> bool:
    """False for LoRA, quantised, sharded, parametrised and hooked modules, which must be called."""
    return (
        type(module) is kind
        and type(module.weight) in (nn.Parameter, torch.Tensor)
        and not is_intercepted(module)
    )
