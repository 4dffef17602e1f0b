"""What a piece of code would ask of a GPU, seen from the CPU."""

import collections
import contextlib
import itertools

import torch
from torch._library.custom_ops import OPDEFS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
_FREE = ("empty", "new_empty", "_unsafe_view", "_record_function", "set_", "is_", "sym_")


def waits_for_the_host(op, args):
    """Reads a value, sizes its result by values, or sends one that a graph would keep for ever."""
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
        return any(x is not None and x.dtype == torch.bool for x in args[1])
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return op is aten.lift_fresh.default or bool(tags & set(op.tags))


class Launches(TorchDispatchMode):
    """Counts the operations that compute something, within our ops too. Views and allocations are free."""

    def __init__(self):
        super().__init__()
        self.counts, self.waits, self.largest, self.shapes = collections.Counter(), [], 0, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if op.namespace == "cfe":
                return OPDEFS[op._name]._init_fn(*args, **kwargs)
            if op.has_kernel_for_dispatch_key("CompositeImplicitAutograd"):
                return op.decompose(*args, **kwargs)
        if waits_for_the_host(op, args):
            self.waits.append(op)
        if op is aten.addmm.dtype_out:  # which only a GPU has
            total, a, b, dtype = args
            result = torch.addmm(total, a.to(dtype), b.to(dtype), **kwargs)
        else:
            result = op(*args, **kwargs)
        tensors = [x for x in tree_leaves(result) if torch.is_tensor(x)]
        if not (op.is_view or op.__name__.startswith(_FREE) or [x.numel() for x in tensors] == [0]):
            self.counts[op.overloadpacket.__name__] += 1
            self.shapes.append((op, *(x.shape for x in tensors)))
            self.largest = max([self.largest, *(x.numel() for x in tensors)])
        return result


@contextlib.contextmanager
def counting_triton(monkeypatch, launches):
    """The Triton back end as it runs on a GPU, except that its kernels are counted and not run."""
    from triton.runtime.jit import JITFunction

    def launch(kernel, *args, grid, **options):
        launches.counts[kernel.__name__] += 1
        launches.shapes.append((kernel.__name__, grid, *(x for x in args if isinstance(x, int | float))))

    with monkeypatch.context() as patch:
        patch.setenv("CFE_BACKEND", "triton")
        patch.setattr(JITFunction, "run", launch)
        patch.setattr(torch.Tensor, "is_cuda", True, raising=False)
        patch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        yield


class _Recording(TorchDispatchMode):
    def __init__(self, calls):
        super().__init__()
        self._calls = calls

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not waits_for_the_host(op, args), f"a graph cannot capture {op}"
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            self._calls.append((op, args, kwargs or {}, result))
        return result


class RecordedGraph:
    """A CUDA graph's meaning: the captured operations again, on the same memory, and none of the Python."""

    def __init__(self):
        self.calls, self.replays = [], 0

    def capturing(self, pool, stream):
        stream.log.append(f"capture on {stream.name} in pool {pool}")
        return _Recording(self.calls)

    @torch.no_grad()
    def replay(self):
        self.replays += 1
        if self.replays == 1:
            return  # a real capture computes nothing, but this one has
        for op, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


class Stream:
    """Writes what is asked of it into `log`."""

    def __init__(self, name, log):
        self.name, self.log = name, log

    def wait_stream(self, other):
        self.log.append(f"{self.name} waits for {other.name}")

    def synchronize(self):
        self.log.append(f"host waits for {self.name}")

    def __enter__(self):
        self.log.append(f"on {self.name}")

    def __exit__(self, *_):
        self.log.append(f"off {self.name}")


def pretend_cuda(monkeypatch):
    """Stand-ins for streams and graphs. Returns the streams' log."""
    log = []
    stand_ins = {
        "Stream": lambda _: Stream("side", log),
        "current_stream": lambda *_: Stream("main", log),
        "stream": lambda stream: stream,
        "device": contextlib.nullcontext,
        "graph_pool_handle": itertools.count().__next__,
        "CUDAGraph": RecordedGraph,
        "graph": RecordedGraph.capturing,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    return log
