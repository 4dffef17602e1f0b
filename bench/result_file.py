"""Result files: reading, writing and joining them. docs/benchmarks.md states the format."""

import json
import re
from pathlib import Path

FORMAT, VERSION = "cfe-bench", 1
COMMITTED = Path(__file__).parent / "results"
FLOOR, PEAK = "floor", "at the peak rate"  # bounds, which are timed like peers


def new(hardware: dict, run: dict) -> dict:
    return {"format": FORMAT, "version": VERSION, "hardware": hardware, "runs": [run]}


def read(file: Path) -> dict:
    try:
        results = json.loads(file.read_bytes())
        kind = results["format"], results["version"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file} is not a result file: `make bench` writes one") from None
    if kind != (FORMAT, VERSION):
        raise ValueError(f"{file} has format {kind[0]} {kind[1]}, and this suite reads {FORMAT} {VERSION}")
    return results


def write(file: Path, results: dict) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}")
    draft.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", encoding="utf-8")
    draft.replace(file)


def cases_of(results: dict) -> dict[str, dict]:
    """Each case by name, with the run that it is from under "run"."""
    return {name: case | {"run": run} for run in results["runs"] for name, case in run["cases"].items()}


def failed(results: dict) -> list[str]:
    return [name for name, case in cases_of(results).items() if case.get("failed")]


def hardware_of(results: dict) -> str:
    hardware = results["hardware"]
    threads = f", {counted(hardware['threads'], 'thread')}" if hardware["kind"] == "cpu" else ""
    return f"{hardware['name']}{threads}, {hardware['precision']}"


def provenance(run: dict) -> str:
    commit = f"commit {run['commit']}{' with changes' * bool(run['dirty'])}" if run["commit"] else "no commit"
    return f"{commit}, torch {run['versions']['torch']}; sentences: {run['text']['name']}"


def counted(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"


def add(results: dict, folder: Path = COMMITTED) -> Path:
    """Adds the cases that passed to their hardware's file, where they replace those of the same names."""
    if lesser := {run["mode"] for run in results["runs"]} - {"full"}:
        raise ValueError(f"a {min(lesser)} run is not kept: run `make bench-full`, with -k for a part")
    file = folder / f"{re.sub(r'[^a-z0-9]+', '-', hardware_of(results).lower())}.json"
    before = read(file) if file.exists() else results | {"runs": []}
    if before["hardware"] != results["hardware"]:
        raise ValueError(f"{file} is of {before['hardware']}, and these results of {results['hardware']}")

    def only(runs: list[dict], names: set[str]) -> list[dict]:
        cut = (run | {"cases": {x: case for x, case in run["cases"].items() if x in names}} for run in runs)
        return [run for run in cut if run["cases"]]

    measured = {name for name, case in cases_of(results).items() if case["figures"]} - {*failed(results)}
    if not measured:
        raise ValueError("every case failed or was skipped, so there is nothing to add")
    runs = only(before["runs"], cases_of(before).keys() - measured) + only(results["runs"], measured)
    write(file, before | {"runs": runs})
    return file
