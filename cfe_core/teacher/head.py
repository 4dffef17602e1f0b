"""A causal model's NLL from the states that enter its output layer, so that no logits are held."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from cfe_core.hf.plain import is_plain
from cfe_core.ops.loss import cross_entropy, linear_cross_entropy


@torch.no_grad()
def plain_head(model: PreTrainedModel, token: Tensor) -> nn.Linear | None:
    """The output layer, if the logits are its product and nothing more.

    Configs have many names for scaling and soft-capping, so the model is asked: its head is made to
    return values that either would change. `token` is any input of shape [1, 1].
    """
    bare = head = model.get_output_embeddings()
    if _is_dispatched(head):
        bare = copy.copy(head)
        del bare.forward  # accelerate's, which only moves tensors
    if not is_plain(bare):
        return None
    ramp = torch.linspace(-200, 200, head.out_features).to(head.weight.dtype).view(1, 1, -1)
    with head.register_forward_hook(lambda _, __, output: ramp.to(output, copy=True)):
        logits = model(input_ids=token, use_cache=False).logits
    return head if torch.equal(logits.float().cpu(), ramp.float()) else None


@torch.no_grad()
def target_nll(
    model: PreTrainedModel,
    head: nn.Linear | None,
    inputs: dict[str, Any],
    predicting: Tensor,
    targets: Tensor,
) -> Tensor:
    """Of each target, at the place `predicting` in the flattened inputs. `head` is `plain_head`'s."""
    if head is None:
        logits = model(**inputs, use_cache=False).logits.flatten(0, 1)
        return cross_entropy(logits[predicting], targets.to(logits.device), reduction="none")

    taken = []

    def take_states(_: nn.Module, arguments: tuple[Tensor]) -> Tensor:
        taken.append(arguments[0].flatten(0, 1)[predicting])
        return arguments[0][:, :0]  # the head gets no tokens, and makes no logits

    with head.register_forward_pre_hook(take_states):
        model(**inputs, use_cache=False)
    with _weights_at_hand(head):
        states, targets = (x.to(head.weight.device) for x in (taken[0], targets))
        return linear_cross_entropy(states, head.weight, targets, bias=head.bias, reduction="none")


def _is_dispatched(head: nn.Module) -> bool:
    return type(getattr(head, "_hf_hook", None)).__name__ == "AlignDevicesHook"


def _weights_at_hand(head: nn.Linear) -> AbstractContextManager[None]:
    """A device map may keep them in the host's memory or on the disk."""
    if not _is_dispatched(head):
        return nullcontext()
    from accelerate.utils import align_module_device  # type: ignore[import-untyped]

    return align_module_device(head)
