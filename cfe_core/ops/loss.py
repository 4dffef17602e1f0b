"""The public losses: argument checks, smoothing conventions and reductions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from cfe_core.ops.checks import check_finite, check_reduction, check_smoothing, check_tensor, product_dtype
from cfe_core.ops.head import d_weight_dtype
from cfe_core.ops.hinge import Hinge, number_runs
from cfe_core.ops.linear_loss import summed_losses, token_losses
from cfe_core.ops.logit_loss import logit_losses
from cfe_core.ops.targets import SKIP, kernel_targets
from cfe_kernels.precision import wide


class CFELossOutput(NamedTuple):
    """`total` carries the gradient. The rest is detached, for logs."""

    total: Tensor  # mle + hinge
    mle: Tensor  # the translation pass's smoothed NLL
    hinge: Tensor
    fluency_nll: Tensor  # the second pass's NLL, of the tokens in the hinge, reduced like the others
    open_share: Tensor  # the share of those tokens whose hinge is open; always a scalar


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    label_smoothing: float = 0.0,
    smoothing: str = "torch",
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Label-smoothed NLL of `logits` [..., vocabulary] at `target` [...], in float32 or wider.

    `smoothing="fairseq"` spreads `label_smoothing` over the other tokens, "torch" over all of them.
    "mean" divides by the number of targets that are not ignored, and is 0 when there are none.
    """
    rows = _rows("logits", logits)
    tokens = _Tokens.of(logits, logits.shape[-1], target, None, ignore_index, reduction)
    epsilon = torch_smoothing(label_smoothing, smoothing, logits.shape[-1])
    return tokens.reduce(logit_losses(rows, tokens.target, epsilon))


def cfe_hinge(
    logits: Tensor,
    target: Tensor,
    teacher_nll: Tensor,
    *,
    margin: float = 0.1,
    groups: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """max(0, margin + nll − teacher_nll) for each token; `teacher_nll` and `groups` are like `target`.

    With `groups`, each run of equal ids along the last axis is one hinge, on the sums over its tokens;
    under "none" they share its value equally. Ignored tokens end no run. A `teacher_nll` of +inf leaves
    a token out of the hinge and of its group, but not out of the mean.
    """
    rows = _rows("logits", logits)
    tokens = _Tokens.of(logits, logits.shape[-1], target, teacher_nll, ignore_index, reduction)
    hinge = tokens.hinge(teacher_nll, groups, margin, logits.dtype)
    return tokens.reduce(hinge(logit_losses(rows, hinge.target, 0.0))[0])


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.0,
    smoothing: str = "torch",
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, without ever holding all the logits."""
    layer = _Layer.of(weight, bias, hidden=hidden)
    tokens = _Tokens.of(hidden, len(weight), target, None, ignore_index, reduction)
    epsilon = torch_smoothing(label_smoothing, smoothing, len(weight))
    return layer.losses(tokens, hidden, epsilon, None, None)[0]


def linear_cfe_hinge(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    teacher_nll: Tensor,
    *,
    bias: Tensor | None = None,
    margin: float = 0.1,
    groups: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """`cfe_hinge(F.linear(hidden, weight, bias), ...)`, without ever holding all the logits."""
    layer = _Layer.of(weight, bias, hidden=hidden)
    tokens = _Tokens.of(hidden, len(weight), target, teacher_nll, ignore_index, reduction)
    return layer.losses(tokens, None, 0.0, hidden, tokens.hinge(teacher_nll, groups, margin, layer.dtype))[0]


def cfe_loss(
    hidden: Tensor,
    fluency_hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    teacher_nll: Tensor,
    *,
    bias: Tensor | None = None,
    label_smoothing: float = 0.1,
    smoothing: str = "torch",
    margin: float = 0.1,
    groups: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> CFELossOutput:
    """`linear_cross_entropy` of `hidden` plus `linear_cfe_hinge` of `fluency_hidden`, the second pass."""
    layer = _Layer.of(weight, bias, hidden=hidden, fluency_hidden=fluency_hidden)
    check_tensor("fluency_hidden", fluency_hidden, hidden.shape)
    tokens = _Tokens.of(hidden, len(weight), target, teacher_nll, ignore_index, reduction)
    hinge = tokens.hinge(teacher_nll, groups, margin, layer.dtype)
    epsilon = torch_smoothing(label_smoothing, smoothing, len(weight))
    total, mle, nll = layer.losses(tokens, hidden, epsilon, fluency_hidden, hinge)
    assert mle is not None and nll is not None
    return tokens.with_parts(total, mle, nll, hinge)


def cfe_loss_of_logits(
    logits: Tensor,
    fluency_logits: Tensor,
    target: Tensor,
    teacher_nll: Tensor,
    *,
    label_smoothing: float,
    smoothing: str,
    margin: float,
    groups: Tensor | None,
    reduction: str,
) -> CFELossOutput:
    """`cfe_loss` for a head that must be called, from each pass's logits."""
    tokens = _Tokens.of(logits, logits.shape[-1], target, teacher_nll, -100, reduction)
    hinge = tokens.hinge(teacher_nll, groups, margin, logits.dtype)
    epsilon = torch_smoothing(label_smoothing, smoothing, logits.shape[-1])
    mle = logit_losses(_rows("logits", logits), tokens.target, epsilon)
    nll = logit_losses(_rows("fluency_logits", fluency_logits), hinge.target, 0.0)
    return tokens.with_parts(tokens.reduce(mle + hinge(nll)[0]), mle, nll, hinge)


def _rows(name: str, tensor: Tensor) -> Tensor:
    check_tensor(name, tensor)
    if tensor.dim() == 0 or tensor.shape[-1] == 0:
        raise ValueError(f"{name} must have a last axis that is not empty; got shape {list(tensor.shape)}")
    return tensor.reshape(-1, tensor.shape[-1])


def torch_smoothing(label_smoothing: float, smoothing: str, vocabulary: int) -> float:
    """The smoothing in torch's convention."""
    check_smoothing(label_smoothing, smoothing)
    if smoothing == "fairseq" and vocabulary > 1:
        return label_smoothing * vocabulary / (vocabulary - 1)
    return float(label_smoothing)


class _Tokens(NamedTuple):
    """Checked targets, and the reduction over them."""

    target: Tensor
    shape: torch.Size
    divisor: Tensor | None
    reduction: str

    @staticmethod
    def of(
        inputs: Tensor,
        vocabulary: int,
        target: Tensor,
        teacher_nll: Tensor | None,
        ignore_index: int,
        reduction: str,
    ) -> "_Tokens":
        check_reduction(reduction)
        check_tensor("target", target, inputs.shape[:-1], inputs.device, integer=True)
        if teacher_nll is not None:
            check_tensor("teacher_nll", teacher_nll, target.shape, inputs.device)
            teacher_nll = teacher_nll.detach()
        flat = kernel_targets(target, teacher_nll, vocabulary, ignore_index)
        divisor = (flat != SKIP).sum().clamp(min=1) if reduction == "mean" else None
        return _Tokens(flat, target.shape, divisor, reduction)

    def hinge(self, teacher_nll: Tensor, groups: Tensor | None, margin: float, dtype: torch.dtype) -> Hinge:
        check_tensor("teacher_nll", teacher_nll)
        check_finite("margin", margin)
        runs = None
        if groups is not None:
            check_tensor("groups", groups, self.shape, self.target.device, integer=True)
            runs = number_runs(groups, self.target != SKIP)
        teacher_nll = teacher_nll.detach().reshape(-1).to(wide(dtype))
        return Hinge(
            torch.where(teacher_nll == math.inf, SKIP, self.target), teacher_nll, runs, float(margin)
        )

    def reduce(self, losses: Tensor) -> Tensor:
        if self.reduction == "none":
            return losses.view(self.shape)
        return losses.sum() if self.divisor is None else losses.sum() / self.divisor

    def with_parts(self, total: Tensor, mle: Tensor, nll: Tensor, hinge: Hinge) -> CFELossOutput:
        """From the reduced total, and each pass's NLL by token."""
        hinges, is_open = hinge(nll.detach())
        open_share = is_open.sum(dtype=nll.dtype) / (hinge.target != SKIP).sum().clamp(min=1)
        mle, hinges, nll = (self.reduce(part.detach()) for part in (mle, hinges, nll))
        return CFELossOutput(total, mle, hinges, nll, open_share)


class _Layer(NamedTuple):
    """A checked output layer, and the type of its products."""

    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype

    @staticmethod
    def of(weight: Tensor, bias: Tensor | None, **inputs: Tensor) -> "_Layer":
        check_tensor("weight", weight)
        for name, tensor in inputs.items():
            check_tensor(name, tensor, device=weight.device)
            if weight.dim() != 2 or weight.numel() == 0 or tensor.shape[-1:] != weight.shape[1:]:
                raise ValueError(
                    f"weight must be [vocabulary, width] and {name} [..., width]; "
                    f"got {list(weight.shape)} and {list(tensor.shape)}"
                )
        if bias is not None:
            check_tensor("bias", bias, weight.shape[:1], weight.device)
        return _Layer(weight, bias, product_dtype(**inputs, weight=weight))

    def losses(
        self,
        tokens: _Tokens,
        hidden: Tensor | None,
        epsilon: float,
        fluency_hidden: Tensor | None,
        hinge: Hinge | None,
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The reduced total of the passes that are given, and each pass's NLL by token."""
        weight, bias, dtype = self
        first, second = (None if x is None else x.reshape(-1, x.shape[-1]) for x in (hidden, fluency_hidden))
        if tokens.reduction != "none":
            inputs = first, second, weight, bias
            wanted = [torch.is_grad_enabled() and x is not None and x.requires_grad for x in inputs]
            terms = (None, None, None, 0.0) if hinge is None else hinge
            dtypes = dtype, d_weight_dtype(weight, tokens.target, dtype)
            total, mle, nll, *_ = summed_losses(
                *inputs, tokens.target, epsilon, None, *terms, *dtypes, wanted
            )
            return tokens.reduce(total), mle, nll
        mle = nll = None
        total = 0
        if first is not None:
            total = mle = token_losses(first, weight, bias, tokens.target, epsilon, dtype)
        if second is not None and hinge is not None:
            nll = token_losses(second, weight, bias, hinge.target, 0.0, dtype)
            total = total + hinge(nll)[0]
        return tokens.reduce(total), mle, nll
