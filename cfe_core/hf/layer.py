"""A packed encoder or decoder layer.

Two tensors go from sublayer to sublayer: `hidden`, the residual stream, and `operand`, which the next product
reads. One kernel closes a sublayer and writes both. Either way a norm follows each residual sum: the
sublayer's own in a post-norm model, and the next one's in a pre-norm model.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import GELUActivation, SiLUActivation

from cfe_core.hf.plain import is_intercepted, is_plain
from cfe_core.ops.activation import activated_linear
from cfe_core.ops.attention import Segments
from cfe_core.ops.dropout import dropout
from cfe_core.ops.norm import close_sublayer
from cfe_core.ops.ones import ones_cross_attention
from cfe_kernels import backend

_ACTIVATIONS = {nn.ReLU: "relu", GELUActivation: "gelu", nn.SiLU: "silu", SiLUActivation: "silu"}


class LayerPlan(NamedTuple):
    """What a layer needs beside its tensors."""

    pre_norm: bool
    self_attention: Segments
    cross_attention: Segments | None = None
    first_pass: int = 0  # rows
    printed: bool = False  # the second pass attends as the paper's Eq. 3 is printed, and reads no constant
    # Given, the layer ends with this norm and returns (hidden, operand). One that a hook watches gets none,
    # and returns hidden alone, as the stock layer does.
    closing_norm: nn.Module | None = None


def packed_layer(
    layer: Any, plan: LayerPlan, hidden: Tensor, memory: Tensor | None = None, operand: Tensor | None = None
) -> Tensor | tuple[Tensor, Tensor]:
    """An encoder layer or, given the encoder's output, a decoder layer."""
    norms = [layer.self_attn_layer_norm, layer.final_layer_norm]
    if memory is not None:
        norms.insert(1, layer.encoder_attn_layer_norm)
    if plan.pre_norm:
        opening, *norms = *norms, plan.closing_norm
        operand = opening(hidden) if operand is None else operand
    elif operand is None:
        operand = hidden
    rows, p = len(hidden), layer.dropout * layer.training

    def close(
        last: Any, x: Tensor, operand_rows: int, constant: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        return _close(last, x, hidden, constant, norms.pop(0), p, plan.pre_norm, operand_rows)

    attention = layer.self_attn
    qkv = _project(operand, attention.q_proj, attention.k_proj, attention.v_proj)
    mixed = _attend(attention, plan.self_attention, qkv)
    hidden, operand = close(
        attention.out_proj, mixed, rows if memory is None or plan.printed else plan.first_pass
    )

    if memory is not None and plan.cross_attention is not None:
        attention = layer.encoder_attn
        queries, keys_values = attention.q_proj(operand), _project(memory, attention.k_proj, attention.v_proj)
        if plan.printed:
            mixed = _attend_as_printed(attention, plan.cross_attention, queries, keys_values, plan.first_pass)
        else:
            mixed = _attend(attention, plan.cross_attention, [queries, *keys_values])
        constant = ones_constant(attention.v_proj, attention.out_proj, memory) if rows > len(mixed) else None
        hidden, operand = close(attention.out_proj, mixed, rows, constant)

    hidden, operand = close(layer.fc2, _expand(layer, operand), 0 if plan.closing_norm is None else rows)
    if memory is None and hidden.dtype == torch.float16:
        limit = torch.finfo(torch.float16).max - 1000  # as the stock encoder layers do
        hidden = hidden.clamp(-limit, limit)
    return hidden if plan.closing_norm is None else (hidden, operand)


def _close(
    last: Any,
    x: Tensor,
    hidden: Tensor,
    constant: Tensor | None,
    norm: Any,
    p: float,
    pre_norm: bool,
    rows: int,
) -> tuple[Tensor, Tensor]:
    """The sublayer's last product, its dropout, the residual sum and the norm."""
    small = _is_small(hidden)
    if norm is not None and not small and _is_plain_with_bias(norm, nn.LayerNorm):
        update, bias = (F.linear(x, last.weight), last.bias) if is_plain(last) else (last(x), None)
        return close_sublayer(update, hidden, bias, constant, norm, p, pre_norm, rows)
    update = last(x)
    if constant is not None:
        update = torch.cat([update, constant.expand(len(hidden) - len(update), -1)])
    total = hidden + (F.dropout if small else dropout)(update, p)
    normed = total if norm is None else norm(total)
    return total if pre_norm else normed, normed[:rows]


def _is_small(x: Tensor) -> bool:
    """On the CPU, so few rows that calling a fused op, or joining weights, costs more than it saves."""
    return not torch.compiler.is_compiling() and 4 * x.shape[0] < x.shape[1] and backend(x).on_host(x)


def _is_plain_with_bias(module: Any, kind: type[nn.Module] = nn.Linear) -> bool:
    return is_plain(module, kind) and module.bias is not None


def _expand(layer: Any, x: Tensor) -> Tensor:
    kind, p = _ACTIVATIONS.get(type(layer.activation_fn)), layer.activation_dropout * layer.training
    if _is_small(x):
        return F.dropout(layer.activation_fn(layer.fc1(x)), p)
    if kind and _is_plain_with_bias(layer.fc1) and not is_intercepted(layer.activation_fn):
        return activated_linear(x, layer.fc1.weight, layer.fc1.bias, kind, p)
    return dropout(layer.activation_fn(layer.fc1(x)), p)


def _project(x: Tensor, *projections: Any) -> list[Tensor]:
    """The projections of x, side by side from one product where all are plain."""
    if _is_small(x) or not all(map(_is_plain_with_bias, projections)):
        return [linear(x) for linear in projections]
    weight = torch.cat([linear.weight for linear in projections])
    return [F.linear(x, weight, torch.cat([linear.bias for linear in projections]))]


def _attend(attention: Any, segments: Segments, qkv: list[Tensor]) -> Tensor:
    by_head = [x.unflatten(1, (-1, attention.head_dim)) for x in qkv]
    p = attention.dropout * attention.training
    return segments.attend(by_head, attention.num_heads, p, attention.scaling).flatten(1)


def _attend_as_printed(
    attention: Any, segments: Segments, queries: Tensor, keys_values: list[Tensor], first_pass: int
) -> Tensor:
    """Attention for the first pass, and below it softmax(Q/√d) within each head for the second."""
    first, second = queries.tensor_split([first_pass])
    mixed = _attend(attention, segments, [first, *keys_values])
    spread = (second.unflatten(1, (-1, attention.head_dim)) * attention.scaling).softmax(-1)
    return torch.cat([mixed, spread.flatten(1).to(mixed.dtype)])


def ones_constant(value: Any, out: Any, memory: Tensor) -> Tensor:
    """What attention with these two projections gives over a memory of ones: [width]."""
    if is_plain(value) and is_plain(out):
        return ones_cross_attention(value.weight, value.bias, out.weight, out.bias)
    return out(value(memory.new_ones(1, memory.shape[-1])))[0]
