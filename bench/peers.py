"""Why a peer did not run, and whether its result is ours."""

from collections.abc import Callable
from typing import Any

import torch

Work = Callable[[], Any]


class Unavailable(Exception):
    """Why a peer cannot run here, in words for the results."""


def absent(reason: str) -> Callable[[], Work]:
    """In the place of a peer's builder."""

    def build() -> Work:
        raise Unavailable(reason)

    return build


NEEDS_A_GPU = absent("needs a GPU")


def reason_for(error: Exception) -> str:
    """Other people's messages may hold paths, so the results keep only the kind of their errors."""
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    return str(error) if isinstance(error, Unavailable) else f"it raised {type(error).__name__}"


def within(result: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """By the error's norm, as a share of the expected value's."""
    return bool((result.float() - expected.float()).norm() <= tolerance * expected.float().norm())
