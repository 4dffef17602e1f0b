"""Launchers of `csrc/loss.cu`."""

import torch
from torch import Tensor

from cfe_kernels.cuda.launch import launch


def target_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor) -> Tensor:
    (vocabulary, width), out = weight.shape, hidden.new_empty(len(hidden), dtype=torch.float32)
    launch(
        "target_logits",
        hidden,
        hidden=hidden,
        weight=weight,
        bias=bias,
        target=target,
        out=out,
        rows=len(out),
        vocabulary=vocabulary,
        width=width,
    )
    return out


def softmax_rows(
    logits: Tensor,
    target: Tensor,
    smoothing: float,
    *,
    bias: Tensor | None = None,
    target_logit: Tensor | None = None,
    scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    (rows, vocabulary), loss = logits.shape, logits.new_empty(len(logits), dtype=torch.float32)
    launch(
        "softmax_rows",
        logits,
        logits=logits if logits.stride(1) == 1 else logits.contiguous(),
        bias=bias,
        out=out,
        target=target,
        target_logit=target_logit,
        scale=scale,
        loss=loss,
        rows=rows,
        vocabulary=vocabulary,
        smoothing=smoothing,
    )
    return loss
