"""What a patched encoder-decoder that runs packed does with a call that has labels."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from cfe_core.hf.encoder_decoder import decoder_states
from cfe_core.hf.families import FAMILIES, family_of, shifted
from cfe_core.hf.layer import LayerPlan, packed_layer
from cfe_core.hf.loss import PackedOutput, Targets, per_token, sums_from_logits, sums_from_states
from cfe_core.hf.plain import is_fusable, refuse_intercepted, refuse_own_attention
from cfe_core.hf.subclasses import Methods
from cfe_core.hf.unpad import packable, unpad
from cfe_core.packed import PackedPairs

ARCHITECTURES = [family.architecture for family in FAMILIES.values()]
AS_STOCK: dict[str, Any] = {}
INPUTS = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")


def check_config(config: Any) -> None:
    """The packed layers compute whatever it asks for."""


def parts(model: Any) -> list[tuple[nn.Module, Methods]]:
    """The layers, within whatever wraps them. PEFT's wrapper holds a copy beside the original."""
    slots = *model.model.encoder.layers, *model.model.decoder.layers
    return [(layer, _layer_methods) for slot in slots for layer in _layers_in(slot) or [slot]]


def _layers_in(module: nn.Module) -> list[nn.Module]:
    if "final_layer_norm" in module._modules:
        return [module]
    return [layer for child in module.children() for layer in _layers_in(child)]


def _layer_methods(stock: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, packed: LayerPlan | None = None, **kwargs: Any) -> Any:
        return stock.forward(self, *args, **kwargs) if packed is None else packed_layer(self, packed, *args)

    return {"forward": forward}


def fast_paths(model: Any) -> dict[str, bool]:
    always = dict.fromkeys(("no padding", "packed attention", "fused layers"), True)
    return always | {"fused loss": is_fusable(model.lm_head), "all-ones shortcut": True}


def packed_forward(model: Any, batch: PackedPairs, tokens: Tensor | int | None) -> PackedOutput:
    _refuse_intercepted(model)
    sums = sums_from_states(model, model.cfe_settings, decoder_states(model, batch), batch)
    return PackedOutput(**per_token(sums, batch.labels, tokens))


def labelled_forward(model: Any, stock: Callable[..., Any], inputs: dict[str, Any], targets: Targets) -> Any:
    labels, teacher_nll, groups, tokens = targets
    if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
        inputs["decoder_input_ids"] = shifted(model.config, labels, family_of(model).starts_with_last_label)
    if not model.training:
        return evaluated(model, stock, inputs, targets)
    given = packable(model, inputs, INPUTS)
    batch = unpad(model, labels=labels, teacher_nll=teacher_nll, groups=groups, **given)
    return packed_forward(model, batch, tokens)


def evaluated(model: Any, stock: Callable[..., Any], inputs: dict[str, Any], targets: Targets) -> Any:
    """Any encoder-decoder's stock outputs, with our loss."""
    labels, teacher_nll, groups, tokens = targets
    inputs["use_cache"] = False
    output = stock(model, **inputs)
    logits = [output.logits]
    if teacher_nll is not None:
        ones = torch.ones_like(output.encoder_last_hidden_state[:, :1])
        logits.append(stock(model, **inputs | {"encoder_outputs": (ones,), "attention_mask": None}).logits)
    sums = sums_from_logits(model.cfe_settings, logits, labels, teacher_nll, groups)
    return type(output)(loss=per_token(sums, labels, tokens)["loss"], **output)


@torch.compiler.disable
def _refuse_intercepted(model: Any) -> None:
    """The packed forward calls the layers and their parts, but none of these modules."""
    names = "self_attn", "encoder_attn"
    attentions = [getattr(layer, name) for layer, _ in parts(model) for name in names if hasattr(layer, name)]
    refuse_intercepted(model, [model.model, model.model.encoder, model.model.decoder, *attentions])
    refuse_own_attention(model)
