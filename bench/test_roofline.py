"""The roofline table. Without a GPU it is projections; on one, the same work is timed beside its floor."""

import functools

import pytest
import torch

from bench.launching import in_bursts, once, replayed
from bench.roofline import in_a_process
from bench.roofline_cases import CASES, Sizes
from cfe_core.demo.comparison import seconds_of
from cfe_core.devices import default_device, describe, fastest_dtype
from cfe_kernels import cards

DEVICE = default_device()
GPU = DEVICE.type == "cuda"
each_case = pytest.mark.parametrize("case", CASES)


@functools.cache
def projected(card, tiny):
    return in_a_process("--card", card, *["--tiny"] * tiny)[card]


@each_case
@pytest.mark.parametrize("card", [x.name for x in cards.PROFILES])
@pytest.mark.skipif(GPU, reason="measured instead")
def test_projection(benchmark, report, tiny, card, case):
    sides = benchmark.pedantic(lambda: projected(card, tiny)[case])
    report("ms, projected", {side: x["ms"] for side, x in sides.items()})


@each_case
def test_measurement(benchmark, report, tiny, case):
    """The ops are replayed as graphs, so that the host's work does not hide the kernels'."""
    if not (GPU or tiny):
        pytest.skip("needs a GPU")
    sizes = Sizes(DEVICE, fastest_dtype(DEVICE))
    launch = functools.partial(in_bursts, replayed) if GPU and not case.startswith("step") else once
    builders = CASES[case](sizes.tiny() if tiny else sizes)
    (ours, calls), (stock, stock_calls) = (launch(build()) for build in builders)
    theirs = []
    benchmark.pedantic(
        lambda: seconds_of(ours),
        setup=lambda: theirs.append(seconds_of(stock)),
        rounds=1 if tiny else 15,
        warmup_rounds=3,
    )
    figures = {
        "ours": 1e3 * benchmark.stats["median"] / calls,
        "stock": 1e3 * torch.tensor(theirs[3:]).median().item() / stock_calls,
    }
    for card in (x.name for x in cards.PROFILES if x.name in describe(DEVICE)):
        figures["our floor, projected"] = projected(card, tiny)[case]["ours"]["ms"]
    report("ms", figures)
