"""Dropout whose masks follow from a seed that torch's generator draws."""

from typing import Any

import torch
from torch import Tensor

from cfe_kernels import backend, choose


def _seed_device(device: torch.device, dtype: torch.dtype) -> torch.device:
    # The portable back end reads its seed on the host; a kernel reads it from device memory.
    return torch.device("cpu") if choose(device, dtype).name == "portable" else device


# All that `torch.compiler.assume_constant_result` does, without its second of importing the compiler.
vars(_seed_device)["_dynamo_marked_constant"] = True


def draw_seed(p: float, like: Tensor) -> Tensor | None:
    """A seed for the kernel that `like` gets. None without dropout.

    `manual_seed`, activation checkpointing and graph replay all govern it.
    """
    if not p:
        return None
    return torch.randint(1 << 62, (), device=_seed_device(like.device, like.dtype))


def dropout(x: Tensor, p: float) -> Tensor:
    """`F.dropout` of [rows, width] in training mode, keeping no mask, and many times faster on the CPU."""
    seed = draw_seed(p, x)
    return x if seed is None else _dropout(x, p, seed)


@torch.library.custom_op("cfe::dropout", mutates_args=())
def _dropout(x: Tensor, p: float, seed: Tensor) -> Tensor:
    return backend(x).activate(x.contiguous(), "identity", p, seed)


@_dropout.register_fake
def _(x: Tensor, p: float, seed: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def _keep_seed(ctx: Any, inputs: tuple[Tensor, float, Tensor], output: Tensor) -> None:
    ctx.p = inputs[1]
    ctx.save_for_backward(inputs[2])


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
    return _dropout(d_out, ctx.p, *ctx.saved_tensors), None, None


_dropout.register_autograd(_backward, setup_context=_keep_seed)
