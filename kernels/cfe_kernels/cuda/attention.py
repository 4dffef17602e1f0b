"""Launchers of `csrc/attention.cu`. It reads aligned float32 in place; anything else is copied to that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from cfe_kernels import checked_layout
from cfe_kernels.attention_call import AttentionCall
from cfe_kernels.cuda import efficient
from cfe_kernels.cuda.launch import dropout, launch, native


def _packed(x: Tensor) -> Tensor:
    """In float32, with each vector on a 16-byte boundary, and filled up to it with zeros."""
    x = F.pad(x.float(), (0, -x.shape[2] % 4)) if x.shape[2] % 4 else x.float()
    aligned = x.stride(2) == 1 and not (x.stride(0) % 4 or x.stride(1) % 4 or x.data_ptr() % 16)
    return x if aligned and max(x.stride()) < 1 << 31 else x.clone(memory_format=torch.contiguous_format)


def _unpacked(x: Tensor, like: Tensor) -> Tensor:
    return x[..., : like.shape[2]].to(like.dtype).contiguous()


def _launch(kernel: str, call: AttentionCall, out: Tensor, stats: Tensor, **others: Tensor) -> None:
    (q, k, v), (edges, fill) = call.split(call.projections), call.layout
    launch(
        kernel,
        q,
        q=q,
        k=k,
        v=v,
        out=out,
        stats=stats,
        edges=edges,
        fill=fill,
        dropout=dropout(call.p, call.seed),
        segments=checked_layout.segments(call),
        rows=len(q),
        heads=call.heads,
        key_heads=k.shape[1],
        head_dim=q.shape[2],
        longest_q=call.longest()[0],
        scale=call.scale,
        causal=call.causal,
        mend=efficient.suits(call),
        **others,
    )


def attention_forward(call: AttentionCall) -> tuple[Tensor, Tensor, Tensor]:
    like = call.projections[0]
    if like.shape[2] > native.WIDEST_HEAD:
        raise ValueError(
            f"the CUDA back end takes a head_dim of up to {native.WIDEST_HEAD}; got {like.shape[2]}"
        )
    call = call._replace(projections=[_packed(x) for x in call.projections])
    if efficient.suits(call):
        out, stats = efficient.forward(call)
    else:
        q = call.split(call.projections)[0]
        out, stats = q.new_empty(q.shape), q.new_empty(2, call.heads, len(q))
    _launch("attend", call, out, stats)
    return _unpacked(out, like), stats, call.no_draws()


def attention_backward(
    call: AttentionCall, d_out: Tensor, out: Tensor, stats: Tensor, draws: Tensor
) -> list[Tensor]:
    like, d_out, out = out, _packed(d_out), _packed(out)
    call = call._replace(projections=[_packed(x) for x in call.projections])
    if efficient.suits(call):
        gradients = efficient.backward(call, d_out, out, stats)
    else:
        gradients = [x.new_empty(x.shape) for x in call.projections]
    d_q, d_k, d_v = call.split(gradients)
    _launch("attend_backward", call, out, stats, d_out=d_out, d_q=d_q, d_k=d_k, d_v=d_v)
    return [_unpacked(x, like) for x in gradients]
