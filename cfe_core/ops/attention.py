"""Attention over sentences laid end to end."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfe_core.ops import attention_sdpa
from cfe_core.ops.checks import (
    check_count,
    check_finite,
    check_share,
    check_tensor,
    product_dtype,
    refuse_double_backward,
)
from cfe_core.ops.dropout import draw_seed
from cfe_kernels import backend
from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.precision import wide


class Segments(NamedTuple):
    """Which queries see which keys. A model builds this once a batch, and every layer reads it."""

    layout: list[Tensor]  # what the back end derives from the offsets
    longest: tuple[int, int]  # of the queries and of the keys; any upper bound
    causal: bool
    lengths: attention_sdpa.Lengths | None = None  # on the CPU, if SDPA's kernel can take every segment

    @staticmethod
    def of(
        offsets: tuple[Tensor, Tensor],
        rows: tuple[int, int],
        longest: tuple[int, int],
        causal: bool,
        like: Tensor,
    ) -> "Segments":
        """For the device and the back end of `like`. Offsets on the CPU never make a device wait."""
        kernels = backend(like)
        layout = kernels.attention_layout(offsets, rows, longest, causal, like.device)
        lengths = attention_sdpa.lengths_of(offsets, rows, longest, causal) if kernels.on_host(like) else None
        return Segments(layout, longest, causal, lengths)

    def attend(self, projections: Sequence[Tensor], heads: int, dropout_p: float, scale: float) -> Tensor:
        """`varlen_attention` on arguments that are known to fit, perhaps joined as in `AttentionCall`."""
        return _attend(projections, self, None, heads, dropout_p, scale)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """Attention within each segment, with the arguments of `flash_attn_varlen_func`.

    q is [tokens, heads, head_dim]; k and v may have fewer heads. Segment i has the queries from
    `cu_seqlens_q[i]` to `cu_seqlens_q[i + 1]`, and likewise its keys. A causal mask aligns bottom-right.
    A query with no key, and any row past the last offset, gives zeros and gets no gradient.
    Bad offsets raise on the CPU. On a GPU, where looking would stall, every result is NaN.
    """
    check_tensor("q", q)
    check_tensor("k", k, device=q.device)
    check_tensor("v", v, k.shape, q.device)
    if q.dim() != 3 or k.dim() != 3 or q.shape[2] != k.shape[2] or 0 in (*q.shape[1:], k.shape[1]):
        raise ValueError(
            f"q and k must be [tokens, heads, head_dim], with one head_dim; "
            f"got {list(q.shape)} and {list(k.shape)}"
        )
    if q.shape[1] % k.shape[1]:
        raise ValueError(f"q's heads must be a multiple of k's; got {q.shape[1]} and {k.shape[1]}")
    check_tensor("cu_seqlens_q", cu_seqlens_q, device=q.device, integer=True)
    if cu_seqlens_q.dim() != 1 or cu_seqlens_q.shape[0] == 0:
        raise ValueError(f"cu_seqlens_q must be [segments + 1]; got shape {list(cu_seqlens_q.shape)}")
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, q.device, integer=True)
    longest = check_count("max_seqlen_q", max_seqlen_q), check_count("max_seqlen_k", max_seqlen_k)
    check_share("dropout_p", dropout_p)
    if softmax_scale is not None:
        check_finite("softmax_scale", softmax_scale)
    scale = q.shape[2] ** -0.5 if softmax_scale is None else float(softmax_scale)

    offsets, rows = (cu_seqlens_q, cu_seqlens_k), (q.shape[0], k.shape[0])
    readable = not torch.compiler.is_compiling() and backend(q).on_host(q)
    lengths = attention_sdpa.lengths_of(offsets, rows, longest, causal) if readable else None
    segments = Segments([], longest, bool(causal), lengths)
    return _attend((q, k, v), segments, offsets, q.shape[1], dropout_p, scale)


def _attend(
    projections: Sequence[Tensor],
    segments: Segments,
    offsets: tuple[Tensor, Tensor] | None,
    heads: int,
    p: float,
    scale: float,
) -> Tensor:
    """Given `offsets`, the segments have no layout yet: a small call would spend most of its time on it."""
    dtype = product_dtype(**dict(zip("qkv", projections, strict=False)))
    projections = [x if x.dtype == dtype else x.to(dtype) for x in projections]
    (layout, longest, causal, lengths), q = segments, projections[0]
    traced = torch.compiler.is_compiling() or q.is_meta
    lengths = None if traced or p or scale <= 0 else lengths
    way = lengths and attention_sdpa.fastest_way(lengths, projections)
    if lengths and way == "in place":
        return attention_sdpa.in_place(projections, heads, lengths, causal, scale)
    if offsets is not None:
        # A layout's shapes may depend on the offsets' values, so under the compiler each pass makes its own.
        layout = list(offsets) if traced else _layout(offsets, projections, longest, causal)
    if way == "gathered":
        return attention_sdpa.Gathered.apply(layout, heads, causal, scale, *projections)
    settings = heads, *longest, causal, scale, p, traced and offsets is not None
    return _attention(projections, layout, draw_seed(p, q), *settings)[0]


def _layout(
    offsets: tuple[Tensor, Tensor], qkv: Sequence[Tensor], longest: tuple[int, int], causal: bool
) -> list[Tensor]:
    q, k, _ = qkv
    return backend(q).attention_layout(offsets, (len(q), len(k)), longest, causal, q.device)


# An `AttentionCall`, and whether its layout is still only the offsets.
_CALL = (
    "Tensor[] projections, Tensor[] layout, Tensor? seed, int heads, SymInt longest_q, SymInt longest_k, "
    "bool causal, float scale, float p, bool derive"
)


def _call(*arguments: Any) -> AttentionCall:
    call, derive = AttentionCall(*arguments[:-1]), arguments[-1]
    if not derive:
        return call
    offsets, longest = (call.layout[0], call.layout[1]), (call.longest_q, call.longest_k)
    return call._replace(layout=_layout(offsets, call.projections, longest, call.causal))


@torch.library.custom_op(
    "cfe::attention",
    mutates_args=(),
    schema=f"({_CALL}) -> (Tensor, Tensor, Tensor)",
    tags=[torch.Tag.nondeterministic_seeded],  # FlashAttention draws its dropout from torch's generator
)
def _attention(projections: list[Tensor], *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    with torch.autocast(projections[0].device.type, enabled=False):
        return backend(projections[0]).attention_forward(_call(projections, *others))


@_attention.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = AttentionCall(*arguments[:-1])
    q = call.split(call.projections)[0]
    return q.new_empty(q.shape), q.new_empty(2, call.heads, q.shape[0], dtype=wide(q.dtype)), call.no_draws()


@torch.library.custom_op(
    "cfe::attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor out, Tensor stats, Tensor draws, {_CALL}) -> Tensor[]",
)
def _attention_backward(d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor, *call: Any) -> list[Tensor]:
    with torch.autocast(out.device.type, enabled=False):
        return backend(out).attention_backward(_call(*call), d_out, out, stats, draws)


@_attention_backward.register_fake
def _(d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor, *call: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in call[0]]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    projections, layout, seed, *ctx.settings = inputs
    ctx.save_for_backward(*output, seed, *projections, *layout)
    ctx.projections = len(projections)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, *_: None) -> tuple[Any, ...]:
    refuse_double_backward()
    out, stats, draws, seed, *tensors = ctx.saved_tensors
    projections, layout = tensors[: ctx.projections], tensors[ctx.projections :]
    d_out = torch.zeros_like(out) if d_out is None else d_out
    gradients = _attention_backward(d_out, out, stats, draws, projections, layout, seed, *ctx.settings)
    return gradients, [None] * len(layout), None, *[None] * len(ctx.settings)


_attention.register_autograd(_backward, setup_context=_keep)
