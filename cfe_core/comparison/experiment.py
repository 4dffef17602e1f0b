"""Pre-train once, fine-tune each method for each seed, translate, evaluate, report.

pretrained/, runs/NAME-SEED/     runs
translations/SYSTEM[-SEED].txt   a line for each line of the test set
results.jsonl                    as `cfe evaluate --json` prints it
report.md, report.png            as `cfe report` writes them
cache/                           what need not be computed again
"""

import gc
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from pathlib import Path

import torch

from cfe_core.comparison.memo import remembered
from cfe_core.comparison.systems import CONTROL, FINE_TUNINGS, PRETRAINED, SYSTEMS, chosen, outputs
from cfe_core.data.pretrained import load_tokenizer, model_folder
from cfe_core.data.staging import locked, staged
from cfe_core.data.store import Store
from cfe_core.evaluate.decoding import load_translator, n_best
from cfe_core.evaluate.programs import write_lines
from cfe_core.evaluate.report import PAGE, report
from cfe_core.evaluate.results import Row
from cfe_core.evaluate.systems import Metrics, compare
from cfe_core.evaluate.tally import Lines
from cfe_core.teacher import Teacher, score
from cfe_core.teacher.origin import checkpoint_digest
from cfe_core.teacher.refine import chat_frame, refine
from cfe_core.teacher.rerank import rerank
from cfe_core.train import Position, Recipe, train
from cfe_core.train.inputs import check_initial, check_same_tokenizer
from cfe_core.train.models import set_search
from cfe_core.train.parallel.ranks import world_size

Output = tuple[str, int | None]  # a system or a model, and its seed
_CACHE = "cache"


@dataclass(frozen=True)
class Comparison:
    """`run` does whatever is not done yet, so it resumes, and systems or seeds can be added later."""

    recipe: Recipe  # of every fine-tuning, but for its objective; its seed is the first
    start: Recipe | str | Path  # how to pre-train, or a model that has been
    data: Path
    valid: Path
    sources: Lines  # the test set
    references: Sequence[Lines]
    teacher: str
    out: Path
    systems: Sequence[str] = ()  # NAME or NAME=SEEDS; none: those of the paper
    seeds: int = 3
    baseline: str | None = None  # by default the control, or else the first system
    refiner: str | None = None  # by default the teacher
    metrics: Metrics = field(default_factory=Metrics)  # its `dtype` and `device_map` hold for every LLM

    def run(self) -> str:
        """Returns the report's tables."""
        self._check()
        self.out.mkdir(parents=True, exist_ok=True)
        with locked(self.out / _CACHE):
            (self.out / _CACHE).mkdir(exist_ok=True)
            models = dict.fromkeys((SYSTEMS[name].model, seed) for name, seed in self._outputs)
            if any(FINE_TUNINGS.get(name, {}).get("objective") == "cfe" for name, _ in models):
                score(self._store, self.teacher, dtype=self.metrics.dtype, device_map=self.metrics.device_map)
            initial = self._pretrain()
            ends = {model: self._fine_tune(model, initial) for model in models if model[0] != PRETRAINED}
            folders = {x: model_folder(self._run(x)) if x in ends else initial for x in models}
            beams = {model: self._translate(model, folder) for model, folder in folders.items()}
            lines, notes = self._post_process(beams)
            notes += self._unsampled(ends)
            with staged(self.out / "translations") as folder:
                for output in self._outputs:
                    write_lines(folder / f"{_name(output)}.txt", lines[output])
            rows = self._evaluate(lines)
            write_lines(self.out / "results.jsonl", (row.to_json() for row in rows))
            tables = report(list(map(self._run, ends)), self.out, rows)
            with (self.out / PAGE).open("a", encoding="utf-8") as page:
                page.writelines(f"\n{note}\n" for note in notes)
            return "\n\n".join([tables, *notes])

    @cached_property
    def _outputs(self) -> list[Output]:
        return outputs(chosen(self.systems, self.seeds), self.recipe.seed)

    @cached_property
    def _store(self) -> Store:
        return Store.open(self.data, with_scores=False)

    @cached_property
    def _chat(self) -> tuple[str, str]:
        name = self.refiner or self.teacher
        tokenizer = load_tokenizer(name)
        try:
            return chat_frame(tokenizer, name)
        except ValueError as error:
            raise ValueError(f"{error} as --refiner") from error

    @property
    def _horizon(self) -> int:
        """SS in a run that is much shorter than its horizon would be plain training under another name."""
        return min(self.recipe.horizon, self.recipe.max_steps or self.recipe.horizon)

    def _with(self, then: str | None) -> list[Output]:
        return [output for output in self._outputs if SYSTEMS[output[0]].then == then]

    def _check(self) -> None:
        """Refuses now what would otherwise stop the comparison days from now."""
        names = list(dict.fromkeys(name for name, _ in self._outputs))
        if world_size() > 1:
            raise ValueError("a comparison is one process: start it without torchrun")
        for recipe in (x for x in (self.recipe, self.start) if isinstance(x, Recipe)):
            if recipe.stages:
                raise ValueError("a comparison is of encoder-decoders, and a recipe with stages trains none")
            recipe.check_all_apply()
            recipe.check_ends(validated=True)
        if all(SYSTEMS[name].model == PRETRAINED for name in names):
            raise ValueError(f"a comparison needs a system that is fine-tuned: {', '.join(FINE_TUNINGS)}")
        if self.baseline not in (None, *names):
            raise ValueError(f"the baseline {self.baseline} is none of the systems: {', '.join(names)}")
        if self._with("rerank") and self.recipe.beam < 2:
            raise ValueError("reranking needs several candidates: set the recipe's beam to 6, say")
        if self._with("refine"):
            _ = self._chat
        if self.out.exists() and any(self.out.glob("[!.]*")) and not (self.out / _CACHE).is_dir():
            raise ValueError(f"{self.out} is not empty and holds no comparison: choose another --out")
        self._store.require_pairs("a comparison")
        check_same_tokenizer(Store.open(self.valid, with_scores=False), self._store, "validation data")
        if not isinstance(self.start, Recipe):
            check_initial(model_folder(self.start), self._store)
        self._metrics.judges(self.references, self.sources)

    def _pretrain(self) -> str | Path:
        if not isinstance(self.start, Recipe):
            return model_folder(self.start)
        _begin("pre-training")
        self._train(self.start, self.out / "pretrained")
        return model_folder(self.out / "pretrained")

    def _run(self, model: Output) -> Path:
        return self.out / "runs" / _name(model)

    def _fine_tune(self, model: Output, initial: str | Path) -> Position:
        name, seed = model
        assert seed is not None
        _begin(f"fine-tuning {_name(model)}")
        recipe = replace(self.recipe, seed=seed, **FINE_TUNINGS[name])
        if recipe.objective == "ss":
            recipe = replace(recipe, horizon=self._horizon)
        return self._train(recipe, self._run(model), initial)

    def _train(self, recipe: Recipe, run: Path, initial: str | Path | None = None) -> Position:
        """A run cannot be shortened, and one that was trained for longer than the others is no fair rival."""
        end = train(recipe, self.data, run, valid=self.valid, init=initial)
        stale = end.stale if end.epoch > recipe.min_epochs else 0
        for key, reached in {"max_steps": end.step, "max_epochs": end.epoch, "patience": stale}.items():
            if 0 < (limit := getattr(recipe, key)) < reached:
                raise ValueError(
                    f"{run} has trained on past {key} = {limit:,}: raise it, or choose another --out"
                )
        return end

    def _unsampled(self, ends: dict[Output, Position]) -> list[str]:
        """Where patience ends a run cannot be known before, so its horizon may turn out too far."""
        return [
            f"{_name(model)} ended at step {end.step:,} of a horizon of {self._horizon:,}, while over 99% of "
            "its inputs were gold: for a fair SS, train it anew with a horizon of about that step."
            for model, end in ends.items()
            if model[0] == "ss" and 3 * end.step < self._horizon
        ]

    def _translate(self, model: Output, folder: str | Path) -> list[list[str]]:
        """The whole beam for each line, searched in the same way for every model."""
        recipe, vocabulary = self.recipe, self._store.vocabulary
        languages = (
            vocabulary.languages if vocabulary.language_options or vocabulary.source_tags else (None, None)
        )

        def make() -> list[list[str]]:
            _begin(f"translating with {_name(model)}")
            translator, pieces = load_translator(folder, *languages)
            set_search(translator.generation_config, recipe)
            return [[x.text for x in beam] for beam in n_best(translator, pieces, self.sources, recipe.beam)]

        asked = recipe.beam, recipe.length_penalty, self.sources
        return remembered(self.out / _CACHE / _name(model), lambda: (_content(folder), *asked), make)

    def _post_process(self, beams: dict[Output, list[list[str]]]) -> tuple[dict[Output, Lines], list[str]]:
        """Each output's lines, and what Refine did."""
        lines: dict[Output, Lines] = {x: [beam[0] for beam in beams[x]] for x in beams}
        dtype, seed, notes = self.metrics.dtype, self.recipe.seed, []
        if reranked := self._with("rerank"):
            # All at once, since the seeds have most of their candidates in common.
            candidates = [beam for name, x in reranked for beam in beams[SYSTEMS[name].model, x]]
            best = remembered(
                self.out / _CACHE / "rerank",
                lambda: (_content(self.teacher), dtype, candidates),
                lambda: rerank(self._load(self.teacher, "reranking"), candidates),
            )
            in_order = iter(best)
            lines |= {output: list(islice(in_order, len(self.sources))) for output in reranked}
        if self._with("refine"):
            drafts, refiner = lines[PRETRAINED, None], self.refiner or self.teacher
            lines["refine", None], intact, empty = remembered(
                self.out / _CACHE / "refine",
                lambda: (_content(refiner), self._chat, dtype, seed, drafts),
                lambda: refine(self._load(refiner, "refining"), drafts, seed=seed),
            )
            notes.append(f"Refine: of {len(drafts):,} answers, {intact:,} were intact and {empty:,} empty.")
        return lines, notes

    def _load(self, llm: str, work: str) -> Teacher:
        _begin(work)
        return Teacher.load(llm, dtype=self.metrics.dtype, device_map=self.metrics.device_map)

    @property
    def _metrics(self) -> Metrics:
        return replace(self.metrics, llm=self.metrics.llm or self.teacher)

    def _evaluate(self, lines: dict[Output, Lines]) -> list[Row]:
        systems: dict[str, list[Lines]] = {}
        for output in self._outputs:
            systems.setdefault(output[0], []).append(lines[output])
        baseline = self.baseline or (CONTROL if CONTROL in systems else next(iter(systems)))

        def make() -> list[str]:
            _begin("evaluating")
            rows = compare(systems, self.references, self._metrics, baseline=baseline, sources=self.sources)
            return [row.to_json() for row in rows]

        asked = systems, self.references, self.sources, self._metrics, baseline
        found = remembered(self.out / _CACHE / "results", lambda: (_content(self._metrics.llm), *asked), make)
        return list(map(Row.from_json, found))


def _name(output: Output) -> str:
    return output[0] if output[1] is None else f"{output[0]}-{output[1]}"


def _content(model: object) -> str:
    """A name may come to mean other weights, so it counts only while the files are not on this machine."""
    return checkpoint_digest(str(model)) or str(model)


def _begin(work: str) -> None:
    """Names the next piece of work, and frees the last one's model, which may fill the card."""
    print(work, file=sys.stderr)
    if torch.cuda.is_initialized():
        gc.collect()
        torch.cuda.empty_cache()
