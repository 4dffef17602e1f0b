"""A patched model's loss, from decoder states or from logits."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import Seq2SeqLMOutput

from cfe_core.hf.families import family_of
from cfe_core.hf.plain import is_plain
from cfe_core.ops.loss import cfe_hinge, cfe_loss, cross_entropy, linear_cross_entropy
from cfe_core.packed import IGNORE, PackedPairs


@dataclass
class PackedOutput(Seq2SeqLMOutput):
    """A packed step's `loss`, without logits, and the detached parts that `CFELossOutput` describes."""

    mle: Tensor | None = None
    hinge: Tensor | None = None
    fluency_nll: Tensor | None = None
    open_share: Tensor | None = None


class LossSettings(NamedTuple):
    label_smoothing: float
    smoothing: str
    margin: float

    def smoothed(self) -> dict[str, Any]:
        return {"label_smoothing": self.label_smoothing, "smoothing": self.smoothing, "reduction": "sum"}


def _logits_bias(model: Any) -> Tensor | None:
    return model.final_logits_bias[0] if family_of(model).logits_bias else None


def logits_of(model: Any, states: Tensor) -> Tensor:
    bias = _logits_bias(model)
    return model.lm_head(states) if bias is None else model.lm_head(states) + bias


def sums_from_states(
    model: Any, settings: LossSettings, states: Tensor, batch: PackedPairs
) -> dict[str, Tensor]:
    """The loss and its detached parts, each summed over the tokens."""
    head, labels, bias = model.lm_head, batch.labels, _logits_bias(model)
    passes = [states] if batch.teacher_nll is None else [*states.unflatten(0, (2, len(labels)))]
    if not is_plain(head):
        logits = [logits_of(model, x) for x in passes]
        return sums_from_logits(settings, logits, labels, batch.teacher_nll, batch.groups)
    if head.bias is not None:
        bias = head.bias if bias is None else bias + head.bias
    if batch.teacher_nll is None:
        loss = linear_cross_entropy(states, head.weight, labels, bias=bias, **settings.smoothed())
        return {"loss": loss, "mle": loss.detach()}
    options: dict[str, Any] = settings.smoothed() | {
        "bias": bias,
        "margin": settings.margin,
        "groups": batch.groups,
    }
    parts = cfe_loss(passes[0], passes[1], head.weight, labels, batch.teacher_nll, **options)._asdict()
    return {"loss": parts.pop("total"), **parts}


def sums_from_logits(
    settings: LossSettings,
    logits: list[Tensor],
    labels: Tensor,
    teacher_nll: Tensor | None,
    groups: Tensor | None,
) -> dict[str, Tensor]:
    """The same, from each pass's logits."""
    mle = cross_entropy(logits[0], labels, **settings.smoothed())
    if teacher_nll is None:
        return {"loss": mle, "mle": mle.detach()}
    hinge = cfe_hinge(logits[1], labels, teacher_nll, margin=settings.margin, groups=groups, reduction="sum")
    return {"loss": mle + hinge, "mle": mle.detach(), "hinge": hinge.detach()}


def per_token(sums: dict[str, Tensor], labels: Tensor, tokens: Tensor | int | None) -> dict[str, Tensor]:
    """Divides by `tokens`, which a trainer counts over ranks and accumulated batches, or by the labels."""
    tokens = (labels != IGNORE).sum() if tokens is None else tokens
    divisor = tokens.to(labels.device).reshape(()).clamp(min=1) if torch.is_tensor(tokens) else max(tokens, 1)
    return {name: value if name == "open_share" else value / divisor for name, value in sums.items()}
