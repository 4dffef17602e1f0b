"""Attention over sentences laid end to end."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from cfe_core.ops.checks import check_share, check_tensor, product_dtype, refuse_double_backward
from cfe_core.ops.dropout import draw_seed
from cfe_kernels import backend


@dataclass(frozen=True)
class Segments:
    """Which queries see which keys. A model builds this once a batch, and every layer reads it."""

    offsets_q: Tensor
    offsets_k: Tensor
    longest_q: int
    longest_k: int
    causal: bool
    # What the back end derives from the offsets. Where it is empty, each call derives it.
    layout: list[Tensor] = field(default_factory=list)

    @staticmethod
    def of(lengths_q: Tensor, lengths_k: Tensor, causal: bool, device: torch.device) -> "Segments":
        """From lengths on the CPU, so that no layer has to wait for the device."""
        offsets = [torch.nn.functional.pad(x.cumsum(0), (1, 0)) for x in (lengths_q, lengths_k)]
        longest_q, longest_k = (max(x.tolist(), default=0) for x in (lengths_q, lengths_k))
        offsets_q, offsets_k = (x.int().to(device, non_blocking=True) for x in offsets)
        layout = backend(offsets_q).attention_layout(*offsets, *(int(x[-1]) for x in offsets), causal, device)
        return Segments(offsets_q, offsets_k, longest_q, longest_k, causal, layout)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, dropout_p: float, scale: float) -> Tensor:
        """`varlen_attention` on arguments that are known to fit."""
        dtype = product_dtype(q=q, k=k, v=v)
        q, k, v = q.to(dtype), k.to(dtype), v.to(dtype)
        where = self.offsets_q, self.offsets_k, self.longest_q, self.longest_k, self.causal, self.layout
        seed = draw_seed(dropout_p)  # every back end runs the portable attention, which reads it on the host
        return _attention(q, k, v, seed, *where, scale, dropout_p)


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
    if cu_seqlens_q.dim() != 1 or len(cu_seqlens_q) == 0:
        raise ValueError(f"cu_seqlens_q must be [segments + 1]; got shape {list(cu_seqlens_q.shape)}")
    check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, q.device, integer=True)
    check_share("dropout_p", dropout_p)
    scale = q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale
    segments = Segments(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal)
    return segments.attend(q, k, v, dropout_p, scale)


def _checked_offsets(side: str, offsets: Tensor, rows: int, longest: int) -> Tensor:
    offsets = offsets.cpu().long()
    name, lengths = f"cu_seqlens_{side}", offsets.diff()
    if offsets[0] != 0 or offsets[-1] > rows:
        raise ValueError(
            f"{name} must run from 0 to at most {rows}; got {int(offsets[0])} to {int(offsets[-1])}"
        )
    if (lengths < 0).any():
        raise ValueError(f"{name} must not decrease; it does after index {int(lengths.argmin())}")
    if (lengths > longest).any():
        raise ValueError(f"max_seqlen_{side} is {longest}, but {name} has a segment of {int(lengths.max())}")
    return offsets


def _layout(
    q: Tensor, k: Tensor, offsets_q: Tensor, offsets_k: Tensor, longest_q: int, longest_k: int, causal: bool
) -> list[Tensor]:
    offsets_q = _checked_offsets("q", offsets_q, len(q), longest_q)
    offsets_k = _checked_offsets("k", offsets_k, len(k), longest_k)
    return backend(q).attention_layout(offsets_q, offsets_k, len(q), len(k), causal, q.device)


_SHARED = (
    "Tensor q, Tensor k, Tensor v, Tensor? seed, Tensor offsets_q, Tensor offsets_k, "
    "SymInt longest_q, SymInt longest_k, bool causal, Tensor[] layout, float scale, float p"
)


@torch.library.custom_op("cfe::attention", mutates_args=(), schema=f"({_SHARED}) -> Tensor")
def _attention(q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, *others: Any) -> Tensor:
    *where, layout, scale, p = others
    with torch.autocast(q.device.type, enabled=False):
        return backend(q).attention_forward(q, k, v, layout or _layout(q, k, *where), scale, p, seed)


@_attention.register_fake
def _(q: Tensor, *others: Any) -> Tensor:
    return q.new_empty(q.shape)


@torch.library.custom_op(
    "cfe::attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, {_SHARED}) -> (Tensor, Tensor, Tensor)",
)
def _attention_backward(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, seed: Tensor | None, *others: Any
) -> tuple[Tensor, Tensor, Tensor]:
    *where, layout, scale, p = others
    with torch.autocast(q.device.type, enabled=False):
        return backend(q).attention_backward(d_out, q, k, v, layout or _layout(q, k, *where), scale, p, seed)


@_attention_backward.register_fake
def _(d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:6])
    ctx.others = inputs[6:]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Any, ...]:
    refuse_double_backward()
    gradients = _attention_backward(d_out, *ctx.saved_tensors, *ctx.others)
    return *gradients, *[None] * 6, [None] * len(ctx.others[3]), None, None


_attention.register_autograd(_backward, setup_context=_keep_inputs)
