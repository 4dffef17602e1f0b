"""A causal model's stock backbone, run on one row of tokens laid end to end.

Only its attention changes, which keeps to the segments. A trainer that brings its own head calls the backbone
directly, with a batch that may be padded, so the backbone can also do its own packing.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface
from transformers.modeling_outputs import BaseModelOutputWithPastAndCrossAttentions

from cfe_core.hf.advice import is_learning, warn_once
from cfe_core.hf.overlay import replacing
from cfe_core.hf.subclasses import by_name
from cfe_core.hf.tables import step_tables
from cfe_core.hf.unpad import unpackable
from cfe_core.hf.unpad_rows import LAYOUT, Rows, unpad_rows
from cfe_core.ops.attention import Segments
from cfe_core.packed import IGNORE, PackedRows

INPUTS = ("input_ids", *LAYOUT)
_IMPLEMENTATION = "cfe_packed"


def attention_methods(stock: Any) -> dict[str, Any]:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("cfe_segments") is not None:
            self = replacing(self, "config._attn_implementation", _IMPLEMENTATION)
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward}


def _attend(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    *,
    cfe_segments: Segments,
    cfe_first_keys: Tensor | None,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, head_dim] to [1, tokens, heads, head_dim]."""
    if mask is None:
        raise ValueError(
            "a hook has removed the attention mask, as context parallelism does, which packed attention "
            "does not compute: turn it off, or train without patch"
        )
    if sliding_window is not None and cfe_first_keys is not None:
        return _attend_in_windows(q, k, v, cfe_first_keys, sliding_window, dropout, scaling), None
    if sliding_window is not None and cfe_segments.longest[0] > sliding_window:
        raise ValueError(
            f"a segment of {cfe_segments.longest[0]} tokens outgrows the model's sliding_window of "
            f"{sliding_window}, which packed attention does not compute: use shorter rows"
        )
    projections = [x.squeeze(0).transpose(0, 1) for x in (q, k, v)]
    return cfe_segments.attend(projections, q.shape[1], dropout, scaling)[None], None


@torch.compiler.disable  # which would compile again for each number of tiles
def _attend_in_windows(
    q: Tensor, k: Tensor, v: Tensor, first_keys: Tensor, window: int, p: float, scale: float
) -> Tensor:
    """Our kernels have no window. A tile of that many queries sees only its own keys and the last tile's."""
    keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1).split(window, 2) for x in (k, v))
    places, firsts = torch.arange(q.shape[2], device=q.device).split(window), first_keys.to(q.device)
    mixed = []
    for tile, queries in enumerate(q.split(window, 2)):
        near, rows = slice(max(tile - 1, 0), tile + 1), places[tile][:, None]
        columns, k, v = torch.cat(places[near]), torch.cat(keys[near], 2), torch.cat(values[near], 2)
        mask = (firsts[rows] <= columns) & (columns <= rows)
        mixed.append(F.scaled_dot_product_attention(queries, k, v, mask, p, scale=scale).transpose(1, 2))
    return torch.cat(mixed, 1)


AttentionInterface.register(_IMPLEMENTATION, _attend)


def backbone_methods(stock: Any) -> dict[str, Any]:
    named = by_name(stock.forward)

    @functools.wraps(stock.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # The patched model always says which: its segments, or None for the stock backbone.
        if "cfe_segments" in kwargs:
            if kwargs["cfe_segments"] is None:
                del kwargs["cfe_segments"]
            # Not before the backbone's hooks: FSDP's would reduce the gradients without the table's.
            elif "input_ids" in kwargs and (table := step_tables(self.get_input_embeddings())[0]):
                kwargs["inputs_embeds"] = table(kwargs.pop("input_ids"))
        elif rows := _rows_to_pack(self, inputs := named(args) | kwargs):
            ids, run = inputs["input_ids"], functools.partial(forward, self)
            batch, noisy = rows.packed(ids, self), rows.with_noise(self.get_input_embeddings(), ids)
            states = packed_states(self, batch, noisy, rows.first_keys(self, ids.device), run)
            # With every field that a stock head reads, since a trainer may have kept the stock forward.
            output = BaseModelOutputWithPastAndCrossAttentions(last_hidden_state=rows.padded(states))
            return output.to_tuple() if inputs.get("return_dict") is False else output
        return stock.forward(self, *args, **kwargs)

    return {"forward": forward}


@torch.compiler.disable
def _rows_to_pack(backbone: Any, inputs: dict[str, Any]) -> Rows | None:
    """None for a direct call that only the stock backbone can answer, or that gains nothing."""
    ids, mask, cached = (inputs.get(name) for name in ("input_ids", "attention_mask", "use_cache"))
    obstacle = unpackable(backbone, inputs, (*INPUTS, "num_items_in_batch"))
    if backbone.config.use_cache if cached is None else cached:
        obstacle = "use_cache"
    elif mask is not None and not (torch.is_tensor(mask) and mask.dim() == 2):
        obstacle = "attention_mask, which is not [batch, length]"
    if obstacle and is_learning(backbone):
        warn_once(backbone, f"A patched model's backbone is training at stock speed, for its {obstacle}")
    if obstacle or ids is None or ids.dim() != 2:
        return None
    no_labels = torch.full(ids.shape, IGNORE, device="cpu")
    rows = unpad_rows(no_labels, **{name: inputs.get(name) for name in LAYOUT})
    return rows if backbone.training or rows.is_packed else None


def packed_states(
    backbone: Any,
    batch: PackedRows,
    earlier: Tensor | None,
    first_keys: Tensor | None,
    forward: Callable[..., Any] | None = None,
) -> Tensor:
    """The final states, [tokens, width], from the batch's ids or from `earlier` states or embeddings.

    `forward` runs in place of the backbone, for a caller that is within it already.
    """
    text = batch.text
    _check_span(backbone.config, text.span)
    return (forward or backbone)(
        **({"input_ids": text.ids[None]} if earlier is None else {"inputs_embeds": earlier[None]}),
        position_ids=text.positions[None],
        attention_mask=text.ids.new_empty(1, 1, 0, 0),  # a 4-D mask is passed on, and none is built
        use_cache=False,
        return_dict=True,
        cfe_segments=batch.attention,
        cfe_first_keys=first_keys,
    ).last_hidden_state.squeeze(0)


def _check_span(config: Any, span: int) -> None:
    if (positions := getattr(config, "n_positions", None)) is not None and span > positions:
        raise ValueError(f"the model has {positions} positions, and the batch needs {span}")
    # These frequencies follow from the batch's longest segment, so segments would affect each other.
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("dynamic", "longrope"):
        usual = rope.get("original_max_position_embeddings", config.max_position_embeddings)
        if span > usual:
            raise ValueError(
                f"a rope_type of {rope['rope_type']} is exact up to {usual} positions; got {span}"
            )
