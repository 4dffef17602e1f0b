"""Gives one module a subclass with other methods.

A subclass, unlike a replaced method, follows the module into copies and replicas, and leaves
`transformers` its own way of checkpointing a layer.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

Methods = Callable[[Any], dict[str, Any]]  # given the stock class
LISTENER = "cfe_listener"  # a model's attribute that hears of each CFE step: the run's, so no copy has it


class Patched:
    """Marks the subclasses, and lets `pickle` and `copy` rebuild them."""

    _recipe: tuple[Any, ...]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        state: Any = self.__getstate__()
        return _blank, self._recipe, {name: value for name, value in state.items() if name != LISTENER}


def has_stock_forward(module: nn.Module) -> bool:
    return type(module).forward.__module__.startswith("transformers.models.")


def swap_class(module: Any, methods: Methods) -> None:
    module.__class__ = _subclass(module.__class__, methods)


def restore_class(module: Any) -> None:
    if isinstance(module, Patched):
        module.__class__ = _without_patch(type(module))


def _without_patch(cls: Any) -> Any:
    if not issubclass(cls, Patched):
        return cls
    if "_recipe" in vars(cls):
        return cls._recipe[0]
    # FSDP2 has given the module a subclass of ours.
    return type(cls.__name__, tuple(map(_without_patch, cls.__bases__)), dict(vars(cls)))


def by_name(method: Callable[..., Any]) -> Callable[[tuple[Any, ...]], dict[str, Any]]:
    """A function that names the method's positional arguments."""
    names = list(inspect.signature(method).parameters)[1:]
    return lambda args: dict(zip(names, args, strict=False))


def _blank(*recipe: Any) -> object:
    return object.__new__(_subclass(*recipe))


@functools.cache
def _subclass(stock: type, methods: Methods) -> type:
    # The stock name and module, by which transformers saves the model and looks up what it can do.
    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__, "_recipe": (stock, methods)}
    return type(stock.__name__, (stock, Patched), names | methods(stock))
