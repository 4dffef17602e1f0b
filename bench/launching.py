"""How work reaches a GPU: launch by launch, or replayed as a CUDA graph."""

import torch

from cfe_core.demo.comparison import seconds_of

BURST_SECONDS, MOST_CALLS = 5e-3, 32


def replayed(work, calls=1):
    """`calls` calls of `work` as one CUDA graph. Each replay returns the last call's result."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    try:
        with torch.cuda.stream(stream):
            work()  # compiles, tunes, and makes this stream's workspaces
            work()
            # A wait for the host must raise here: during a capture it would spoil every later one.
            torch.cuda.set_sync_debug_mode("error")
            work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
        torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = repeated(work, calls)()

    def replay(owner=work):  # a graph does not keep the tensors that it reads alive
        graph.replay()
        return result

    return replay


def repeated(work, calls):
    def run():
        for _ in range(calls - 1):
            work()
        return work()

    return run


def once(work):
    """The work to time, and how many calls it makes."""
    return work, 1


def in_bursts(launch, work):
    """Likewise, with enough calls to hide the wait for the GPU, which takes as long as a small kernel."""
    work()
    calls = min(max(int(BURST_SECONDS / seconds_of(work)), 1), MOST_CALLS)
    return launch(work, calls), calls
