"""Compiling and checkpointing a model block by block."""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer


def blocks(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def wrap_blocks(model: nn.Module, compiled: bool, checkpointed: bool) -> None:
    """FSDP's hooks stay outside of both. The compiler goes innermost: it cannot trace a stock block's side
    effects within a checkpoint, and would silently leave the block as it is."""
    for block in blocks(model):
        if compiled:
            block.forward = torch.compile(block.forward)
        if checkpointed:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
