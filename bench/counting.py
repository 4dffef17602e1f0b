"""The FLOPs, bytes and memory that a piece of code would cost a GPU, counted without doing the work.

A launch reads each input once and writes each output once, and only products and attention have FLOPs. So
the times that follow are floors. This replaces parts of torch and of the back ends: give it its own process.
"""

import contextlib
import os
import weakref
from typing import NamedTuple
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import cfe_kernels
from cfe_kernels import cards, compiled

SMALL = 1 << 14  # elements. Up to here an operation really runs, since code may branch on masks and lengths
FREE = ("empty", "new_empty", "_unsafe_view", "_record_function", "set_", "is_", "sym_", "_local_scalar")
PRODUCTS = ("mm", "addmm", "_addmm_activation", "bmm", "mv", "addmv")
# These read as much of their first argument as they return, and the next ones none of it.
GATHERS = ("embedding", "index", "index_select", "gather", "nll_loss_forward")
OVERWRITES = ("copy_", "fill_", "zero_", "_foreach_copy_", "new_zeros", "new_ones", "new_full")
KERNELS = (
    *("activate", "activate_backward", "attention_forward", "attention_backward", "attention_layout"),
    *("exp_product", "norm_forward", "norm_backward", "softmax_rows", "target_logits"),
)
BACKWARD_PRODUCTS = 2.5  # attention's five, for the two of its forward pass
SCORES: dict[int, int] = {}  # for each head, by the address of a layout


class Launch(NamedTuple):
    name: str
    flops: float
    bytes: int

    def seconds(self, card: cards.Profile) -> float:
        return max(self.flops / card.flops, self.bytes / card.bandwidth)


def tensors(tree):
    return [x for x in tree_leaves(tree) if torch.is_tensor(x)]


def size(*tree):
    """In bytes. What an expanded tensor repeats counts once."""
    return sum(min(x.numel() * x.itemsize, x.untyped_storage().nbytes()) for x in tensors(tree))


def cost(op, args, kwargs, result):
    name, flops = op.overloadpacket.__name__, 0.0
    if name in PRODUCTS:
        flops = 2 * result.numel() * tensors(args)[-2].shape[-1]
    elif "flash_attention" in name:
        q, k = args[1:3] if "backward" in name else args[:2]
        flops = 4 * q.numel() * k.shape[2] * (BACKWARD_PRODUCTS if "backward" in name else 1)

    written = result if op._schema.returns else args[0]
    if name == "_fused_adamw_":
        written = args[0], *args[2:4]
    if name in GATHERS:
        args = result, *args[1:]
    elif name == "index_put_":
        args, written = args[1:], args[2]
    elif name == "nll_loss_backward":
        args = args[2:]
    elif name in OVERWRITES or name.endswith("_like") or kwargs.get("beta") == 0:
        args = args[1:]
    return Launch(name, flops, size(args, written, kwargs.get("attn_mask")))


def without_values(op, args, kwargs):
    """The operation's results, unwritten."""
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]) if op._schema.returns else None

    def on(device):
        def move(x):
            if torch.is_tensor(x):
                return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=device)
            return torch.device(device) if isinstance(x, torch.device) else x

        return move

    args, kwargs = tree_map(on("meta"), (args, kwargs))
    return tree_map(on("cpu"), op(*args, **kwargs))


class Tally(TorchDispatchMode):
    """`launches`, and of the memory that was allocated within it, what is `held` and its `peak`."""

    def __init__(self):
        super().__init__()
        self.launches, self.peak, self.held, self._storages = [], 0, 0, weakref.WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if op.namespace == "cfe":
                return OPDEFS[op._name]._init_fn(*args, **kwargs)
            if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
                return op.decompose(*args, **kwargs)
        free = op.is_view or op.__name__.startswith(FREE)
        large = any(x.is_floating_point() and x.numel() > SMALL for x in tensors((args, kwargs)))
        skipped = (large and not free) or op is torch.ops.aten.addmm.dtype_out  # which only a GPU has
        result = without_values(op, args, kwargs) if skipped else op(*args, **kwargs)
        if not free:
            self.launches.append(cost(op, args, kwargs, result))
        if not (op.is_view or op._schema.is_mutable):
            for x in tensors(result):
                self._hold(x.untyped_storage())
        return result

    def _hold(self, storage):
        if storage not in self._storages:
            self._storages.add(storage)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, count):
        self.held -= count


def scores_of(offsets, causal):
    queries, keys = (x.diff() for x in offsets)
    if not causal:
        return int((queries * keys).sum())
    queries = queries.minimum(keys)
    return int((queries * keys - queries * (queries - 1) // 2).sum())


def counted(name, primitive, tally):
    """A kernel's launcher, which also adds the kernel to the tally."""

    def launcher(*args, **kwargs):
        result, flops = primitive(*args, **kwargs), 0.0
        moved = size(args, kwargs, result)
        if name == "attention_layout":
            with torch.utils._python_dispatch._disable_current_modes():
                SCORES[result[0].data_ptr()] = scores_of(args[0], args[3])
        elif name.startswith("attention"):
            call = args[0]
            flops = 4 * SCORES[call.layout[0].data_ptr()] * call.heads * call.projections[0].shape[2]
            flops *= BACKWARD_PRODUCTS if "backward" in name else 1
        elif name == "exp_product":
            flops = 2 * len(args[0]) * args[1].numel()
        elif name == "target_logits":
            moved += size(args[0]) - size(args[1])
        tally.launches.append(Launch(name, flops, moved))
        return result

    return launcher


@contextlib.contextmanager
def counting(card: cards.Profile):
    """A `Tally`, within which CPU tensors take the paths that this card's would, and no kernel runs."""
    module = mock.MagicMock(DEVICE="cpu", WIDEST_NORM=4096, WIDEST_HEAD=256)

    def dropout(x, p=0.5, training=True):  # one launch each way on a GPU, where the CPU takes more
        return torch.native_dropout(x, p, True)[0] if p and training else x

    tally, name = Tally(), "cuda" if card.architecture < 80 else "triton"
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, CFE_BACKEND=name))
        stack.enter_context(mock.patch.object(compiled, "module", lambda: module))
        kernels = cfe_kernels.backend(torch.empty(0))
        replaced = {
            **{f"{kernels.__name__}.{x}": counted(x, getattr(kernels, x), tally) for x in KERNELS},
            "cfe_kernels.cards.profile": lambda _: card,
            "cfe_core.train.step.can_replay": lambda _: False,
            "torch.Tensor.is_cuda": True,
            "torch.Tensor.is_cpu": False,
            "torch.cuda.current_stream": mock.Mock(),
            "torch.cuda.device_of": contextlib.nullcontext,
            "torch.cuda.get_device_capability": lambda _: divmod(card.architecture, 10),
            "torch.nn.functional.dropout": dropout,
        }
        if name == "triton":
            replaced["triton.runtime.jit.JITFunction.run"] = lambda *args, **kwargs: None
        else:
            replaced["cfe_kernels.cuda.launch._plain"] = lambda x: None
        for target, value in replaced.items():
            stack.enter_context(mock.patch(target, value))
        with tally:
            yield tally
