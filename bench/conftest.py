"""`race` checks that contenders agree and times them in turns; `report` puts figures in the results."""

import gc
from pathlib import Path

import pytest
import torch

from bench import printing, result_file, setting
from bench.launching import once
from bench.lengths import described, lengths_of
from bench.peers import absent
from bench.presets import PRESETS, QUICK_FILES, QUICK_ROUNDS, Preset, label, preset_for
from bench.race import OURS, Race
from cfe_core.devices import default_device

RESULTS, PRESET, ERRORS = pytest.StashKey[dict](), pytest.StashKey[Preset](), pytest.StashKey[dict]()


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


@pytest.fixture
def race(request, benchmark, preset, report, tiny):
    """`race(ours, peers, agrees)`. Each contender is a function that builds its work, so that a peer that
    cannot run here is listed with its reason. `memory` is for all, or by name. `Race` has the rest."""
    options = request.config.option
    unwanted = [*options.without, *["compiled"] * options.no_compile]
    left_out = dict.fromkeys(unwanted, "left out of this run") | preset.without

    def run(ours, peers, agrees, rounds=3, close_rounds=7, launch=once, memory=None):
        torch.compiler.reset()
        gc.collect()
        held = Race(default_device(), agrees, launch)
        for name, build in {OURS: ours, **peers}.items():
            reason = next((why for word, why in left_out.items() if word in name and name != OURS), None)
            peak = memory.get(name) if isinstance(memory, dict) else memory
            held.enter(name, absent(reason) if reason else build, peak)
        if options.full and not tiny:
            benchmark.pedantic(held.run, (rounds * preset.more_rounds, close_rounds, True))
        else:
            benchmark.pedantic(held.run, (1 if tiny else QUICK_ROUNDS,))
        report("ms", held.milliseconds(), held.skipped)
        if held.peaks:
            report("MiB", held.peaks)
        request.config.stash[ERRORS] |= held.errors
        assert not held.faults(), held.faults()

    # An assembly's variants share their functions, and past the limit the compiler gives up on one.
    with torch._dynamo.config.patch(recompile_limit=64):
        yield run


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
