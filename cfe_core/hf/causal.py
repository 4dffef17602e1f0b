"""What a patched causal language model does with a call that has labels.

The stock backbone runs on one row of tokens laid end to end. Two things change: its attention modules keep
to the segments, and only the tokens that predict a label reach the head.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import AttentionInterface
from transformers.modeling_outputs import CausalLMOutputWithPast

from cfe_core.hf.loss import PackedOutput, per_token, sums_from_logits
from cfe_core.hf.plain import is_intercepted, is_plain
from cfe_core.hf.unpad import packable
from cfe_core.hf.unpad_rows import LAYOUT, unpad_rows
from cfe_core.ops.attention import Segments
from cfe_core.ops.loss import cross_entropy, linear_cross_entropy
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
_UNSUPPORTED = ("attn_logit_softcapping", "use_bidirectional_attention", "add_cross_attention")
_IMPLEMENTATION = "cfe_packed"


def check_config(config: Any) -> None:
    for name in filter(lambda name: getattr(config, name, None), _UNSUPPORTED):
        raise ValueError(f"the model's config has {name}, which packed attention does not compute")
    if not getattr(config, "is_causal", True):
        raise ValueError("the model's config has is_causal=False, and its tokens would see their own labels")


def parts(model: Any) -> list[nn.Module]:
    """The attention modules."""
    return [module for module in model.modules() if {"is_causal", "scaling"} <= vars(module).keys()]


class _Overlay:
    """An object with a few attributes replaced. The model's config, which others may share, never changes."""

    def __init__(self, base: Any, **replaced: Any) -> None:
        self._base = base
        for name, value in replaced.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._base, name)


def part_methods(stock: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "cfe_segments" in kwargs:
            self = _Overlay(self, config=_Overlay(self.config, _attn_implementation=_IMPLEMENTATION))
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward}


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor,
    *,
    cfe_segments: Segments,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""
    if sliding_window is not None and cfe_segments.longest[0] > sliding_window:
        raise ValueError(
            f"a segment of {cfe_segments.longest[0]} tokens outgrows the model's sliding_window of "
            f"{sliding_window}, which packed attention does not compute: use shorter rows"
        )
    projections = [x.squeeze(0).transpose(0, 1) for x in (q, k, v)]
    return cfe_segments.attend(projections, q.shape[1], dropout, scaling)[None], None


AttentionInterface.register(_IMPLEMENTATION, _attend)


def _states(model: Any, batch: PackedRows, earlier: Tensor | None = None) -> Tensor:
    text, positions = batch.text, getattr(model.config, "n_positions", None)
    if positions is not None and text.span > positions:
        raise ValueError(f"the model has {positions} positions, and the batch needs {text.span}")
    # These frequencies follow from the batch's longest segment, so segments would affect each other.
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        usual = rope.get("original_max_position_embeddings", model.config.max_position_embeddings)
        if text.span > usual:
            raise ValueError(
                f"a rope_type of {rope['rope_type']} is exact up to {usual} positions; got {text.span}"
            )
    return model.base_model(
        **({"input_ids": text.ids[None]} if earlier is None else {"inputs_embeds": earlier[None]}),
        position_ids=text.positions[None],
        attention_mask=text.ids.new_empty(1, 1, 0, 0),  # a 4-D mask is passed on, and none is built
        use_cache=False,
        return_dict=True,
        cfe_segments=batch.attention,
    ).last_hidden_state.squeeze(0)


def _logits(model: Any, states: Tensor) -> Tensor:
    logits, cap = model.lm_head(states), getattr(model.config, "final_logit_softcapping", None)
    return logits if cap is None else cap * torch.tanh(logits / cap)


def _is_split_by_vocabulary(head: Any) -> bool:
    bare = type(head) is nn.Linear and head.bias is None and not is_intercepted(head)
    return bare and isinstance(head.weight, DTensor)


def packed_forward(
    model: Any, batch: PackedRows, tokens: Tensor | int | None, earlier: Tensor | None = None
) -> Any:
    """A pipeline's stage starts from the `earlier` one's states and, if it has no head, returns its own."""
    states, head, settings = _states(model, batch, earlier), model.lm_head, model.cfe_settings
    if head is None:
        return states
    states = states.index_select(0, batch.predicting)
    capped = getattr(model.config, "final_logit_softcapping", None) is not None
    if is_plain(head) and not capped:
        loss = linear_cross_entropy(states, head.weight, batch.labels, bias=head.bias, **settings.smoothed())
    elif _is_split_by_vocabulary(head) and not capped:
        options = {"label_smoothing": settings.label_smoothing, "smoothing": settings.smoothing}
        loss = sharded_linear_cross_entropy(states, head.weight, batch.labels, **options)
    else:
        loss = cross_entropy(_logits(model, states), batch.labels, **settings.smoothed())
    sums = {"loss": loss, "mle": loss.detach()}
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
    if teacher_nll is not None:
        raise ValueError("teacher_nll is for CFE, which needs an encoder-decoder; this model is causal")
    rows = unpad_rows(labels, **{name: inputs.get(name) for name in LAYOUT})
    if model.training or rows.is_packed:
        batch = rows.packed(packable(model, inputs, ("input_ids", *LAYOUT))["input_ids"], model.dtype)
        if model.training:
            return packed_forward(model, batch, tokens)
        # The stock model might let the segments see each other.
        real = _logits(model, _states(model, batch))
        logits = real.new_zeros(labels.numel(), real.shape[1]).index_copy(0, rows.index.to(real.device), real)
        output = CausalLMOutputWithPast(logits=logits.unflatten(0, labels.shape))
    else:
        output = stock(**inputs)
    following = rows.labels.roll(-1, 1).to(labels.device)  # the first column, which rolls round, has none
    sums = sums_from_logits(model.cfe_settings, [output.logits], following, None, None)
    return type(output)(loss=per_token(sums, following, tokens)["loss"], **output)
