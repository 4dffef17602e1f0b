"""The peak memory of a call's tensors."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile


def peak_mib(work, device: torch.device) -> float:
    """The most that torch's allocator held at once during `work()`, beyond what it held before.

    A process's resident size would not do on a CPU: it keeps what an earlier contender has freed.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((x.nbytes() for x in events), initial=0)) / 2**20
