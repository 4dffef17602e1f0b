"""Keeping a GPU busy: launches replayed as CUDA graphs, and batches copied while the step before runs."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

Batch = TypeVar("Batch")
_MOST_GRAPHS = 32  # past this many signatures, the shapes are not static, and every call is a plain one


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, Tensor)]


def signature(arguments: Any) -> tuple[Any, ...]:
    """All that a graph fixes about its arguments: everything but the tensors' values."""
    return tuple((x.shape, x.dtype) if isinstance(x, Tensor) else x for x in tree_leaves(arguments))


class _Captured(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    outputs: Any


class Graphs:
    """Runs functions as graphs, one for each `signature`. They share their memory, and so never overlap.

    A function must launch the same work whenever its signature is the same, and read no value on the host.
    Whatever outlives a call, apart from its result, must have been allocated before.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._known: dict[tuple[Any, ...], _Captured | None] = {}

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        key = function.__name__, *signature(arguments)
        if len(self._known) > _MOST_GRAPHS:
            return function(*arguments)
        with torch.cuda.device(self._device):
            if key not in self._known:
                self._forget_graphs()
                self._known[key] = None
                return self._warm_up(function, arguments)
            if (captured := self._known[key]) is None:
                captured = self._known[key] = self._capture(function, arguments)
            torch._foreach_copy_(captured.inputs, _tensors(arguments))
            captured.graph.replay()
        return tree_map_only(Tensor, torch.clone, captured.outputs)  # the next replay overwrites them

    def _forget_graphs(self) -> None:
        """Their memory would lie idle beside a plain call's, and double the peak. They are captured again."""
        torch.cuda.current_stream().synchronize()
        self._known, self._pool = dict.fromkeys(self._known), torch.cuda.graph_pool_handle()
        torch.cuda.empty_cache()

    def _warm_up(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """A plain call, in which kernels compile and libraries set up the stream that will be captured."""
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = function(*arguments)
        torch.cuda.current_stream().wait_stream(self._stream)
        return result

    def _capture(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> _Captured:
        gc.collect()  # an earlier run's graph, if it were collected during the capture, would spoil it
        graph, inputs = torch.cuda.CUDAGraph(), tree_map_only(Tensor, torch.clone, arguments)
        with torch.cuda.graph(graph, self._pool, self._stream):
            outputs = function(*inputs)
        return _Captured(graph, _tensors(inputs), outputs)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def loaded_ahead(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Draws each batch on a stream of its own. The host runs ahead of the GPU, and so the copies do too."""
    if device.type != "cuda":
        yield from batches
        return
    remaining, copier, worker = iter(batches), _copy_stream(device), torch.cuda.current_stream(device)
    while True:
        with torch.cuda.stream(copier):
            batch = next(remaining, None)
        if batch is None:
            return
        worker.wait_stream(copier)
        for tensor in _tensors(batch):
            if tensor.is_cuda:
                tensor.record_stream(worker)  # or the next batch could take its memory too soon
        yield batch
