"""Projections for the papers' cards, from the FLOPs and bytes that the code asks for: `make roofline`.

Each launch takes the longer of its FLOPs at the card's peak and its bytes at the card's bandwidth.
Nothing here is measured; `bench/test_roofline.py` times the same work on a GPU.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import torch

from bench.counting import counting
from bench.roofline_cases import CASES, Sizes
from cfe_kernels import cards

ROOT = Path(__file__).parents[1]


def project(case: str, card: cards.Profile, sizes: Sizes, side: str) -> dict[str, float]:
    """One call of "ours" or of "stock", after a first that sets up the optimiser."""
    with counting(card):
        build = CASES[case](sizes)[side == "stock"]
    with counting(card) as tally:
        work = build()
        work()
        tally.launches.clear()
        work()
    return {
        "GFLOP": sum(x.flops for x in tally.launches) / 1e9,
        "MB": sum(x.bytes for x in tally.launches) / 1e6,
        "ms": sum(x.seconds(card) for x in tally.launches) * 1e3,
        "kept bytes": tally.held,
        "peak bytes": tally.peak,
    }


def in_a_process(*arguments: str) -> dict:
    """`main`'s figures, by card, case and side."""
    path = os.pathsep.join([str(ROOT), str(ROOT / "kernels")])
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": path}
    command = [sys.executable, "-m", "bench.roofline", "--json", *arguments]
    return json.loads(subprocess.check_output(command, env=environment))


def table(card: str, cases: dict) -> str:
    lines = [
        f"{card}: projections, not measurements. Ours, then stock.\n",
        "| work | GFLOP | MB | projected ms | stock over ours |",
        "| --- | ---: | ---: | ---: | ---: |",
    ]
    for case, sides in cases.items():
        columns = ("GFLOP", ",.1f"), ("MB", ",.0f"), ("ms", ".2f")
        cells = [" / ".join(format(side[key], style) for side in sides.values()) for key, style in columns]
        ratio = f"{sides['stock']['ms'] / sides['ours']['ms']:.2f}×" if len(sides) == 2 else ""
        lines.append(f"| {' | '.join([case, *cells, ratio])} |")
    for case in (x for x in cases if x.startswith("step")):
        peaks = " / ".join(f"{side['peak bytes'] / 2**30:.2f}" for side in cases[case].values())
        lines.append(f"\nPeak GiB of tensors, {case}: {peaks}")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--card", action="append", choices=[x.name for x in cards.PROFILES], help="may repeat"
    )
    parser.add_argument("--case", action="append", choices=CASES, help="may repeat")
    parser.add_argument("--side", action="append", choices=["ours", "stock"], help="may repeat")
    parser.add_argument("--tokens", type=int, help="in a batch; the paper's by default")
    parser.add_argument("--vocabulary", type=int, default=32000)
    parser.add_argument("--tiny", action="store_true", help="sizes that only show that the code runs")
    parser.add_argument("--json", action="store_true")
    options, results = parser.parse_args(), {}
    for card in (x for x in cards.PROFILES if x.name in (options.card or [x.name])):
        sizes = Sizes(torch.device("cpu"), card.precision, vocabulary=options.vocabulary)
        if options.tokens:
            sizes = sizes._replace(recipe=dataclasses.replace(sizes.recipe, batch_tokens=options.tokens))
        sizes = sizes.tiny() if options.tiny else sizes
        results[card.name] = {
            case: {side: project(case, card, sizes, side) for side in options.side or ("ours", "stock")}
            for case in options.case or CASES
        }
    print(json.dumps(results) if options.json else "\n\n".join(table(*x) for x in results.items()))


if __name__ == "__main__":
    main()
