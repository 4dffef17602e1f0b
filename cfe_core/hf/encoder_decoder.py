"""The packed forward of Marian, BART, mBART and M2M100.

Every tensor is [tokens, width]. For CFE the decoder's two passes are stacked, the second below the
first, so each weight is read once. Cross-attention runs on the first; the second reads a constant.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfe_core.hf.families import Family, family_of, longest_sentence
from cfe_core.hf.layer import LayerPlan
from cfe_core.hf.plain import is_intercepted, is_plain
from cfe_core.hf.subclasses import Patched
from cfe_core.hf.tables import step_tables
from cfe_core.ops.dropout import dropout
from cfe_core.packed import PackedPairs, PackedText


def decoder_states(model: Any, batch: PackedPairs, printed: bool = False) -> Tensor:
    """The decoder's final states: [tokens, width], or [2·tokens, width] given teacher scores."""
    memory, embedded = encode(model, batch)
    return decode(model, batch, memory, embedded, printed=printed)


def encode(model: Any, batch: PackedPairs) -> tuple[Tensor, Tensor]:
    """The encoder's output, and what the decoder's embedding gives for the batch's decoder inputs."""
    family, encoder = family_of(model), model.model.encoder
    if (span := max(batch.source.span, batch.decoder.span)) > longest_sentence(model):
        raise ValueError(f"the model has {longest_sentence(model)} positions, and the batch needs {span}")
    source, target = _embed(model, batch)
    source = _add_positions(encoder, family, source, batch.source)
    return _run_stack(encoder, source, None, LayerPlan(family.pre_norm, batch.source_attention)), target


def decode(
    model: Any,
    batch: PackedPairs,
    memory: Tensor,
    embedded: Tensor,
    *,
    scale: bool = True,
    printed: bool = False,
) -> Tensor:
    """The decoder's final states. Without `scale`, its inputs are no embeddings, and keep their size."""
    family, decoder = family_of(model), model.model.decoder
    target = _add_positions(decoder, family, embedded, batch.decoder, scale)
    plan = LayerPlan(family.pre_norm, batch.decoder_attention, batch.cross_attention, len(target), printed)
    stacked = target if batch.teacher_nll is None else torch.cat([target, target])
    return _run_stack(decoder, stacked, memory, plan)


def _embed(model: Any, batch: PackedPairs) -> tuple[Tensor, ...]:
    source_table, target_table = model.model.encoder.embed_tokens, model.model.decoder.embed_tokens
    ids = batch.source.ids, batch.decoder.ids
    plain = isinstance(source_table, nn.Embedding) and all(
        is_plain(table, type(source_table)) for table in (source_table, target_table)
    )
    shared = plain and source_table.weight is target_table.weight
    source_twin, target_twin = step_tables(source_table, target_table)
    source_table, target_table = source_twin or source_table, target_twin or target_table
    if shared:
        # Each look-up's gradient is as large as the table, so one serves both sides.
        return source_table(torch.cat(ids)).split([len(x) for x in ids])
    return source_table(ids[0]), target_table(ids[1])


def _add_positions(
    stack: Any, family: Family, embedded: Tensor, text: PackedText, scale: bool = True
) -> Tensor:
    table = family.positions(stack.embed_positions, embedded.new_empty(1, text.span, 1))
    positions = F.embedding(text.positions + 1, F.pad(table, (0, 0, 1, 0)))
    hidden = torch.add(
        positions, embedded, alpha=stack.embed_scale if scale and family.scales_embedding else 1
    )
    return stack.layernorm_embedding(hidden) if family.embedding_norm else hidden


def _run_stack(stack: Any, hidden: Tensor, memory: Tensor | None, plan: LayerPlan) -> Tensor:
    hidden = dropout(hidden, stack.dropout * stack.training)
    drop = stack.layerdrop * stack.training
    layers = [layer for layer in stack.layers if not (drop and torch.rand(()) < drop)]
    # Layers are called, so that hooks and checkpointing run; the latter needs its tensors by position.
    if not layers or any(is_intercepted(layer) or not isinstance(layer, Patched) for layer in layers):
        for layer in layers:
            hidden = layer(hidden, *([] if memory is None else [memory]), packed=plan)
        return stack.layer_norm(hidden) if plan.pre_norm else hidden
    operand = None
    for layer, following in zip(layers, [*layers[1:], None], strict=True):
        closing = layer.final_layer_norm
        if plan.pre_norm:
            closing = stack.layer_norm if following is None else following.self_attn_layer_norm
        hidden, operand = layer(hidden, memory, operand, packed=plan._replace(closing_norm=closing))
    assert operand is not None
    return operand
