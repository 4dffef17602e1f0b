"""Writes the tables and plots of docs/benchmarks.md from the committed result files.

A place lies between `<!-- results: NAME -->` and `<!-- end -->`.
"""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from bench import result_file
from bench.result_file import COMMITTED, FLOOR, PEAK, cases_of, hardware_of, provenance
from bench.sections import SECTIONS, by_family, short_names
from bench.targets import verdicts

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
PLACE = re.compile(r"<!-- results: (\S+) -->\n.*?<!-- end -->", re.DOTALL)
UNITS = {"MiB": "peak memory", "%": "fill", "µs": "time a token"}


def update(page: Path = PAGE, folder: Path = COMMITTED, write: bool = True) -> list[Path]:
    """The files that are out of date, which are put right if `write`."""
    files = [result_file.read(file) for file in sorted(folder.glob("*.json"))]
    before, plots = page.read_text(encoding="utf-8"), {}
    if (marked := sorted(x[1] for x in PLACE.finditer(before))) != (known := sorted(["targets", *SECTIONS])):
        raise ValueError(f"{page} must mark each of {', '.join(known)} once; it marks {', '.join(marked)}")

    def filled(place: re.Match) -> str:
        name = place[1]
        parts = list(_targets(files) if name == "targets" else _tables(name, files))
        if parts and name != "targets" and SECTIONS[name].plot:
            plots[page.parent / "plots" / f"bench-{name}.png"] = name
            parts.insert(0, f"![{SECTIONS[name].plot}](plots/bench-{name}.png)")
        return "\n\n".join([f"<!-- results: {name} -->", *(parts or ["Not measured."]), "<!-- end -->"])

    after = PLACE.sub(filled, before)
    # A plot's bytes depend on matplotlib's version, so it is known by a digest of its figures.
    shown = {file: _shown(name, files) for file, name in plots.items()}
    stamps = {file: hashlib.sha256(json.dumps(_figures(x)).encode()).hexdigest() for file, x in shown.items()}
    stale = [file for file, x in stamps.items() if not (file.exists() and x.encode() in file.read_bytes())]
    unused = sorted(set((page.parent / "plots").glob("bench-*.png")) - plots.keys())
    if write:
        from bench.plots import draw  # matplotlib takes a second to import

        for file in stale:
            draw(file, SECTIONS[plots[file]].counted, shown[file], stamps[file])
        for file in unused:
            file.unlink()
        page.write_text(after, encoding="utf-8")
    return [*[page] * (after != before), *stale, *unused]


def _shown(name: str, files: list[dict]) -> dict[str, dict[str, dict]]:
    """For each hardware that has any, the section's cases."""
    pattern = re.compile(SECTIONS[name].cases)
    found = {hardware_of(x): {k: case for k, case in cases_of(x).items() if pattern.match(k)} for x in files}
    return {hardware: cases for hardware, cases in found.items() if cases}


def _figures(shown: dict[str, dict[str, dict]]) -> dict:
    return {hardware: {x: case["figures"] for x, case in cases.items()} for hardware, cases in shown.items()}


def _tables(name: str, files: list[dict]) -> Iterator[str]:
    for hardware, cases in _shown(name, files).items():
        sources = dict.fromkeys(provenance(case["run"]) for case in cases.values())
        yield f"**{_plain(hardware)}** ({_plain('. And '.join(sources))})."
        units = dict.fromkeys(unit for case in cases.values() for unit in case["figures"])
        for number, unit in enumerate(() if SECTIONS[name].counted else units):
            table = _figures_table(cases, unit)
            folded = f"<details><summary>Peak memory</summary>\n\n{table}\n\n</details>"
            yield folded if number and unit == "MiB" else table
        reasons: dict[str, dict[str, None]] = {}
        for case in cases.values():
            for peer, reason in case["skipped"].items():
                reasons.setdefault(reason, {})[peer] = None
        if reasons:
            listed = ". ".join(f"{'; '.join(peers)} ({reason})" for reason, peers in reasons.items())
            yield _plain(f"Skipped: {listed}.")


def _figures_table(cases: dict[str, dict], unit: str) -> str:
    titled = zip(short_names(list(cases)), cases.values(), strict=True)
    rows = {title: by_family(case["figures"][unit]) for title, case in titled if unit in case["figures"]}
    found = dict.fromkeys(column for row in rows.values() for column in row)
    columns = sorted(found, key=lambda column: column in (FLOOR, PEAK))
    body = ([title, *(_cell(row, x, unit) for x in columns)] for title, row in rows.items())
    return _table([UNITS.get(unit, "time"), *columns], body, "---:")


def _targets(files: list[dict]) -> Iterator[str]:
    for results in files:
        yield f"**{_plain(hardware_of(results))}**"
        yield _table(["target", "worst case", "measured", "verdict"], verdicts(results), "---")


def _cell(row: dict[str, float], column: str, unit: str) -> str:
    if column not in row:
        return ""
    if unit == "%":
        return f"{row[column]:.3f}%"
    if column != "ours":
        return f"{row[column] / max(row['ours'], 1e-9):.2f}×"
    return f"{row[column]:{',.0f' if row[column] >= 100 else '.3g'}} {unit}"


def _table(head: list[str], rows: Iterable[Iterable[str]], alignment: str) -> str:
    lines = [map(_plain, head), ["---", *[alignment] * (len(head) - 1)], *(map(_plain, row) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _plain(text: str) -> str:
    """Stays text in Markdown."""
    return re.sub(r"([\\|<>*`$\[\]])", r"\\\1", " ".join(text.split()))
