"""What a patched encoder-decoder does with a call that has labels."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from cfe_core.hf.encoder_decoder import decoder_states
from cfe_core.hf.families import FAMILIES, decoder_inputs
from cfe_core.hf.layer import LayerPlan, packed_layer
from cfe_core.hf.loss import PackedOutput, per_token, sums_from_logits, sums_from_states
from cfe_core.hf.plain import is_intercepted
from cfe_core.hf.subclasses import has_stock_forward
from cfe_core.hf.unpad import packable, unpad
from cfe_core.packed import PackedPairs

ARCHITECTURES = [family.architecture for family in FAMILIES.values()]
_PACKABLE = ("input_ids", "attention_mask", "decoder_input_ids", "decoder_attention_mask")


def parts(model: Any) -> list[nn.Module]:
    return [*model.model.encoder.layers, *model.model.decoder.layers]


def part_methods(stock: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, packed: LayerPlan | None = None, **kwargs: Any) -> Any:
        return stock.forward(self, *args, **kwargs) if packed is None else packed_layer(self, packed, *args)

    return {"forward": forward}


def packed_forward(model: Any, batch: PackedPairs, tokens: Tensor | int | None) -> PackedOutput:
    _refuse_intercepted(model)
    sums = sums_from_states(model, model.cfe_settings, decoder_states(model, batch), batch)
    return PackedOutput(**per_token(sums, batch.labels, tokens))


def labelled_forward(
    model: Any,
    stock: Callable[..., Any],
    inputs: dict[str, Any],
    labels: Tensor,
    teacher_nll: Tensor | None,
    groups: Tensor | None,
    tokens: Tensor | int | None,
) -> Any:
    if inputs.get("decoder_input_ids") is None and inputs.get("decoder_inputs_embeds") is None:
        inputs["decoder_input_ids"] = decoder_inputs(model, labels)
    if model.training:
        given = packable(model, inputs, _PACKABLE)
        return packed_forward(
            model, unpad(model, labels=labels, teacher_nll=teacher_nll, groups=groups, **given), tokens
        )
    inputs["use_cache"] = False
    output = stock(**inputs)
    logits = [output.logits]
    if teacher_nll is not None:
        ones = output.logits.new_ones(len(labels), 1, model.config.d_model, dtype=model.dtype)
        logits.append(stock(**inputs | {"encoder_outputs": (ones,), "attention_mask": None}).logits)
    sums = sums_from_logits(model.cfe_settings, logits, labels, teacher_nll, groups)
    return type(output)(loss=per_token(sums, labels, tokens)["loss"], **output)


def _refuse_intercepted(model: Any) -> None:
    """The packed forward calls the layers and their parts, but none of these modules."""
    stacks = model.model.encoder, model.model.decoder
    attentions = [
        getattr(x, name) for x in parts(model) for name in ("self_attn", "encoder_attn") if hasattr(x, name)
    ]
    for module in (model.model, *stacks, *attentions):
        if is_intercepted(module) or not has_stock_forward(module):
            name = next(name for name, candidate in model.named_modules() if candidate is module)
            raise ValueError(
                f"{name} has a hook or a forward of its own, which the packed path would go around: "
                "move it to a layer or to a projection"
            )
