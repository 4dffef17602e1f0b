"""`race`: checks that contenders agree, times them in turns, and prints one table at the end."""

import functools
import statistics
from pathlib import Path

import pytest
import torch

from bench.launching import once
from bench.lengths import fitted, measured, origin, sampled
from cfe_core.demo.comparison import seconds_of
from cfe_core.devices import default_device, describe

ROWS = pytest.StashKey[list]()
ALWAYS_RUN = ("eager", "stock", "floor", "patched model in a plain loop")
DISAGREES = "its result is not ours"


def pytest_addoption(parser):
    parser.addoption("--tiny", action="store_true", help="sizes that only show that the code runs")
    parser.addoption(
        "--no-compile", action="store_true", help="leave out the peers that take minutes to compile"
    )
    parser.addoption(
        "--without", action="append", default=[], metavar="WORD", help="leave out peers so named; repeats"
    )
    parser.addoption(
        "--text",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="real sentences, for their lengths: line-aligned files, the source's first; repeats",
    )


def pytest_configure(config):
    config.stash[ROWS] = []


def pytest_benchmark_update_machine_info(config, machine_info):
    machine_info.pop("node")
    machine_info |= {"device": describe(default_device()), "torch": torch.__version__}
    machine_info["sentence lengths"] = origin(config.getoption("--text"))


@pytest.fixture(scope="session")
def lengths(pytestconfig):
    """`lengths(count)`: seeded lengths of aligned sentences, [languages, count]. Row 0 is the source."""
    files = pytestconfig.getoption("--text")
    return functools.partial(sampled, measured(files)) if files else fitted


@pytest.fixture
def tiny(request):
    torch.manual_seed(0)
    return request.config.getoption("--tiny")


@pytest.fixture
def report(request, benchmark):
    """Adds figures to the table and to pytest-benchmark's results."""

    def add(unit, figures, skipped=None):
        benchmark.extra_info.update({unit: figures, "skipped": skipped or {}})
        request.config.stash[ROWS].append(
            (request.node.name.removeprefix("test_"), unit, figures, skipped or {})
        )

    return add


@pytest.fixture
def race(request, benchmark, report, tiny):
    """`race(ours, peers, agrees)`. Each peer is a function that builds its work, so that one that cannot run
    here is listed with its reason. `agrees(name, result, our_result)` sees each one's first result.
    `launch` is one of the ways in `launching`, for all alike."""

    def run(ours, peers, agrees, rounds=7, launch=once):
        torch.compiler.reset()
        expected, ready, skipped, calls = ours(), {}, {}, {}
        ours, calls["ours"] = launch(ours)
        for name, build in peers.items():
            if "compiled" in name and request.config.getoption("--no-compile"):
                skipped[name] = "--no-compile"
                continue
            if any(word in name for word in request.config.getoption("--without")):
                skipped[name] = "--without"
                continue
            try:
                work, calls[name] = launch(build())
                result = work()
            except Exception as error:  # a peer may lack its package, this device or the memory
                if name in ALWAYS_RUN:
                    raise
                skipped[name] = f"{type(error).__name__}: {error}".splitlines()[0][:90]
                continue
            if agrees(name, result, expected):
                ready[name] = work
            else:
                skipped[name] = DISAGREES

        times = {name: [] for name in ready}

        def peers_take_their_turns():
            for name, work in ready.items():
                times[name].append(seconds_of(work))

        rounds = 1 if tiny else rounds * (4 if default_device().type == "cuda" else 1)
        benchmark.pedantic(
            lambda: seconds_of(ours), setup=peers_take_their_turns, rounds=rounds, warmup_rounds=1
        )
        seconds = {"ours": benchmark.stats["median"]} | {
            name: statistics.median(x[1:]) for name, x in times.items()
        }
        benchmark.extra_info["calls a round"] = calls["ours"]
        report("ms", {name: 1e3 * value / calls[name] for name, value in seconds.items()}, skipped)
        assert DISAGREES not in skipped.values(), skipped

    return run


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    if not (rows := config.stash.get(ROWS, None)):
        return
    print(f"\n{describe(default_device())}, torch {torch.__version__}. Medians, and each over ours.")
    print(f"Sentence lengths: {origin(config.getoption('--text'))}.")
    for title, unit, figures, skipped in rows:
        print(f"\n{title}")
        for name, value in figures.items():
            print(f"  {name:<44}{value:10.3f} {unit:<4}{value / max(figures['ours'], 1e-9):7.2f}×")
        for name, reason in skipped.items():
            print(f"  {name:<44}skipped: {reason}")
