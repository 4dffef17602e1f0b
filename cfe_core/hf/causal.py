"""What a patched causal language model does with a call that has labels.

Its backbone runs packed, and only the tokens that predict a label reach the head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from cfe_core.hf.advice import warn_once
from cfe_core.hf.backbone import INPUTS, attention_methods, backbone_methods, packed_states
from cfe_core.hf.loss import PackedOutput, Targets, head_sums, per_token, plain_sums, sums_from_logits
from cfe_core.hf.plain import is_fusable, is_sharded
from cfe_core.hf.subclasses import Methods
from cfe_core.hf.unpad import packable
from cfe_core.hf.unpad_rows import LAYOUT, Rows, unpad_rows
from cfe_core.ops.sharded_loss import sharded_linear_cross_entropy
from cfe_core.packed import PackedRows

# Nothing here is particular to one of them. They are listed because each was checked: elsewhere tokens may
# mix outside attention, or logits be scaled.
FAMILIES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "gemma": "GemmaForCausalLM",
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}
ARCHITECTURES = list(FAMILIES.values())
AS_STOCK = {"cfe_segments": None}
_UNSUPPORTED = ("attn_logit_softcapping", "use_bidirectional_attention", "add_cross_attention")


def check_config(config: Any) -> None:
    for name in filter(lambda name: getattr(config, name, None), _UNSUPPORTED):
        raise ValueError(f"the model's config has {name}, which packed attention does not compute")
    if not getattr(config, "is_causal", True):
        raise ValueError("the model's config has is_causal=False, and its tokens would see their own labels")


def parts(model: Any) -> list[tuple[nn.Module, Methods]]:
    """The backbone, and its attention modules."""
    attentions = [module for module in model.modules() if {"is_causal", "scaling"} <= vars(module).keys()]
    return [(model.base_model, backbone_methods), *((module, attention_methods) for module in attentions)]


def fast_paths(model: Any) -> dict[str, bool]:
    fused = is_fusable(model.lm_head) and _cap(model) is None
    return {"no padding": True, "packed attention": True, "fused loss": fused}


def _cap(model: Any) -> float | None:
    return getattr(model.config, "final_logit_softcapping", None)


def _logits(model: Any, states: Tensor) -> Tensor:
    logits, cap = model.lm_head(states), _cap(model)
    return logits if cap is None else cap * torch.tanh(logits / cap)


def packed_forward(
    model: Any,
    batch: PackedRows,
    tokens: Tensor | int | None,
    earlier: Tensor | None = None,
    first_keys: Tensor | None = None,
) -> Any:
    """`earlier` is embeddings, or the states of the stage before. A stage without a head returns its own."""
    head, settings = model.lm_head, model.cfe_settings
    states = packed_states(model.base_model, batch, earlier, first_keys)
    if head is None:
        return states
    states = states.index_select(0, batch.predicting)
    if _cap(model) is not None:
        sums = sums_from_logits(settings, [_logits(model, states)], batch.labels)
    elif is_sharded(head) and head.bias is None:
        options = {"label_smoothing": settings.label_smoothing, "smoothing": settings.smoothing}
        loss = sharded_linear_cross_entropy(states, head.weight, batch.labels, **options)
        sums = plain_sums(loss)
    else:
        sums = head_sums(head, None, settings, states, batch.labels)
    return PackedOutput(**per_token(sums, batch.labels, tokens))


def labelled_forward(model: Any, stock: Callable[..., Any], inputs: dict[str, Any], targets: Targets) -> Any:
    labels, teacher_nll, _, tokens = targets
    _refuse_another_loss(model, inputs, teacher_nll)
    rows = unpad_rows(labels, **{name: inputs.get(name) for name in LAYOUT})
    if model.training or rows.is_packed:
        ids = packable(model, inputs, INPUTS)["input_ids"]
        batch, first_keys = rows.packed(ids, model), rows.first_keys(model, ids.device)
        if model.training:
            _warn_if_it_cannot_learn_to_stop(model, rows, ids)
            noisy = rows.with_noise(model.get_input_embeddings(), ids)
            return packed_forward(model, batch, tokens, noisy, first_keys)
        # The stock model might let the segments see each other.
        states = packed_states(model.base_model, batch, None, first_keys)
        output = CausalLMOutputWithPast(logits=rows.padded(_logits(model, states)))
    else:
        output = stock(model, **inputs)
    following = rows.labels.roll(-1, 1).to(labels.device)  # the first column, which rolls round, has none
    sums = sums_from_logits(model.cfe_settings, [output.logits], following)
    return type(output)(loss=per_token(sums, following, tokens)["loss"], **output)


def _refuse_another_loss(model: Any, inputs: dict[str, Any], teacher_nll: Tensor | None) -> None:
    if teacher_nll is not None:
        raise ValueError("teacher_nll is for CFE, which needs an encoder-decoder; this model is causal")
    if hasattr(model, "_loss_function"):
        raise ValueError(
            "the model has a loss_function of its own, which a patched model would never call: "
            "train without patch, or compute that loss from a call without labels"
        )
    for name in ("shift_labels", "ignore_index"):  # which the stock loss reads, in eval mode too
        if inputs.get(name) is not None:
            raise ValueError(f"a patched model cannot take {name}: give unshifted labels, padded with -100")


@torch.compiler.disable
def _warn_if_it_cannot_learn_to_stop(model: Any, rows: Rows, ids: Tensor) -> None:
    if (ends := model.config.eos_token_id) is not None and rows.ignores_an_end(ids, ends):
        warn_once(
            model,
            "The labels leave out the end token, so the model does not learn to stop. "
            "DataCollatorForLanguageModeling does that where the pad token is the end token: "
            "use DataCollatorForSeq2Seq or DataCollatorWithFlattening",
        )
