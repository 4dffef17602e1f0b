"""COMET, by the `comet-score` command of another environment: its package needs an older transformers."""

import json
import os
import shutil
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cfe_core.evaluate.programs import run, write_lines
from cfe_core.evaluate.tally import Lines, Tally, distinct_lines, mean_tally


class Comet:
    """Scores are the program's, times 100. It takes one reference at a time, so several are averaged."""

    def __init__(
        self, command: str | Path, model: str, references: Sequence[Lines], sources: Lines | None
    ) -> None:
        if (found := shutil.which(os.path.expanduser(command))) is None:  # noqa: PTH111 (it would drop ./)
            raise ValueError(
                f"COMET's command {command} is missing: run `python3 -m venv comet && comet/bin/pip install "
                "unbabel-comet 'setuptools<81'`, and give --comet comet/bin/comet-score"
            )
        if sources is None:
            raise ValueError("COMET reads the sentences that were translated: give --source")
        self._command, self._model, self._references, self._sources = found, model, references, sources

    def __call__(self, translations: Sequence[Lines]) -> dict[str, Tally]:
        items, where = distinct_lines(translations)
        triples = [(self._sources[n], text, lines[n]) for n, text in items for lines in self._references]
        with TemporaryDirectory() as folder:
            result = Path(folder, "scores.json")  # what it prints is rounded
            command: list[str | Path] = [self._command, f"--model={self._model}", "--to_json", result]
            for flag, lines in zip("str", zip(*triples, strict=True), strict=True):
                command += [f"-{flag}", write_lines(Path(folder, flag), lines)]
            run("COMET", [*command, "--quiet", "--only_system"])
            scores = self._read(result, len(triples)).reshape(len(items), -1).mean(axis=1)
        return {"comet": mean_tally(100 * scores[where], f"{self._model}|nrefs:{len(self._references)}")}

    def _read(self, file: Path, count: int) -> np.ndarray:
        try:
            (records,) = json.loads(file.read_bytes()).values()
            scores = np.array([record["COMET"] for record in records], dtype=np.float64)
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            raise ValueError(
                f"{self._command} wrote no scores as unbabel-comet 2's comet-score does: give --comet that"
            ) from None
        if len(scores) != count or not np.isfinite(scores).all():
            raise ValueError(f"COMET gave {np.isfinite(scores).sum()} finite scores: expected {count}")
        return scores
