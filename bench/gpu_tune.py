"""Sweeps the Triton kernels' tiles on this machine's GPU, in under eight minutes.

It needs no network and no install, goes on past a failure, and prints last this card's row for `TILES`.
"""

import argparse
import itertools
import json
import math
import os
import random
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench import tuning_cases as cases
from bench.workers import OUT_OF_TIME, Failure, Workers
from cfe_core.devices import default_device, describe
from cfe_kernels.triton.tiles import AttentionTile, Tiles, for_card

ALL_SECONDS, PATIENCE_SECONDS = 400, 40
CHECKING_SHARE = 0.65  # of a sweep's time; the rest is for timing
NOISE = 1.02  # the present choice stays unless another is this much faster
CHECKED_ROWS, TINY_ROWS, TINY_VOCABULARY = 300, 5, 150
NEVER = 1 << 30

Changes = dict[str, Any]
Times = list[list[float]]  # by candidate and case; inf where there is none


class Sweep(NamedTuple):
    candidates: list[Changes]
    cases: list[partial]
    rows: int
    decide: Callable[[Times], Changes | None]


def fastest(present: Changes, others: list[Changes], work: list[partial], rows: int, tiny: bool) -> Sweep:
    """The candidate with the least geometric mean over the cases wins."""
    others = [x for x in others if x != present]
    random.Random(0).shuffle(others)  # a deadline then leaves a fair sample
    candidates = [present, *others[: 1 if tiny else None]]

    def decide(times: Times) -> Changes | None:
        means = [math.prod(row) ** (1 / len(row)) for row in times]
        means[0] /= NOISE
        return candidates[means.index(min(means))] if min(means) < math.inf else None

    return Sweep(candidates, work, rows, decide)


def crossing(field: str, below: Changes, above: Changes, work: dict[int, partial], rows: int) -> Sweep:
    """Sets `field` to the last of the sizes in `work` for which `below` should serve."""

    def decide(times: Times) -> Changes | None:
        costs = [math.prod(times[0][:cut] + times[1][cut:]) for cut in range(len(work) + 1)]
        compared = all(map(math.isfinite, itertools.chain(*times)))
        return {field: [min(work) // 2, *work][costs.index(min(costs))]} if compared else None

    return Sweep([below, above], list(work.values()), rows, decide)


def grid(best: Tiles, **values: Sequence[Any]) -> tuple[Changes, list[Changes]]:
    """The present values of these fields, and every combination of the given ones."""
    combinations = [dict(zip(values, row, strict=True)) for row in itertools.product(*values.values())]
    return {field: getattr(best, field) for field in values}, combinations


def product(best: Tiles, tiny: bool) -> Sweep:
    shapes = [(*tile, depth) for tile in ((64, 128), (128, 64), (128, 128), (64, 256)) for depth in (32, 64)]
    shapes += [(128, 256, 64), (256, 128, 64)]
    present, others = grid(best, product=shapes, product_warps=(4, 8), product_stages=(2, 3, 4))
    others = [x for x in others if math.prod(x["product"][:2]) <= 128 * 32 * x["product_warps"]]
    work = [partial(cases.head, vocabulary=TINY_VOCABULARY if tiny else 32000, width=32 if tiny else 512)]
    return fastest(present, others, work, 3584, tiny)


def epilogue(best: Tiles, tiny: bool) -> Sweep:
    head = partial(cases.head, vocabulary=TINY_VOCABULARY if tiny else 32000)
    work = {width: partial(head, width=width) for width in ([16] if tiny else [512, 768, 1024, 2048, 4096])}
    return crossing("widest_epilogue", {"widest_epilogue": NEVER}, {"widest_epilogue": 0}, work, 3584)


def rows(best: Tiles, tiny: bool) -> Sweep:
    present, others = grid(best, row_block=(2048, 4096, 8192, 16384), row_warps=(4, 8, 16, 32))
    others = [x for x in others if 8 <= x["row_block"] // (32 * x["row_warps"]) <= 32]
    work = [
        partial(cases.row_kernel, vocabulary=size)
        for size in ([TINY_VOCABULARY] if tiny else [32000, 128256])
    ]
    return fastest(present, others, work, 2048, tiny)


def norm(best: Tiles, tiny: bool) -> Sweep:
    work = [partial(cases.norm, width=width) for width in ([24] if tiny else [512, 1024])]
    return fastest(*grid(best, norm_elements=(512, 1024, 2048, 4096, 8192)), work, 7168, tiny)


def attention(best: Tiles, tiny: bool, head_dim: int, backward: bool) -> Sweep:
    def placed(tile: AttentionTile) -> Changes:
        pair = best.attention[head_dim]
        return {"attention": {head_dim: (pair[0], tile) if backward else (tile, pair[1])}}

    def is_plausible(tile: AttentionTile) -> bool:
        """By the registers that each thread needs for its sums alone."""
        sums = (2 * tile.keys if backward else tile.queries) * head_dim // (32 * tile.warps)
        return 8 <= sums <= tile.registers // 2

    options = itertools.product((16, 32, 64), (16, 32, 64), (1, 2, 4, 8), (128, 168, 255))
    others = [placed(tile) for tile in itertools.starmap(AttentionTile, options) if is_plausible(tile)]
    passes = ["backward" if backward else "forward"]
    plain = partial(cases.attention, heads=1 if tiny else 8, head_dim=head_dim, passes=passes)
    work = [plain, partial(plain, causal=True, dropout=True)]
    return fastest(placed(best.attention[head_dim][backward]), others, work, 7168, tiny)


def flash(best: Tiles, tiny: bool, field: str, argument: str, sizes: list[int]) -> Sweep:
    both = partial(
        cases.attention, heads=1 if tiny else 8, head_dim=64, passes=["forward", "backward"], causal=True
    )
    work = {size: partial(both, **{argument: size}) for size in ([8] if tiny else sizes)}
    ours = {"flash_mean": NEVER, "flash_longest": NEVER}
    return crossing(field, ours, {"flash_longest": 0}, work, 7168)


# Each sweep's share of the time. A sweep starts from what those before it chose.
SWEEPS: dict[str, tuple[int, Callable[[Tiles, bool], Sweep]]] = {
    "product": (7, product),
    "rows": (2, rows),
    "norm": (2, norm),
    "epilogue": (2, epilogue),
    "attention-64-forward": (5, partial(attention, head_dim=64, backward=False)),
    "attention-64-backward": (8, partial(attention, head_dim=64, backward=True)),
    "flash-mean": (
        2,
        partial(flash, field="flash_mean", argument="each", sizes=[48, 64, 96, 128, 192, 256, 384, 512]),
    ),
    "flash-longest": (
        2,
        partial(flash, field="flash_longest", argument="longest", sizes=[192, 256, 512, 1024, 2048, 4096]),
    ),
    "attention-128-forward": (3, partial(attention, head_dim=128, backward=False)),
    "attention-128-backward": (4, partial(attention, head_dim=128, backward=True)),
    "attention-256-forward": (2, partial(attention, head_dim=256, backward=False)),
    "attention-256-backward": (3, partial(attention, head_dim=256, backward=True)),
}
PARTS = sorted({*SWEEPS, *(name.partition("-")[0] for name in SWEEPS)})


def changed(tiles: Tiles, changes: Changes) -> Tiles:
    return tiles._replace(**changes | {"attention": tiles.attention | changes.get("attention", {})})


def measure(
    sweep: Sweep, best: Tiles, workers: Workers, timer: Workers, jobs: int, seconds: float, tiny: bool
) -> list[list[Any]]:
    """Microseconds or a `Failure`, by candidate and case. Checks run side by side, and timings alone."""
    start, pairs = time.monotonic(), list(itertools.product(sweep.candidates, sweep.cases))
    patience, count = math.inf if tiny else PATIENCE_SECONDS, len(sweep.cases)

    def calls(function: Callable[..., float], numbers: Sequence[int], rows: int) -> list[partial]:
        rows = TINY_ROWS if tiny else rows
        return [partial(function, changed(best, pairs[n][0]), pairs[n][1], rows) for n in numbers]

    checks = calls(cases.check, range(len(pairs)), CHECKED_ROWS)
    results = workers.map(checks, jobs, start + CHECKING_SHARE * seconds, patience)
    fit = [n for n, result in enumerate(results) if not isinstance(result, Failure)]
    # Slow checks take time from the later sweeps, which is better than leaving this one untimed.
    deadline = max(start + seconds, time.monotonic() + (1 - CHECKING_SHARE) * seconds)
    times = timer.map(calls(cases.microseconds, fit, sweep.rows), 1, deadline, patience)
    for n, result in zip(fit, times, strict=True):
        results[n] = result
    return [results[n : n + count] for n in range(0, len(results), count)]


def table_row(architecture: int, tiles: Tiles) -> str:
    """As `ruff format` would write it."""
    lines = [f"{architecture}: Tiles("]
    for field, value in tiles._asdict().items():
        if field == "attention":
            pairs = (
                f"        {n}: (AttentionTile{(*a,)}, AttentionTile{(*b,)})," for n, (a, b) in value.items()
            )
            lines += ["    attention={", *pairs, "    },"]
        else:
            lines.append(f"    {field}={value},")
    return "\n".join(f"    {line}" for line in [*lines, "),"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the full results")
    parser.add_argument("--part", action="append", choices=PARTS, help="only this; may repeat")
    parser.add_argument("--jobs", type=int, default=min(os.cpu_count() or 1, 16), help="compiling processes")
    parser.add_argument(
        "--rehearse", action="store_true", help="at tiny sizes, in Triton's interpreter if there is no GPU"
    )
    options, device = parser.parse_args(), default_device()
    if device.type == "cpu" and not options.rehearse:
        parser.error("torch sees no GPU")
    major, minor = (8, 0) if device.type == "cpu" else torch.cuda.get_device_capability(device)
    if major < 8:
        parser.error(f"Triton needs sm_80 or newer, and this card is sm_{major}{minor}")
    interpret = str(int(device.type == "cpu"))
    os.environ.update(CFE_BACKEND="triton", TRITON_INTERPRET=interpret, OMP_NUM_THREADS="1")  # the workers'
    options.out.mkdir(parents=True, exist_ok=True)

    names = [name for name in SWEEPS if name.startswith(tuple(options.part or [""]))]
    best, workers, tiny, troubled = for_card(device), Workers(), options.rehearse, []
    report: dict[str, Any] = {"device": describe(device), "torch": torch.__version__, "sweeps": {}}
    deadline = time.monotonic() + (math.inf if tiny else ALL_SECONDS)
    print(describe(device) + ": a rehearsal" * tiny)
    timer = Workers()  # always the same process, so that no sweep pays for its imports
    timer.map([cases.prepare_timing], 1, math.inf, 3 * PATIENCE_SECONDS)
    for number, name in enumerate(names):
        share = SWEEPS[name][0] / sum(SWEEPS[later][0] for later in names[number:])
        sweep, seconds = SWEEPS[name][1](best, tiny), share * (deadline - time.monotonic())
        results = measure(sweep, best, workers, timer, options.jobs, seconds, tiny)
        times = [[math.inf if isinstance(x, Failure) else x for x in row] for row in results]
        reasons = [x.reason for row in results for x in row if isinstance(x, Failure)]
        choice, wrong = sweep.decide(times), sum(x.startswith(ArithmeticError.__name__) for x in reasons)
        best = changed(best, choice or {})
        troubled += [name] * (choice is None or wrong > 0)
        late = reasons.count(OUT_OF_TIME)
        counts = f"{len(times) * len(sweep.cases) - len(reasons)} timed, {wrong} wrong, "
        counts += f"{len(reasons) - wrong - late} unfit, {late} {OUT_OF_TIME}"
        if choice is None:
            counts += f"; FAILED: {reasons[0]}"
        elif choice in sweep.candidates:
            counts += f"; {sum(times[0]):.1f} → {sum(times[sweep.candidates.index(choice)]):.1f} µs"
        print(f"{name:<24}{counts}", flush=True)
        report["sweeps"][name] = {
            "cases": [case.keywords for case in sweep.cases],
            "choice": choice,
            "candidates": [
                {"changes": changes, "microseconds": [x.reason if isinstance(x, Failure) else x for x in row]}
                for changes, row in zip(sweep.candidates, results, strict=True)
            ],
        }
        (options.out / "gpu-tune.json").write_text(json.dumps(report, indent=1), encoding="utf-8")
    workers.close()
    timer.close()

    complete = len(names) == len(SWEEPS) and not troubled and not tiny
    row = table_row(10 * major + minor, best._replace(measured=best.measured or complete))
    (options.out / "gpu-tune.txt").write_text(row + "\n", encoding="utf-8")
    print(f"\nFor TILES in kernels/cfe_kernels/triton/tiles.py:\n{row}")
    return int(bool(troubled))


if __name__ == "__main__":
    sys.exit(main())
