"""Warnings for training that is right, or what the user asked for, but probably not what was meant."""

import warnings

import torch
from torch import nn


@torch.compiler.disable
def warn_once(module: nn.Module, message: str) -> None:
    if message not in (given := vars(module).setdefault("_cfe_warnings", set())):
        given.add(message)
        warnings.warn(message, stacklevel=2)


def is_learning(module: nn.Module) -> bool:
    return module.training and torch.is_grad_enabled()
