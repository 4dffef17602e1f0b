"""A view of an object with a few attributes replaced. The object, which others may share, never changes."""

from typing import Any


class Overlay:
    def __init__(self, base: Any, **replaced: Any) -> None:
        self._base = base
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """A module's forward over this view, without the module's hooks."""
        return type(self._base).forward(self, *args, **kwargs)


def replacing(base: Any, path: str, value: Any) -> Any:
    """A view of `base` in which the attribute at the dotted path is `value`."""
    name, _, rest = path.partition(".")
    return Overlay(base, **{name: replacing(getattr(base, name), rest, value) if rest else value})
