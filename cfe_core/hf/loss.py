"""A patched model's loss, from decoder states or from logits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import Seq2SeqLMOutput

from cfe_core.hf.families import family_of
from cfe_core.hf.plain import is_plain
from cfe_core.ops.loss import CFELossOutput, cfe_loss, cfe_loss_of_logits, cross_entropy, linear_cross_entropy
from cfe_core.packed import IGNORE, PackedPairs

_CACHED = 1 << 20  # elements over which a pass costs less than a launch


@dataclass
class PackedOutput(Seq2SeqLMOutput):
    """A packed step's `loss`, without logits, and the detached parts that `CFELossOutput` describes."""

    mle: Tensor | None = None
    hinge: Tensor | None = None
    fluency_nll: Tensor | None = None
    open_share: Tensor | None = None


class Targets(NamedTuple):
    """What a call gives for the loss. The first three are [batch, length]."""

    labels: Tensor
    teacher_nll: Tensor | None
    groups: Tensor | None
    tokens: Tensor | int | None  # what the sum is divided by, if not the number of labels


class LossSettings(NamedTuple):
    label_smoothing: float
    smoothing: str
    margin: float

    def smoothed(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing, "smoothing": self.smoothing, "reduction": "sum"}

    def hinged(self, groups: Tensor | None) -> dict[str, Any]:
        return self.smoothed() | {"margin": self.margin, "groups": groups}


def _logits_bias(model: Any) -> Tensor | None:
    return model.final_logits_bias[0] if family_of(model).logits_bias else None


def _logits(head: Any, bias: Tensor | None, states: Tensor) -> Tensor:
    return head(states) if bias is None else head(states) + bias


def logits_of(model: Any, states: Tensor) -> Tensor:
    return _logits(model.lm_head, _logits_bias(model), states)


def sums_from_states(
    model: Any, settings: LossSettings, states: Tensor, batch: PackedPairs
) -> dict[str, Tensor]:
    """The loss and its detached parts, each summed over the tokens."""
    targets = batch.labels, batch.teacher_nll, batch.groups
    return head_sums(model.lm_head, _logits_bias(model), settings, states, *targets)


def head_sums(
    head: Any,
    bias: Tensor | None,
    settings: LossSettings,
    states: Tensor,
    labels: Tensor,
    teacher_nll: Tensor | None = None,
    groups: Tensor | None = None,
) -> dict[str, Tensor]:
    """The same for any head, and a bias that the model adds after it. CFE's two passes are stacked."""

    def passes(x: Tensor) -> list[Tensor]:
        return [x] if teacher_nll is None else [*x.unflatten(0, (2, len(labels)))]

    if not is_plain(head) or _is_cheaper_unfused(head.weight, len(states)):
        return sums_from_logits(settings, passes(_logits(head, bias, states)), labels, teacher_nll, groups)
    if head.bias is not None:
        bias = head.bias if bias is None else bias + head.bias
    if teacher_nll is None:
        return plain_sums(linear_cross_entropy(states, head.weight, labels, bias=bias, **settings.smoothed()))
    first, second = passes(states)
    options = settings.hinged(groups)
    return _contrastive(cfe_loss(first, second, head.weight, labels, teacher_nll, bias=bias, **options))


def _is_cheaper_unfused(weight: Tensor, rows: int) -> bool:
    """A few rows' logits cost less than the fused loss's launches, or its passes over a gradient."""
    if weight.is_cpu and weight.dtype == torch.float32:
        return False
    return weight.requires_grad and weight.numel() - 2 * rows * len(weight) > _CACHED


def sums_from_logits(
    settings: LossSettings,
    logits: list[Tensor],
    labels: Tensor,
    teacher_nll: Tensor | None = None,
    groups: Tensor | None = None,
) -> dict[str, Tensor]:
    """The same, from each pass's logits."""
    if teacher_nll is None:
        return plain_sums(cross_entropy(logits[0], labels, **settings.smoothed()))
    return _contrastive(
        cfe_loss_of_logits(logits[0], logits[1], labels, teacher_nll, **settings.hinged(groups))
    )


def plain_sums(loss: Tensor) -> dict[str, Tensor]:
    return {"loss": loss, "mle": loss.detach()}


def _contrastive(result: CFELossOutput) -> dict[str, Tensor]:
    parts = result._asdict()
    return {"loss": parts.pop("total"), **parts}


def divisor(labels: Tensor, tokens: Tensor | int | None) -> Tensor | int:
    """`tokens`, which a trainer counts over ranks and accumulated batches, or else the labels. Never 0."""
    tokens = (labels != IGNORE).sum() if tokens is None else tokens
    return tokens.to(labels.device).reshape(()).clamp(min=1) if torch.is_tensor(tokens) else max(tokens, 1)


def per_token(sums: dict[str, Tensor], labels: Tensor, tokens: Tensor | int | None) -> dict[str, Tensor]:
    count = divisor(labels, tokens)
    return {name: value if name == "open_share" else value / count for name, value in sums.items()}
