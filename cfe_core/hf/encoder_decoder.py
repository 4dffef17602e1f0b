"""The packed forward of Marian, BART, mBART and M2M100.

Every tensor is [tokens, width]. For CFE the decoder's two passes are stacked, the second below the
first, so each weight is read once. Cross-attention runs on the first; the second reads a constant.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cfe_core.hf.families import Family, family_of, longest_sentence
from cfe_core.hf.plain import is_plain
from cfe_core.ops.attention import Segments
from cfe_core.ops.dropout import dropout
from cfe_core.ops.norm import residual_layer_norm
from cfe_core.ops.ones import ones_cross_attention
from cfe_core.packed import PackedPairs, PackedText


class LayerPlan(NamedTuple):
    """What a layer needs beside its tensors."""

    pre_norm: bool
    self_attention: Segments
    cross_attention: Segments | None = None
    first_pass: int = 0  # rows


def decoder_states(model: Any, batch: PackedPairs) -> Tensor:
    """The decoder's final states: [tokens, width], or [2·tokens, width] given teacher scores."""
    family, encoder, decoder = family_of(model), model.model.encoder, model.model.decoder
    if (span := max(batch.source.span, batch.decoder.span)) > longest_sentence(model):
        raise ValueError(f"the model has {longest_sentence(model)} positions, and the batch needs {span}")
    source, target = _look_up(encoder.embed_tokens, decoder.embed_tokens, batch)

    source = _add_positions(encoder, family, source, batch.source)
    memory = _run_stack(encoder, source, (), LayerPlan(family.pre_norm, batch.source_attention))

    target = _add_positions(decoder, family, target, batch.decoder)
    plan = LayerPlan(family.pre_norm, batch.decoder_attention, batch.cross_attention, len(target))
    stacked = target if batch.teacher_nll is None else torch.cat([target, target])
    return _run_stack(decoder, stacked, (memory,), plan)


def _look_up(source_table: Any, target_table: Any, batch: PackedPairs) -> tuple[Tensor, ...]:
    ids = batch.source.ids, batch.decoder.ids
    plain = isinstance(source_table, nn.Embedding) and all(
        is_plain(table, type(source_table)) for table in (source_table, target_table)
    )
    if plain and source_table.weight is target_table.weight:
        # Each look-up's gradient is as large as the table, so one serves both sides.
        return source_table(torch.cat(ids)).split([len(x) for x in ids])
    return source_table(ids[0]), target_table(ids[1])


def _add_positions(stack: Any, family: Family, embedded: Tensor, text: PackedText) -> Tensor:
    table = family.positions(stack.embed_positions, embedded.new_empty(1, text.span, 1))
    positions = F.embedding(text.positions + 1, F.pad(table, (0, 0, 1, 0)))
    hidden = torch.add(positions, embedded, alpha=stack.embed_scale if family.scales_embedding else 1)
    return stack.layernorm_embedding(hidden) if family.embedding_norm else hidden


def _run_stack(stack: Any, hidden: Tensor, memory: tuple[Tensor, ...], plan: LayerPlan) -> Tensor:
    hidden = dropout(hidden, stack.dropout * stack.training)
    for layer in stack.layers:
        if stack.training and stack.layerdrop and torch.rand(()) < stack.layerdrop:
            continue
        # Called, so that hooks and checkpointing run; the latter needs its tensors by position.
        hidden = layer(hidden, *memory, packed=plan)
    return stack.layer_norm(hidden) if plan.pre_norm else hidden


def packed_layer(layer: Any, plan: LayerPlan, hidden: Tensor, memory: Tensor | None = None) -> Tensor:
    """An encoder layer or, given the encoder's output, a decoder layer."""
    p = layer.dropout * layer.training
    norms = [layer.self_attn_layer_norm, layer.final_layer_norm]
    if memory is not None:
        norms.insert(1, layer.encoder_attn_layer_norm)
    # Either way a norm follows each residual sum: its own sublayer's, or the next one's.
    normed = norms.pop(0)(hidden) if plan.pre_norm else hidden

    def add(update: Tensor, constant: Tensor | None = None) -> tuple[Tensor, Tensor]:
        out, total = _add_and_norm(norms.pop(0) if norms else None, update, hidden, constant, p)
        return out, total if plan.pre_norm else out

    attention = layer.self_attn
    qkv = _project(normed, attention.q_proj, attention.k_proj, attention.v_proj)
    normed, hidden = add(_attend(attention, plan.self_attention, *qkv))

    if memory is not None and plan.cross_attention is not None:
        attention, two_passes = layer.encoder_attn, len(hidden) > plan.first_pass
        q = attention.q_proj(normed[: plan.first_pass] if two_passes else normed)
        update = _attend(
            attention, plan.cross_attention, q, *_project(memory, attention.k_proj, attention.v_proj)
        )
        normed, hidden = add(update, _ones_constant(attention, memory) if two_passes else None)

    inner = dropout(layer.activation_fn(layer.fc1(normed)), layer.activation_dropout * layer.training)
    _, hidden = add(layer.fc2(inner))
    if memory is None and hidden.dtype == torch.float16:
        limit = torch.finfo(torch.float16).max - 1000  # as the stock encoder layers do
        hidden = hidden.clamp(-limit, limit)
    return hidden


def _add_and_norm(
    norm: Any, update: Tensor, hidden: Tensor, constant: Tensor | None, p: float
) -> tuple[Tensor, Tensor]:
    if norm is not None and is_plain(norm, nn.LayerNorm):
        return residual_layer_norm(
            update,
            hidden,
            norm.weight,
            norm.bias,
            constant=constant,
            dropout_p=p,
            eps=norm.eps,
            return_sum=True,
        )
    if constant is not None:
        update = torch.cat([update, constant.expand(len(hidden) - len(update), -1)])
    total = hidden + dropout(update, p)
    return total if norm is None else norm(total), total


def _project(x: Tensor, *projections: Any) -> tuple[Tensor, ...]:
    """Each projection of x, in one product where all are plain."""
    if not all(is_plain(linear) and linear.bias is not None for linear in projections):
        return tuple(linear(x) for linear in projections)
    weight = torch.cat([linear.weight for linear in projections])
    bias = torch.cat([linear.bias for linear in projections])
    return F.linear(x, weight, bias).chunk(len(projections), 1)


def _attend(attention: Any, segments: Segments, *qkv: Tensor) -> Tensor:
    q, k, v = (x.unflatten(1, (-1, attention.head_dim)) for x in qkv)
    mixed = segments.attend(q, k, v, attention.dropout * attention.training, attention.scaling)
    return attention.out_proj(mixed.flatten(1))


def _ones_constant(attention: Any, memory: Tensor) -> Tensor:
    value, out = attention.v_proj, attention.out_proj
    if is_plain(value) and is_plain(out):
        return ones_cross_attention(value.weight, value.bias, out.weight, out.bias)
    return out(value(memory.new_ones(1, memory.shape[1])))[0]
