"""From a padded batch to a packed one that gives the same loss."""

from typing import Any

import torch
from torch import Tensor, nn

from cfe_core.hf.families import family_of
from cfe_core.ops.checks import check_tensor
from cfe_core.ops.hinge import number_runs
from cfe_core.packed import IGNORE, PackedPairs, PackedText

_RECORDING = ("output_attentions", "output_hidden_states")  # which the config may ask for too
_WITHOUT_EFFECT = ("use_cache", "return_dict")


def unpackable(model: Any, inputs: dict[str, Any], names: tuple[str, ...]) -> str | None:
    """The first input without one of these names that would have an effect."""
    for name, value in ({name: getattr(model.config, name) for name in _RECORDING} | inputs).items():
        unset = value is None or (isinstance(value, int) and not value)
        if not unset and name not in (*names, *_WITHOUT_EFFECT):
            return name
    return None


def packable(model: Any, inputs: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """The inputs with these names. Any other that would have an effect is refused."""
    if name := unpackable(model, inputs, names):
        raise ValueError(f"a patched model's training step cannot take {name}: leave it out, or call eval()")
    return {name: inputs.get(name) for name in names}


def check_pairs(
    input_ids: Tensor,
    decoder_input_ids: Tensor,
    labels: Tensor,
    teacher_nll: Tensor | None,
    groups: Tensor | None,
) -> None:
    check_tensor("input_ids", input_ids, integer=True)
    if input_ids.dim() != 2 or len(input_ids) != len(labels):
        raise ValueError(
            f"input_ids and labels must be [batch, length]; "
            f"got {list(input_ids.shape)} and {list(labels.shape)}"
        )
    check_tensor("decoder_input_ids", decoder_input_ids, labels.shape, integer=True)
    if teacher_nll is not None:
        check_tensor("teacher_nll", teacher_nll, labels.shape, labels.device)
    if groups is not None:
        check_tensor("groups", groups, labels.shape, labels.device, integer=True)


@torch.compiler.disable  # the host's work: the compiler would break its graph at every line
def unpad(
    model: Any,
    input_ids: Tensor,
    decoder_input_ids: Tensor,
    labels: Tensor,
    attention_mask: Tensor | None = None,
    decoder_attention_mask: Tensor | None = None,
    teacher_nll: Tensor | None = None,
    groups: Tensor | None = None,
) -> PackedPairs:
    """Drops the masked source tokens, and the decoder inputs that no label depends on."""
    check_pairs(input_ids, decoder_input_ids, labels, teacher_nll, groups)
    if has_neftune(model.get_encoder().embed_tokens):
        raise ValueError(
            "a packed encoder-decoder cannot take neftune_noise_alpha, whose noise needs padding"
        )
    # The host decides what stays. These copies are the step's only waits for the device.
    source_kept = host_mask("attention_mask", attention_mask, input_ids)
    visible = host_mask("decoder_attention_mask", decoder_attention_mask, labels)
    counted = labels.cpu() != IGNORE
    if (counted & ~visible).any():
        raise ValueError(
            "decoder_attention_mask hides a position that has a label, which a packed batch cannot "
            f"express: set that label to {IGNORE}, or leave the mask out"
        )
    if (counted.any(1) & ~source_kept.any(1)).any():
        raise ValueError(f"attention_mask hides a whole source that has labels: set those to {IGNORE}")
    decoder_kept = visible & up_to_the_last(counted)

    source, _ = _pack(model, input_ids, source_kept)
    decoder, index = _pack(model, decoder_input_ids, decoder_kept)
    if teacher_nll is not None:
        teacher_nll = teacher_nll.take(index)
    if groups is not None:
        groups = number_runs(groups, labels != IGNORE)[index]
    lengths = torch.stack([source_kept.sum(1), decoder_kept.sum(1)])
    longest = source.span, decoder.span
    return PackedPairs.of(
        source, decoder, labels.take(index), teacher_nll, groups, lengths, longest, dtype_of(model)
    )


def up_to_the_last(counted: Tensor) -> Tensor:
    """The decoder inputs, [batch, length], that a counted label may depend on."""
    return counted.flip(1).cumsum(1).flip(1) > 0


def dtype_of(model: nn.Module) -> torch.dtype:
    """`model.dtype` fails in `nn.DataParallel`'s replicas, which list no parameters."""
    return next(module.weight.dtype for module in model.modules() if isinstance(module, nn.Embedding))


def has_neftune(table: Any) -> bool:
    return hasattr(table, "neftune_noise_alpha")


def host_mask(name: str, mask: Tensor | None, ids: Tensor) -> Tensor:
    if mask is None:
        return torch.ones(ids.shape, dtype=torch.bool, device="cpu")
    if mask.shape != ids.shape:
        raise ValueError(
            f"{name} must have shape {list(ids.shape)} for a packed step; got {list(mask.shape)}"
        )
    return mask.cpu().bool()


def _pack(model: Any, ids: Tensor, kept: Tensor) -> tuple[PackedText, Tensor]:
    index = kept.reshape(-1).nonzero()[:, 0].to(ids.device, non_blocking=True)
    if family_of(model).counts_positions:
        real = ids != model.config.pad_token_id
        positions = (real.cumsum(1) * real - 1).take(index)
    else:
        positions = index % ids.shape[1]
    return PackedText(ids.take(index), positions, ids.shape[1]), index
