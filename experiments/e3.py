"""The E³ paper's experiments in small; docs/e3.md describes them. The same command, run again, resumes."""

import argparse
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # both are read on import
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")

from cfe_core.data.corpus import document_offsets, read_lines
from cfe_core.data.prepare import prepare
from cfe_core.devices import default_device, describe, dtype_name
from cfe_core.evaluate.metrics import evaluate
from cfe_core.evaluate.prompting import Prompted
from cfe_core.evaluate.tables import grid
from cfe_core.train import Recipe, Stopped, train
from cfe_core.train.step import product_type

NAMES = {"de": "German", "en": "English", "zh": "Chinese"}
PIECES, PIECES_WITH_CHINESE = 2000, 5000
TEXT_SHARE = 0.1  # of Multi30k's training lines: plain text in both languages, and never pairs
CLOCKS = {"seconds": time.perf_counter, "CPU seconds": time.process_time}

Row = dict[str, Any]


@dataclass(frozen=True)
class Lab:
    """Prepares, trains and tests under one folder, and skips what it finds done there."""

    options: argparse.Namespace
    out: Path

    def pairs(self, lines: dict[str, list[str]], pieces: int, documents: Sequence[str] = ()) -> Path:
        """The first language is the source."""
        if not (store := self.out / "data" / "pairs").exists():
            source, target = ([self._write(f"pairs.{x}", lines[x])] for x in lines)
            source_lang, target_lang = (NAMES[x] for x in lines)
            prepare(
                *(source, target, store),
                documents=[self._write("pairs.docs", documents)] if documents else (),
                vocab_size=None if self.options.init else pieces,
                tokenizer=self.options.init,
                source_lang=source_lang,
                target_lang=target_lang,
            )
        return store

    def text(self, name: str, lines: list[str], tokenizer: Path) -> Path:
        if not (store := self.out / "data" / name).exists():
            prepare([], [], store, texts=[self._write(f"{name}.txt", lines)], tokenizer=tokenizer)
        return store

    def train(self, name: str, data: dict[str, Path], *settings: str) -> Row:
        """The times are summed over the calls that trained. One that was killed leaves a lower bound."""
        print(f"\n{name}", file=sys.stderr)
        recipe = Recipe.load(self.options.recipe, ["save_every=500", *settings, *self.options.set])
        file = self.out / f"{name}.json"
        fresh = {"steps": 0, **dict.fromkeys(CLOCKS, 0.0), "killed": False, "hardware": []}
        record = json.loads(file.read_bytes()) if file.exists() else fresh
        # A call adds its time and its hardware only if it trains, and counts as killed until it ends.
        file.write_text(json.dumps(record | {"killed": True}))
        started, steps = {key: clock() for key, clock in CLOCKS.items()}, record["steps"]
        try:
            steps = train(recipe, data, self.out / name, init=self.options.init).step
        except (KeyboardInterrupt, Stopped):
            steps = None
            raise
        finally:
            if steps is None or steps != record["steps"]:
                record |= {key: record[key] + clock() - started[key] for key, clock in CLOCKS.items()}
                record |= {"steps": steps, "hardware": sorted({*record["hardware"], hardware(recipe)})}
            file.write_text(json.dumps(record))
        return record

    def test(
        self,
        name: str,
        steps: int,
        source: list[str],
        reference: list[str],
        documents: list[str] | None = None,
        **task: Any,
    ) -> Row:
        """`documents` are for d-BLEU. The model reads them only if `task` names a template that does."""
        limit = self.options.lines
        source, reference, documents = source[:limit], reference[:limit], documents and documents[:limit]
        label = "-".join([name, str(steps), *task.pop("label"), str(len(source))])
        if not (file := self.out / "translations" / f"{label}.txt").exists():
            context = documents if task.get("template", "sentence") != "sentence" else None
            lines = Prompted.load(self.out / name).translate(source, documents=context, **task)
            file.parent.mkdir(exist_ok=True)
            self._write("translations.partial", lines).rename(file)
        quality = evaluate(list(read_lines(file)), [reference], documents)
        by_line = {} if task.get("template") == "document" else {"BLEU": quality.bleu, "chrF": quality.chrf}
        return by_line | ({} if quality.d_bleu is None else {"d-BLEU": quality.d_bleu})

    def _write(self, name: str, lines: Sequence[str]) -> Path:
        (file := self.out / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes("".join(f"{line}\n" for line in lines).encode())
        return file


def hardware(recipe: Recipe) -> str:
    device = default_device()
    return f"{describe(device)}, {dtype_name(product_type(recipe, device))}"


def read(folder: Path, stem: str, *suffixes: str) -> dict[str, list[str]]:
    return {suffix: list(read_lines(folder / f"{stem}.{suffix}")) for suffix in suffixes}


def cut(corpus: dict[str, list[str]], at: int) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    return {x: lines[:at] for x, lines in corpus.items()}, {x: lines[at:] for x, lines in corpus.items()}


def german_to_english(lab: Lab, multi30k: Path, runs: dict[str, list[str]]) -> Iterator[Row]:
    """A run for each list of settings, all on the same pairs and texts."""
    corpus, test = read(multi30k, "train", "de", "en"), read(multi30k, lab.options.split, "de", "en")
    paired, plain = cut(corpus, round(len(corpus["de"]) * (1 - TEXT_SHARE)))
    data = {"pairs": lab.pairs(paired, PIECES)}
    data |= {f"text-{x}": lab.text(f"text-{x}", lines, data["pairs"]) for x, lines in plain.items()}
    for name, settings in runs.items():
        cost = lab.train(name, data, *settings)
        yield (
            {"run": name}
            | lab.test(name, cost["steps"], test["de"], test["en"], label=[lab.options.split])
            | cost
        )


def table3(lab: Lab, multi30k: Path) -> Iterator[Row]:
    runs = {
        f"{schedule}-{name}": [f"schedule={schedule}", f"concat={concat}"]
        for schedule in ("ntp+sup", "ntp+mix", "holistic")
        for name, concat in (("non-concat", "none"), ("concat", "isolated"))
    }
    return german_to_english(lab, multi30k, runs)


def ratios(lab: Lab, multi30k: Path) -> Iterator[Row]:
    stages = ["schedule=ntp+sup", "stages.ntp.steps=100"]
    runs = {
        f"de{de}-en{en}": [*stages, f"data.text-de.weight={de}", f"data.text-en.weight={en}"]
        for de, en in ((2, 1), (1, 1), (1, 2))
    }
    return german_to_english(lab, multi30k, runs)


def context(lab: Lab, ntrex: Path) -> Iterator[Row]:
    corpus = read(ntrex, "news", "zh", "en", "docs")
    starts = document_offsets(corpus["docs"])
    seen, test = cut(corpus, starts[len(starts) * 9 // 10])
    documents = seen.pop("docs")
    data = {"pairs": lab.pairs(seen, PIECES_WITH_CHINESE, documents)}
    rows = ["schedule=sup", "row_length=2048", "batch_rows=1", "data.pairs.epochs=3"]
    for template in ("sentence", "context", "document"):
        cost = lab.train(template, data, *rows, f"data.pairs.template={template}")
        scores = lab.test(
            template, cost["steps"], test["zh"], test["en"], test["docs"], label=[], template=template
        )
        yield {"run": template} | scores | cost


def domain(lab: Lab, multi30k: Path, ntrex: Path) -> Iterator[Row]:
    few, _ = cut(read(multi30k, "train", "de", "en"), 8000)
    tests = {
        "captions": read(multi30k, lab.options.split, "de", "en"),
        "news": read(ntrex, "news", "de", "en"),
    }
    data = {"pairs": lab.pairs(few, PIECES)}
    for name, concat in (("non-concat", "none"), ("concat", "isolated")):
        cost = lab.train(name, data, "schedule=sup", "data.pairs.direction=both", f"concat={concat}")
        for kind, test in tests.items():
            for source, target in (("de", "en"), ("en", "de")):
                label = [kind, lab.options.split, target]
                scores = lab.test(
                    name, cost["steps"], test[source], test[target], label=label, target_lang=NAMES[target]
                )
                yield {"run": name, "test": f"{kind} {source}-{target}"} | scores | cost


def table(rows: list[Row]) -> str:
    """In Markdown, with the hardware below it."""

    def cell(row: Row, column: str) -> str:
        value = row.get(column, "")
        if column in CLOCKS:
            return f"{'≥ ' * row['killed']}{value:,.0f}"
        return f"{value:.2f}" if isinstance(value, float) else str(value)

    columns = [column for column in rows[0] if column not in ("killed", "hardware")]
    cells = [columns, *([cell(row, column) for column in columns] for row in rows)]
    machines = " and ".join(sorted({name for row in rows for name in row["hardware"]}))
    return f"{grid(cells, markdown=True)}\n\nTimes are for training, on {machines}."


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    experiments = {
        table3: ["multi30k"],
        ratios: ["multi30k"],
        context: ["ntrex"],
        domain: ["multi30k", "ntrex"],
    }
    for experiment, folders in experiments.items():
        command = commands.add_parser(experiment.__name__)
        command.set_defaults(experiment=experiment)
        for folder in folders:
            command.add_argument(folder, type=Path, help="the corpus's folder")
        command.add_argument("--out", type=Path, default=Path("runs", experiment.__name__))
        command.add_argument("--recipe", default="e3-tiny")
        command.add_argument("--init", help="a causal checkpoint to start every run from")
        command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="for every run")
        command.add_argument("--split", choices=["test", "val"], default="test", help="of Multi30k")
        command.add_argument("--lines", type=int, help="translate only the first so many")
    options = parser.parse_args(arguments)
    paths = (getattr(options, folder) for folder in experiments[options.experiment])
    try:
        rows = list(options.experiment(Lab(options, options.out), *paths))
        (options.out / "results.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    print(table(rows))


if __name__ == "__main__":
    main()
