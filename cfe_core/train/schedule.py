"""A recipe's stages laid over the data: which rows each batch of each stage holds."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any

import torch

from cfe_core.data.examples import Direction, examples_of
from cfe_core.data.mixture import Draw, Mixture, labels_in, packed
from cfe_core.data.prompts import Prompts, Template
from cfe_core.data.rows import Concat, PairRows, Rows, TextRows
from cfe_core.data.store import Store
from cfe_core.packed import PackedRows
from cfe_core.train.recipe import Recipe
from cfe_core.train.stages import INHERITED, Source, Stage, assign

_CUTS = "batch_rows", "accumulate"


class Schedule:
    """A `Feed` with a lap for each stage. Data that several stages read goes on where the last left it."""

    labels_in = staticmethod(labels_in)

    def __init__(self, recipe: Recipe, stores: Mapping[str, Store]) -> None:
        self._recipe, self._stores = recipe, stores
        self._rows = cache(self._make_rows)
        self._notes: dict[str, None] = {}
        self._assigned = assign(recipe, stores)
        self.stages = [stage for stage, _ in self._assigned]
        # The compiler cannot trace tensor parallelism over a varying number of tokens.
        static = recipe.compile and recipe.tensor_parallel > 1
        self._padded_to = static * max(stage.batch_rows * stage.row_length for stage in self.stages)
        epochs_read = dict.fromkeys(stores, 0.0)
        self.mixtures = [self._mixture(*entry, epochs_read) for entry in self._assigned]
        self.stage_steps = {
            stage.name: mixture.batches // stage.accumulate
            for stage, mixture in zip(self.stages, self.mixtures, strict=True)
        }
        self.laps, self.steps = len(self.stages), sum(self.stage_steps.values())

    def take(self, lap: int, done: int) -> tuple[list[Draw], int]:
        stage = self.stages[lap]
        indices = range(done * stage.accumulate, (done + 1) * stage.accumulate)
        return list(map(self.mixtures[lap].batch, indices)), (done + 1) % self.stage_steps[stage.name]

    def load(self, batch: Draw, device: torch.device) -> PackedRows:
        return packed(batch, device, self._padded_to)

    def place(self, lap: int) -> dict[str, Any]:
        return {"stage": self.stages[lap].name}

    def halved(self, lap: int) -> list[str]:
        stage = self.stages[lap]
        for parts in (n for n in range(2, stage.batch_rows + 1) if stage.batch_rows % n == 0):
            sizes = f"batch_rows={stage.batch_rows // parts}", f"accumulate={stage.accumulate * parts}"
            return [f"stages.{stage.name}.{size}" for size in sizes]
        return []

    def identity(self) -> dict[str, dict[str, Any]]:
        """What each stage does, in whichever words the recipe says it, and however it cuts its steps."""
        stages = {}
        for (stage, read), mixture in zip(self._assigned, self.mixtures, strict=True):
            stages[stage.name] = {key: getattr(stage, key) for key in INHERITED if key not in _CUTS} | {
                "steps": self.stage_steps[stage.name],
                " × ".join(_CUTS): stage.batch_rows * stage.accumulate,
            }
            for (name, source), (_, rows) in zip(read.items(), mixture.draw, strict=True):
                store = self._stores[name]
                reading = [*filter(None, store.vocabulary.languages), source.direction, source.template]
                stages[stage.name] |= {
                    f"data {name}": store.fingerprint[:12],
                    f"the reading of {name}": " ".join(reading) if store.kind == "pairs" else "text",
                    f"the span of {name}": f"rows {rows.start} to {rows.stop}",
                }
        return stages

    def held_out(self, store: Store) -> Mixture:
        """Validation data, read as the last stage with data of its kind reads that, each pair on its own."""
        readings = [
            (stage, source, self._stores[name].kind)
            for stage, read in reversed(self._assigned)
            for name, source in read.items()
        ]
        stage, source, _ = next((x for x in readings if x[2] == store.kind), readings[0])
        rows = self._rows(store, "", stage.row_length, "isolated", source.direction, source.template)
        return Mixture(((rows, range(rows.count)),), -(-rows.count // stage.batch_rows))

    @property
    def pair_rows(self) -> list[PairRows]:
        """The last stage's first."""
        return [
            rows for mixture in self.mixtures[::-1] for rows, _ in mixture.draw if isinstance(rows, PairRows)
        ]

    @property
    def prompts(self) -> Prompts:
        tasks = dict.fromkeys(examples.task for rows in self.pair_rows for examples in rows.examples)
        into = {x.target_lang for x in tasks if x.template == "context"}
        sources = [x.source_lang for x in tasks if x.template == "context"]
        if len(set(sources)) < len(sources) and "{target_lang}" not in self._recipe.context_prompt:
            raise ValueError(
                f"the context_prompt needs {{target_lang}} to tell {' from '.join(sorted(into))}"
            )
        longest = max(stage.row_length for stage in self.stages)
        return replace(self._recipe.prompts, row_length=longest, tasks=tuple(tasks))

    def report(self) -> Iterator[str]:
        """A line for each stage, and one for each thing that was left out."""
        for (stage, read), mixture in zip(self._assigned, self.mixtures, strict=True):
            amounts = ", ".join(
                f"{name} {len(numbers) / rows.count * rows.tokens:,.0f} tokens "
                f"({len(numbers) / rows.count:.2f} epochs)"
                for name, (rows, numbers) in zip(read, mixture.draw, strict=True)
            )
            yield f"stage {stage.name}: {self.stage_steps[stage.name]:,} steps; {amounts}"
        yield from self._notes

    def _mixture(self, stage: Stage, read: dict[str, Source], epochs_read: dict[str, float]) -> Mixture:
        """Also moves `epochs_read` on."""
        for name, source in read.items():
            plain = (source.direction, source.template) == (Source.direction, Source.template)
            if self._stores[name].kind == "text" and not plain:
                raise ValueError(
                    f"{name} is plain text, which has no direction and no template: leave them out"
                )
        rows = {
            name: self._rows(
                self._stores[name], name, stage.row_length, stage.concat, x.direction, x.template
            )
            for name, x in read.items()
        }
        first = {name: round(epochs_read[name] * rows[name].count) for name in read}
        if stage.steps:
            # Weights count tokens, and a row of one pair has far fewer than a full one.
            wanted = {name: x.weight * rows[name].count / rows[name].tokens for name, x in read.items()}
            counts = _apportion(stage.steps * stage.accumulate * stage.batch_rows, wanted)
            epochs_read |= {name: (first[name] + counts[name]) / rows[name].count for name in read}
        else:
            for name, x in read.items():
                epochs_read[name] += x.tokens / rows[name].tokens or x.epochs
            counts = {
                name: max(round(epochs_read[name] * rows[name].count) - first[name], 1) for name in read
            }
        total = sum(counts.values())
        batches = stage.accumulate * -(-total // (stage.accumulate * stage.batch_rows))
        if total < batches:  # no batch may be empty
            counts = _apportion(batches, counts)
        return Mixture(tuple((rows[x], range(first[x], first[x] + counts[x])) for x in read), batches)

    def _make_rows(
        self,
        store: Store,
        name: str,
        row_length: int,
        concat: Concat,
        direction: Direction,
        template: Template,
    ) -> Rows:
        seed = self._recipe.seed, zlib.crc32(name.encode())
        if store.kind == "text":
            return TextRows(store, row_length, concat, seed)
        examples = examples_of(store, self._recipe.prompts, direction, template)
        rows = PairRows(examples, row_length, concat, seed)
        if rows.dropped:
            note = (
                f"{store.path}: {rows.dropped:,} of {rows.dropped + rows.kept:,} {template} pairs do not "
                f"fit a row of {row_length:,} tokens and are left out; "
                f"the longest needs a row_length of {rows.longest:,}"
            )
            if not rows.kept:
                raise ValueError(note)
            self._notes[note] = None
        unknown, parts = store.vocabulary.tokenizer.unk_token_id, examples[0].prompt.parts[1:]
        if unknown != store.vocabulary.eos_id and any(unknown in x for x in parts if isinstance(x, list)):
            self._notes[
                f"the tokenizer lacks characters of the {template} prompt, and reads them as unknown"
            ] = None
        return rows


def _apportion(total: int, weights: Mapping[str, float]) -> dict[str, int]:
    """Whole numbers that sum to `total`, each within one of its share."""
    sums = [0.0, *accumulate(weights.values())]
    edges = [round(total * part / sums[-1]) for part in sums]
    return {name: stop - start for name, (start, stop) in zip(weights, pairwise(edges), strict=True)}
