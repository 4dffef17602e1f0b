"""The peers' attention. `peer(shape)` prepares its indices and masks, and returns `attend(q, k, v)`,
which takes and gives packed [tokens, heads, head_dim] tensors."""

import contextlib
import functools
import inspect
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

from bench.peers import Unavailable

MOST_WASTE = 50  # padded scores over real ones; past it a peer takes minutes, or all the memory
MOST_CUDNN_SHAPES = 32  # it compiles a plan for each


@dataclass(frozen=True, eq=False)
class Shape:
    """A batch of segments. Causal ones have as many keys as queries."""

    lengths_q: np.ndarray
    lengths_k: np.ndarray
    causal: bool
    device: torch.device
    dtype: torch.dtype
    group: int = 1  # query heads for each key head

    def send(self, array, dtype=None):
        return torch.as_tensor(array, dtype=dtype, device=self.device)

    def offsets(self):
        """The four arguments that follow q, k and v in `flash_attn_varlen_func`."""
        sides = self.lengths_q, self.lengths_k
        return *(self.send(np.cumsum([0, *x]), torch.int32) for x in sides), *(int(x.max()) for x in sides)


def flash_package(shape):
    from flash_attn import flash_attn_varlen_func

    offsets = shape.offsets()
    return lambda q, k, v: flash_attn_varlen_func(q, k, v, *offsets, causal=shape.causal)


def flash_in_torch(shape):
    offsets, options = shape.offsets(), {"window_size": (-1, 0 if shape.causal else -1)}
    if "enable_gqa" in inspect.signature(varlen_attn).parameters:  # torch 2.11 groups heads unasked
        options["enable_gqa"] = shape.group > 1
    return lambda q, k, v: varlen_attn(q, k, v, *offsets, **options)


def flash_operator(shape):
    """The same kernel, less the cost of its Python wrapper."""
    arguments = *shape.offsets(), 0.0, shape.causal, False
    return lambda q, k, v: torch.ops.aten._flash_attention_forward.default(q, k, v, *arguments)[0]


def efficient(shape):
    arguments = None, *shape.offsets(), 0.0, int(shape.causal), True

    def attend(q, k, v):
        if shape.group > 1:  # it has no grouped heads
            k, v = (x.unsqueeze(2).expand(-1, -1, shape.group, -1).flatten(1, 2) for x in (k, v))
        q, k, v = q.unsqueeze(0), k.unsqueeze(0), v.unsqueeze(0)
        return torch.ops.aten._efficient_attention_forward.default(q, k, v, *arguments)[0].squeeze(0)

    return attend


def flex(shape, block=128, mode=None):
    of_query, of_key = (
        shape.send(np.arange(len(x)).repeat(x), torch.int32) for x in (shape.lengths_q, shape.lengths_k)
    )

    def sees(batch, head, query, key):
        together = of_query[query] == of_key[key]
        return together & (query >= key) if shape.causal else together

    mask = create_block_mask(sees, None, None, len(of_query), len(of_key), shape.device, block)

    def attend(q, k, v):
        q, k, v = (x.unsqueeze(0).transpose(1, 2) for x in (q, k, v))
        return flex_attention(q, k, v, block_mask=mask, enable_gqa=shape.group > 1).transpose(1, 2).squeeze(0)

    return torch.compile(attend, dynamic=False, fullgraph=True, mode=mode)


class Gather(torch.autograd.Function):
    """`x[rows]`, whose gradient is `d[back]` less its `blank` rows. Autograd's own would scatter and add."""

    @staticmethod
    def forward(ctx, x, rows, back, blank):
        ctx.save_for_backward(back, blank)
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx, d_out):
        back, blank = ctx.saved_tensors
        d_x = d_out.index_select(0, back)
        return d_x if blank is None else d_x.index_fill_(0, blank, 0), None, None, None


class Padding:
    """One side's rows, laid out bucket after bucket, each bucket as [segments, its width]."""

    def __init__(self, shape, lengths, buckets):
        starts, rows, self.real = lengths.cumsum() - lengths, [], []
        for members in buckets:
            own = lengths[members, None]
            # Masked kernels want a mask whose rows are aligned.
            places = np.arange(own.max() if own.min() == own.max() else -(-own.max() // 8) * 8)
            self.real.append(places < own)
            rows.append(np.where(places < own, starts[members, None] + places, -1).ravel())
        self.sizes, self.counts, rows = (
            [len(x) for x in rows],
            [len(x) for x in buckets],
            np.concatenate(rows),
        )
        self.moves = not np.array_equal(rows, np.arange(len(rows)))
        # Padding repeats the first row: as a key it is masked, and as a query it gets no gradient.
        self.rows, self.blank = shape.send(rows.clip(0)), shape.send(np.flatnonzero(rows < 0))
        self.back = shape.send(rows.argsort()[len(self.blank) :])

    def pad(self, x):
        x = Gather.apply(x, self.rows, self.back, None) if self.moves else x
        pieces = x.split(self.sizes) if len(self.sizes) > 1 else [x]
        return [x.unflatten(0, (n, -1)).transpose(1, 2) for x, n in zip(pieces, self.counts, strict=True)]

    def unpad(self, pieces):
        pieces = [x.transpose(1, 2).flatten(0, 1) for x in pieces]
        x = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return Gather.apply(x, self.back, self.rows, self.blank) if self.moves else x


def sdpa(shape, bucket_of, backends=None):
    """One call for each bucket. `bucket_of` numbers them, given each segment's longer side."""
    numbers = bucket_of(np.maximum(shape.lengths_q, shape.lengths_k))
    buckets = [np.flatnonzero(numbers == number) for number in np.unique(numbers)]
    queries, keys = (Padding(shape, x, buckets) for x in (shape.lengths_q, shape.lengths_k))
    sizes = [(*q.shape, k.shape[1]) for q, k in zip(queries.real, keys.real, strict=True)]
    if np.prod(sizes, 1).sum() > MOST_WASTE * (shape.lengths_q @ shape.lengths_k):
        raise Unavailable(f"padding would make over {MOST_WASTE} times the work")
    if backends == CUDNN and len(set(sizes)) > MOST_CUDNN_SHAPES:
        raise Unavailable(f"it would compile over {MOST_CUDNN_SHAPES} plans")
    # A causal mask already hides the padding from every real query.
    masks = [
        None
        if shape.causal or real.all()
        else shape.send(np.where(real, 0, -np.inf)[:, None, None], shape.dtype)
        for real in keys.real
    ]
    options = {"is_causal": shape.causal, "enable_gqa": shape.group > 1}

    def attend(q, k, v):
        calls = zip(queries.pad(q), keys.pad(k), keys.pad(v), masks, strict=True)
        with sdpa_kernel(backends) if backends else contextlib.nullcontext():
            return queries.unpad([F.scaled_dot_product_attention(*call, **options) for call in calls])

    return attend


def in_float32(peer, shape):
    """On small products a CPU's float32 kernels can make up for the casts."""
    attend = peer(replace(shape, dtype=torch.float32))
    return lambda q, k, v: attend(q.float(), k.float(), v.float()).to(q.dtype)


BUCKETS = {
    "padded": np.zeros_like,
    "bucketed by 8": lambda lengths: (lengths - 1) // 8,
    "bucketed by 16": lambda lengths: (lengths - 1) // 16,
    "bucketed by 32": lambda lengths: (lengths - 1) // 32,
    "looped": lambda lengths: np.arange(len(lengths)),
}
# cuDNN goes through SDPA. Its operator with offsets takes the head size for the longest segment in the
# backward pass and writes out of bounds (pytorch/pytorch#186142), which would end the whole run.
CUDNN = [SDPBackend.CUDNN_ATTENTION]
NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def uses_of_sdpa(title, backends=None):
    return {
        f"{title} {name}": functools.partial(sdpa, bucket_of=bucket_of, backends=backends)
        for name, bucket_of in BUCKETS.items()
    }


ON_A_CPU = uses_of_sdpa("SDPA")
IN_FLOAT32 = {"SDPA bucketed by 8, in float32": functools.partial(in_float32, ON_A_CPU["SDPA bucketed by 8"])}
ON_A_GPU = {
    "flash-attn": flash_package,
    "FlashAttention 2 in torch": flash_in_torch,
    "FlashAttention 2, bare operator": flash_operator,
    "memory-efficient, with offsets": efficient,
    "FlexAttention, compiled": flex,
    # Its default tiles do not divide smaller blocks, so those need the search.
    **{
        f"FlexAttention, compiled, autotuned, {block}": functools.partial(
            flex, block=block, mode="max-autotune-no-cudagraphs"
        )
        for block in (64, 128)
    },
    **uses_of_sdpa("SDPA", NOT_CUDNN),
    **uses_of_sdpa("cuDNN", CUDNN),
}
