"""The losses as modules. They hold settings only: the output layer stays the model's own."""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.loss import CFELossOutput, cfe_loss, cross_entropy, linear_cross_entropy

__all__ = ["CFELoss", "CrossEntropyLoss", "LinearCrossEntropyLoss"]


class _SmoothedLoss(torch.nn.Module):
    _SETTINGS: tuple[str, ...] = ("label_smoothing", "smoothing", "ignore_index", "reduction")

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        smoothing: str = "torch",
        ignore_index: int = -100,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        self.label_smoothing, self.smoothing = label_smoothing, smoothing
        self.ignore_index, self.reduction = ignore_index, reduction

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SETTINGS}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


class CrossEntropyLoss(_SmoothedLoss):
    """`cross_entropy`. The vocabulary is the last axis of the logits."""

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(logits, target, **self._settings())


class LinearCrossEntropyLoss(_SmoothedLoss):
    """`linear_cross_entropy`."""

    def forward(self, hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(hidden, weight, target, bias=bias, **self._settings())


class CFELoss(_SmoothedLoss):
    """`cfe_loss`."""

    _SETTINGS = (*_SmoothedLoss._SETTINGS, "margin")

    def __init__(self, *, label_smoothing: float = 0.1, margin: float = 0.1, **settings: Any) -> None:
        super().__init__(label_smoothing=label_smoothing, **settings)
        self.margin = margin

    def forward(
        self,
        hidden: Tensor,
        fluency_hidden: Tensor,
        weight: Tensor,
        target: Tensor,
        teacher_nll: Tensor,
        bias: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> CFELossOutput:
        return cfe_loss(
            hidden, fluency_hidden, weight, target, teacher_nll, bias=bias, groups=groups, **self._settings()
        )
