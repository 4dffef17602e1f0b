"""The kinds of model that can be patched. Each is a module with these names:

ARCHITECTURES      the stock classes
AS_STOCK           the inputs that keep the patched parts stock, for a call without labels
check_config       raises for a model that would be computed differently
parts              the modules below the model that are patched, each with its methods
fast_paths         which of them the model has now
labelled_forward   a call with labels
packed_forward     a call with a batch that is packed already
"""

from types import ModuleType
from typing import Any

from torch import nn

from cfe_core.hf import causal, padded, translator

_KINDS = {name: kind for kind in (translator, padded, causal) for name in kind.ARCHITECTURES}


def kind_of(model_class: type) -> Any:
    return next((_KINDS[base.__name__] for base in model_class.__mro__ if base.__name__ in _KINDS), None)


def find(model: nn.Module) -> tuple[Any, ModuleType]:
    """The `transformers` model, which is `model` or within it, and its kind."""
    for module in model.modules():
        if kind := kind_of(type(module)):
            return module, kind
    raise TypeError(f"patch supports {', '.join(_KINDS)}; got {type(model).__name__}")
