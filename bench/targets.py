"""The project's speed targets, and whether a result file meets them."""

import re
from typing import NamedTuple

from bench.result_file import FLOOR, PEAK, cases_of, counted

NEAR_THE_FLOOR = 1.15  # within this, a CPU's target is met whatever the peers take
ANY_PEER = f"(?!ours|{FLOOR}|{PEAK})"


class Target(NamedTuple):
    """In the `cases`, the best of the contenders `against` takes at least `least` times what ours does.

    Both are patterns for the beginnings of names. With nothing to be against, the bound is on our figure.
    """

    claim: str
    kind: str | None  # of the hardware; None for any
    cases: str
    against: str | None
    least: float
    precision: str | None = "bfloat16"  # that the target assumes
    unit: str = "ms"


STEP, UNPADDED, RANDOM = r"cfe_step\[", r"cfe_step\[no padding", r"cfe_step\[random"
PAPER, LARGE = r"cfe_step\[.*-3584-", r"cfe_step\[.*-16384-"
HINGE, HEAD, E3, SCORE = r"cfe_loss\[", r"linear_cross_entropy\[", r"e3_step\[", r"score\["
SENTENCES, LONG = r"attention\[sentences", r"attention\[long"
WORKSPACE, MILLION = r"workspace\[", r"pack\[1000000x"
ASSEMBLY, FLASH = "compiled assembly", "flash-attn|FlashAttention 2"
ONE_PASS, SORTED = "stock, one pass", "stock, a length-sorted"
TARGETS = (
    Target("CFE step: 2× the best assembly", "gpu", PAPER, ASSEMBLY, 2),
    Target("CFE step: 4× stock on sorted batches", "gpu", PAPER, f"stock$|{SORTED}", 4),
    Target("CFE step, 16,384 tokens: 1.5× the best assembly", "gpu", LARGE, ASSEMBLY, 1.5),
    Target("CFE step, 16,384 tokens: 40% of the peak rate", "gpu", LARGE, PEAK, 0.4),
    Target("CFE step: 2.5× stock without padding", "cpu", UNPADDED, "stock$", 2.5),
    Target("CFE step: 7× stock on random batches", "cpu", RANDOM, "stock$", 7),
    Target("CFE step in float32: 1.35× stock", "cpu", f"{UNPADDED}.*float32", "stock$", 1.35, None),
    Target("CFE step: faster than a stock step without CFE", None, STEP, ONE_PASS, 1),
    Target("cfe_loss: 2× Liger and Cut Cross-Entropy", "gpu", HINGE, "Liger|Cut", 2),
    Target("cfe_loss: 1.4× compiled", "gpu", HINGE, "compiled", 1.4),
    Target("cfe_loss: within 1.15× of the floor", "gpu", HINGE, FLOOR, 1 / 1.15),
    Target("cfe_loss: 2× eager", "cpu", HINGE, "eager", 2),
    Target("cfe_loss: ahead of compiled", "cpu", HINGE, "compiled", 1),
    Target("linear_cross_entropy: within 3% of every peer", "gpu", HEAD, ANY_PEER, 1 / 1.03),
    Target("linear_cross_entropy: within 1.1× of the floor", "gpu", HEAD, FLOOR, 1 / 1.1),
    Target("linear_cross_entropy: level with compiled", "cpu", HEAD, "compiled", 1),
    Target("linear_cross_entropy: 2× torch's own", "cpu", HEAD, "F.linear_cross_entropy", 2),
    Target("loss workspace: an eighth of eager's", None, WORKSPACE, "eager", 8, None, "MiB"),
    Target(
        "loss workspace: flat in the tokens, to 10%", None, WORKSPACE, "ours, a quarter", 0.9, None, "MiB"
    ),
    Target("attention on sentences: 2× FlashAttention 2", "gpu", SENTENCES, FLASH, 2),
    Target("attention on sentences: 1.5× every peer", "gpu", SENTENCES, ANY_PEER, 1.5),
    Target("attention on sentences: 2× any use of SDPA", "cpu", SENTENCES, "SDPA", 2),
    Target("attention on long segments: 0.97× FlashAttention 2", "gpu", LONG, FLASH, 0.97),
    Target("attention on long segments: 0.95× SDPA", "cpu", LONG, "SDPA", 0.95),
    Target("E³ step: 60% of the peak rate", "gpu", r"e3_step\[1.3B", PEAK, 0.6),
    Target("E³ step: 1.15× padding-free with Liger", "gpu", r"e3_step\[1.3B", r"padding-free \+ Liger", 1.15),
    Target("E³ step: 1.2× stock on sorted batches", "cpu", E3, SORTED, 1.2),
    Target("E³ step: 2× stock on padded batches", None, E3, "stock, padded", 2),
    Target("pack: rows 99.9% full", None, MILLION, None, 99.9, None, "%"),
    Target("pack: 50× TRL", None, MILLION, "TRL", 50, None),
    Target("pack: ahead of seqpacker", None, MILLION, "seqpacker", 1, None),
    Target("score: 2× a batched loop", "gpu", SCORE, "stock", 2),
    Target("score: 2× a loop in file order", "cpu", SCORE, "stock, file order", 2),
    Target("score: level with a length-sorted loop", "cpu", SCORE, "stock, length-sorted", 1),
)


class Verdict(NamedTuple):
    claim: str
    case: str
    figure: str
    verdict: str


def verdicts(results: dict) -> list[Verdict]:
    """For each target of this kind of hardware: its worst case, or that it was not measured."""
    hardware, cases = results["hardware"], cases_of(results)
    return [
        _worst(target, hardware, {x: case for x, case in cases.items() if _counts(target, hardware, x, case)})
        for target in TARGETS
        if target.kind in (None, hardware["kind"])
    ]


def _counts(target: Target, hardware: dict, name: str, case: dict) -> bool:
    extra_float32 = "float32" in name and target.precision == hardware["precision"] == "bfloat16"
    measured = target.unit in case["figures"] and not case.get("failed")
    return bool(re.match(target.cases, name)) and measured and not extra_float32


def _worst(target: Target, hardware: dict, cases: dict[str, dict]) -> Verdict:
    judged, absent = [], set()
    for name, case in cases.items():
        figures = case["figures"][target.unit]
        ours = figures["ours"]
        if target.against is None:
            value = ours
        elif theirs := [x for peer, x in figures.items() if re.match(target.against, peer)]:
            value = min(theirs) / max(ours, 1e-9)
            absent |= {peer for peer in case["skipped"] if re.match(target.against, peer)}
        else:
            continue
        at_floor = hardware["kind"] == "cpu" and ours <= NEAR_THE_FLOOR * figures.get(FLOOR, 0)
        judged.append((2 if value >= target.least else int(at_floor), value, name))
    if not judged:
        return Verdict(target.claim, "", "", "not measured")
    rank, value, name = min(judged)
    verdict = ("missed", "met at the floor", "met")[rank]
    if target.precision not in (None, hardware["precision"]):
        verdict = f"not applicable without {target.precision}; would be {verdict}"
    if rank and absent:
        verdict += f", with {counted(len(absent), 'peer')} skipped"
    if rank and len(judged) < len(cases):
        verdict += f", in the {len(judged)} of {len(cases)} cases where a peer ran"
    figure = f"{value:.2f}×" if target.against else f"{value:g}{target.unit}"
    return Verdict(target.claim, name, figure, verdict)
