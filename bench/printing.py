"""Results as plain text."""

from collections.abc import Iterator

from bench.result_file import cases_of, hardware_of, provenance
from bench.targets import verdicts


def table(results: dict) -> Iterator[str]:
    yield f"{hardware_of(results)}. Medians, and each over ours."
    for run in results["runs"]:
        yield f"A {run['mode']} run of the {run['preset']} preset: {provenance(run)}."
        for title, case in run["cases"].items():
            yield f"\n{title}{': FAILED' * case.get('failed', False)}"
            for unit, figures in case["figures"].items():
                for name, value in figures.items():
                    yield f"  {name:<44}{value:12.3f} {unit:<7}{value / max(figures['ours'], 1e-9):7.2f}×"
            for name, reason in case["skipped"].items():
                yield f"  {name:<44}skipped: {reason}"


def targets(results: dict, unmeasured: bool = True) -> Iterator[str]:
    """Nothing for a tiny run, whose sizes are not those in its names."""
    if any(run["mode"] == "tiny" for run in results["runs"]):
        return
    rows = [row for row in verdicts(results) if unmeasured or row.case]
    if rows:
        yield "\nTargets, each in its worst case"
    for claim, case, figure, verdict in rows:
        yield f"  {claim:<52}{figure:>9}  {verdict}{f'  ({case})' * bool(case)}"


def comparison(first: dict, second: dict) -> Iterator[str]:
    """Times drift from run to run, so each peer's ratio to ours is shown too."""
    yield f"first:  {hardware_of(first)}\nsecond: {hardware_of(second)}"
    old, new = (
        {name: x for name, x in cases_of(results).items() if x["figures"]} for results in (first, second)
    )
    yield f"\n{'':<46}{'first':>12}{'second':>12}{'':<8}{'change':>8}   over ours"
    for title in (name for name in old if name in new):
        a, b = old[title], new[title]
        unlike = [key for key in ("mode", "text") if a["run"][key] != b["run"][key]]
        notes = [f"the {key} differs" for key in unlike] + ["FAILED"] * ("failed" in a | b)
        yield "; ".join([f"\n{title}", *notes])
        for unit in (unit for unit in a["figures"] if unit in b["figures"]):
            before, after = a["figures"][unit], b["figures"][unit]
            for name in (name for name in before if name in after):
                change = after[name] / max(before[name], 1e-9) - 1
                ratios = " → ".join(f"{x[name] / max(x['ours'], 1e-9):.2f}×" for x in (before, after))
                both = f"{before[name]:12.3f}{after[name]:12.3f} {unit:<7}"
                yield f"  {name:<44}{both}{change:+8.1%}   {ratios}"
    for side, alone in (("first", old.keys() - new.keys()), ("second", new.keys() - old.keys())):
        if alone:
            yield f"\nOnly in the {side}: {', '.join(sorted(alone))}"
