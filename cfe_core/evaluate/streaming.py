"""Translating any number of lines with either kind of model, a window at a time, and post-processing them."""

import sys
from collections.abc import Iterable, Iterator
from itertools import islice, zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import torch

from cfe_core.data.parts import joined
from cfe_core.data.pretrained import load_config, model_folder
from cfe_core.evaluate import decoding
from cfe_core.evaluate.prompting import Prompted
from cfe_core.evaluate.search import Candidate, Search, merged

if TYPE_CHECKING:
    from cfe_core.teacher import Teacher

WINDOW_LINES = 4096  # enough for batches of nearly one length
WINDOW_CHARACTERS = 1_000_000

Name = TypeVar("Name")  # of a document


def load_search(
    name_or_path: str | Path,
    *,
    source_lang: str | None = None,
    target_lang: str | None = None,
    template: str | None = None,
    in_documents: bool = False,
    beam: int | None = None,
    length_penalty: float | None = None,
    least_beam: int = 1,
    dtype: torch.dtype = torch.float32,
    device_map: str | None = None,
) -> Search:
    """For an encoder-decoder, or a causal model that `cfe train` has taught."""
    if not load_config(model_folder(name_or_path), "a translation model").is_encoder_decoder:
        prompted = Prompted.load(name_or_path, dtype=dtype, device_map=device_map)
        task = prompted.task(source_lang, target_lang, template, in_documents=in_documents)
        return prompted.search(task, beam=beam, length_penalty=length_penalty, least_beam=least_beam)
    if in_documents or template:
        raise ValueError(
            f"{name_or_path} is an encoder-decoder, which reads no context: "
            "leave out --documents and --template"
        )
    loaded = decoding.load_translator(
        name_or_path, source_lang, target_lang, dtype=dtype, device_map=device_map
    )
    return decoding.search(*loaded, beam=beam, length_penalty=length_penalty, least_beam=least_beam)


def n_best_lists(
    search: Search, lines: Iterable[str], count: int, documents: Iterable[str] | None = None
) -> Iterator[list[Candidate]]:
    for window in _by_part(search, lines, count, documents):
        yield from map(merged, window)


def translations(
    search: Search,
    lines: Iterable[str],
    documents: Iterable[str] | None = None,
    *,
    reranker: "Teacher | None" = None,
    count: int | None = None,
    refiner: "Teacher | None" = None,
    seed: int = 1,
) -> Iterator[str]:
    """A line for each line. `reranker` chooses among `count` candidates, by default the whole beam.

    The LLMs read a long line part by part, as the translator did.
    """
    count = (count or search.beam) if reranker else 1
    if reranker and count < 2:
        raise ValueError("--rerank needs several candidates, and gets 1: give a --beam such as 6")
    if reranker or refiner:  # only then, since they load all the ops
        from cfe_core.teacher.refine import Refiner
        from cfe_core.teacher.rerank import rerank
    refine = Refiner(refiner) if refiner else None
    total = intact = empty = 0
    for window in _by_part(search, lines, count, documents):
        choices = [[candidate.text for candidate in part] for line in window for part in line]
        texts = rerank(reranker, choices) if reranker else [part[0] for part in choices]
        if refine:
            texts, same, unanswered = refine(texts, seed=seed)
            total, intact, empty = total + len(texts), intact + same, empty + unanswered
        in_order = iter(texts)
        yield from (joined(islice(in_order, len(line))) for line in window)
    if refine:
        print(f"refined {total:,} translations: {intact:,} intact, {empty:,} empty", file=sys.stderr)


def _by_part(
    search: Search, lines: Iterable[str], count: int, documents: Iterable[str] | None
) -> Iterator[list[list[list[Candidate]]]]:
    search.check_count(count)  # before waiting for input
    # Without documents, each line is one of its own.
    named = enumerate(lines) if documents is None else _named(lines, documents)
    first = 1
    for window in _windows(named):
        names, texts = zip(*window, strict=True)
        yield search.by_part(texts, count, None if documents is None else names, first)
        first += len(window)


def _named(lines: Iterable[str], documents: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Either may end in blank lines that the other lacks."""
    for number, (name, line) in enumerate(zip_longest(documents, lines), start=1):
        if None in (name, line) and (name or line or "").strip():
            ended = "it" if name is None else "the input"
            raise ValueError(f"--documents must name each line's document: {ended} has no line {number:,}")
        if line is not None:
            yield name or "", line


def _windows(named: Iterable[tuple[Name, str]]) -> Iterator[list[tuple[Name, str]]]:
    """A window ends only where a document does."""
    window: list[tuple[Name, str]] = []
    size = 0
    for name, line in named:
        if (len(window) >= WINDOW_LINES or size >= WINDOW_CHARACTERS) and name != window[-1][0]:
            yield window
            window, size = [], 0
        window.append((name, line))
        size += len(line)
    if window:
        yield window
