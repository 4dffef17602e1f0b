"""`race` checks that contenders agree and times them in turns; `report` puts figures in the results."""

import statistics
import traceback
from pathlib import Path

import pytest
import torch

from bench import printing, result_file, setting
from bench.launching import once
from bench.lengths import described, lengths_of
from bench.memory import peak_mib
from bench.presets import PRESETS, QUICK_FILES, QUICK_ROUNDS, Preset, label, preset_for
from bench.result_file import FLOOR, PEAK
from cfe_core.demo.comparison import seconds_of
from cfe_core.devices import default_device

RESULTS, PRESET, ERRORS = pytest.StashKey[dict](), pytest.StashKey[Preset](), pytest.StashKey[dict]()
ALWAYS_RUN = ("eager", "stock", FLOOR, "patched model in a plain loop")
DISAGREES = "its result is not ours"


def pytest_addoption(parser):
    add = parser.getgroup("cfe-core's benchmarks").addoption
    add("--full", action="store_true", help="every case and peer, in the place of the quick run")
    add("--tiny", action="store_true", help="sizes that only show that the code runs")
    add("--preset", choices=PRESETS, help="the sizes; by default the device's")
    add("--results", type=Path, metavar="FILE", help="where to write the results")
    add("--no-compile", action="store_true", help="leave out the peers that take minutes to compile")
    add("--without", action="append", default=[], metavar="WORD", help="leave out peers so named; repeats")
    add(
        "--text",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help="real sentences, for their lengths: line-aligned files, the source's first; repeats",
    )
    add("--text-name", default="real text", metavar="NAME", help="what the results call that text")


def pytest_configure(config):
    options = config.option
    try:
        device, text = default_device(), described(tuple(options.text), options.text_name)
    except (ValueError, OSError) as error:
        raise pytest.UsageError(error) from None
    preset = PRESETS[options.preset] if options.preset else preset_for(device)
    config.stash[PRESET], config.stash[ERRORS] = preset if options.full else preset.quickly(), {}
    mode = "tiny" if options.tiny else "full" if options.full else "quick"
    run = setting.code() | {"preset": preset.name, "mode": mode, "text": text, "cases": {}}
    config.stash[RESULTS] = result_file.new(setting.hardware(device), run)


def pytest_ignore_collect(collection_path, config):
    """A benchmark that is asked for, by its file or with -k, runs in any mode."""
    narrowed = not (config.option.full or config.option.keyword)
    return (narrowed and collection_path.stem not in (*QUICK_FILES, "bench")) or None


def pytest_generate_tests(metafunc):
    config = metafunc.config
    fastest = config.stash[RESULTS]["hardware"]["precision"]
    for name, cases in config.stash[PRESET].cases.items():
        if name in metafunc.fixturenames:
            # Where float32 is the fastest type, two cases become one.
            named = {label(case).replace("fastest", fastest): case for case in cases}
            metafunc.parametrize(name, list(named.values()), ids=list(named))


def case_of(item):
    cases = item.config.stash[RESULTS]["runs"][0]["cases"]
    return cases.setdefault(item.name.removeprefix("test_"), {"figures": {}, "skipped": {}})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Saves after each case, so that an interrupted run keeps what it has."""
    outcome = yield
    if outcome.failed:
        case_of(item)["failed"] = True
    elif outcome.skipped:
        case_of(item)["skipped"]["ours"] = call.excinfo.value.msg.partition(":")[0]
    if call.when == "teardown" and item.config.option.results:
        result_file.write(item.config.option.results, item.config.stash[RESULTS])
    return outcome


@pytest.fixture(scope="session")
def preset(pytestconfig):
    return pytestconfig.stash[PRESET]


@pytest.fixture(scope="session")
def lengths(pytestconfig):
    """`lengths(count)`: seeded lengths of aligned sentences, [languages, count]. Row 0 is the source."""
    return lengths_of(tuple(pytestconfig.option.text))


@pytest.fixture
def tiny(request):
    torch.manual_seed(0)
    return request.config.option.tiny


@pytest.fixture
def report(request):
    """`report(unit, {contender: figure})`, with ours among the contenders. Once for each unit."""

    def add(unit, figures, skipped=None):
        case = case_of(request.node)
        case["figures"][unit] = {name: float(f"{value:.6g}") for name, value in figures.items()}
        case["skipped"] |= skipped or {}

    return add


def reason_for(error):
    """Other people's messages may hold paths, so the results keep only the kind of their errors."""
    if isinstance(error, ModuleNotFoundError):
        return f"{error.name} is not installed"
    place = traceback.extract_tb(error.__traceback__)[-1]
    our_own = Path(place.filename).parent == Path(__file__).parent and place.line.startswith("raise ")
    return str(error) if our_own else type(error).__name__


@pytest.fixture
def race(request, benchmark, preset, report, tiny):
    """`race(ours, peers, agrees)`. Each peer is a function that builds its work, so that one that cannot run
    here is listed with its reason. `agrees(name, result, our_result)` sees each peer's first result.
    `launch` is one of the ways in `launching`, for all alike. `memory` adds each one's peak in a call, and is
    for work in this process that keeps nothing between calls."""
    options = request.config.option
    left_out = [*preset.without, *options.without, *["compiled"] * options.no_compile]

    def run(ours, peers, agrees, rounds=7, launch=once, memory=False):
        torch.compiler.reset()
        expected, ready, skipped, calls, peaks = ours(), {}, {}, {}, {}

        def enter(name, work):
            timed, calls[name] = launch(work)
            result = timed()
            if name not in ("ours", FLOOR, PEAK) and not agrees(name, result, expected):
                skipped[name] = DISAGREES
                return
            del result
            if memory and name not in (FLOOR, PEAK):
                peaks[name] = peak_mib(work, default_device())
            elif name != "ours" and options.full:
                timed()  # a second call may still compile, or make an optimiser's state
            ready[name] = timed

        enter("ours", ours)
        for name, build in peers.items():
            if any(word in name for word in left_out):
                skipped[name] = "left out of this run"
                continue
            try:
                enter(name, build())
            except Exception as error:  # a peer may lack its package, this device or the memory
                if name in ALWAYS_RUN and not isinstance(error, torch.OutOfMemoryError):
                    raise
                skipped[name] = reason_for(error)
                if skipped[name] == type(error).__name__:
                    request.config.stash[ERRORS][name] = f"{skipped[name]}: {error}".splitlines()[0][:200]

        times = {name: [] for name in ready}

        def take_turns():
            for name, work in ready.items():
                times[name].append(seconds_of(work))

        if not options.full:
            rounds = min(rounds, QUICK_ROUNDS)
        benchmark.pedantic(take_turns, rounds=1 if tiny else rounds * preset.more_rounds)
        report("ms", {name: 1e3 * statistics.median(x) / calls[name] for name, x in times.items()}, skipped)
        if memory:
            report("MiB", peaks)
        assert DISAGREES not in skipped.values(), skipped

    return run


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    results = config.stash.get(RESULTS, None)
    if not results or not result_file.cases_of(results):
        return
    asked_for_all = not config.option.keyword and all(Path(x).is_dir() for x in config.args)
    print("", *printing.table(results), sep="\n")
    for name, error in config.stash[ERRORS].items():
        print(f"{name} could not run: {error}")
    print(*printing.targets(results, unmeasured=asked_for_all), sep="\n")
