"""The peak memory of a call's tensors, and of a process."""

import re
from collections.abc import Callable
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

RESIDENT = Path("/proc/self/status")


def growth(device: torch.device) -> Callable[[], int]:
    """Tells by how many bytes the peak has since passed what is held now. On a CPU, in resident size."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
        return lambda: torch.cuda.max_memory_allocated(device) - allocated

    def resident(field: str) -> int:
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", RESIDENT.read_text())[1])

    RESIDENT.with_name("clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    return lambda: resident("VmHWM") - before


def peak_mib(work, device: torch.device) -> float:
    """The most that torch's allocator held at once during `work()`, beyond what it held before.

    A process's resident size would not do on a CPU: it keeps what an earlier contender has freed.
    """
    if device.type == "cuda":
        peak_bytes = growth(device)
        work()
        return peak_bytes() / 2**20
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        work()
    events = [x for x in recorded.profiler.kineto_results.events() if x.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate((x.nbytes() for x in events), initial=0)) / 2**20
