"""The losses as modules. They hold settings only: the output layer stays the model's own."""

from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import check_finite, check_reduction, check_smoothing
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
        check_smoothing(label_smoothing, smoothing)
        check_reduction(reduction)
        self.label_smoothing, self.smoothing = label_smoothing, smoothing
        self.ignore_index, self.reduction = ignore_index, reduction

    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._SETTINGS}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._settings().items())


class CrossEntropyLoss(_SmoothedLoss):
    """`cross_entropy`, with the arguments of `torch.nn.CrossEntropyLoss`, for [tokens, vocabulary] logits.

    It refuses class weights, class probabilities as the target, and torch's layout for more axes, which has
    the classes second. Logits whose shape shows that the vocabulary is last may have any number of axes.
    """

    def __init__(
        self,
        weight: None = None,
        size_average: None = None,
        ignore_index: int = -100,
        reduce: None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        smoothing: str = "torch",
    ) -> None:
        if weight is not None:
            raise ValueError(
                'weight is not supported: use reduction="none", and weigh each loss by weight[target]'
            )
        if size_average is not None or reduce is not None:
            name = "reduce" if size_average is None else "size_average"
            raise ValueError(f"{name} is not supported: use reduction")
        super().__init__(
            label_smoothing=label_smoothing,
            smoothing=smoothing,
            ignore_index=ignore_index,
            reduction=reduction,
        )

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        if torch.is_tensor(input) and torch.is_tensor(target):
            if target.is_floating_point() and target.shape == input.shape:
                raise ValueError("class probabilities are not supported as the target: give class indices")
            if input.dim() > 2 and target.shape == (input.shape[0], *input.shape[2:]):
                raise ValueError(
                    f"logits of shape {list(input.shape)} may have their classes on axis 1, which is not "
                    "supported: reshape them to [tokens, vocabulary], and the target to [tokens]"
                )
        return cross_entropy(input, target, **self._settings())


class LinearCrossEntropyLoss(_SmoothedLoss):
    """`linear_cross_entropy`."""

    def forward(self, hidden: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear_cross_entropy(hidden, weight, target, bias=bias, **self._settings())


class CFELoss(_SmoothedLoss):
    """`cfe_loss`."""

    _SETTINGS = (*_SmoothedLoss._SETTINGS, "margin")

    def __init__(self, *, label_smoothing: float = 0.1, margin: float = 0.1, **settings: Any) -> None:
        super().__init__(label_smoothing=label_smoothing, **settings)
        check_finite("margin", margin)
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
