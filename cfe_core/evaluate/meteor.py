"""METEOR 1.5 (Denkowski and Lavie 2014), by its Java program.

The program aligns the distinct lines of all translations in one start, since loading its paraphrases takes
seconds, and prints each line's counts. Files carry the text: its pipe protocol would split a line at `|||`.
"""

import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from cfe_core.evaluate.languages import language_code
from cfe_core.evaluate.programs import run, write_lines
from cfe_core.evaluate.tally import Lines, Tally, distinct_lines

_INSTALL = (
    "unpack meteor-1.5.tar.gz from https://www.cs.cmu.edu/~alavie/METEOR, and give --meteor the "
    "meteor-1.5.jar in it, with its data folder still beside it"
)
# A line's counts come in pairs, the translation's and then the reference's, but for the chunks.
_WORDS, _FUNCTION_WORDS, _CHUNKS, _MATCHED, _COLUMNS = 0, 2, 20, 21, 23
_CONTENT_MATCHES, _FUNCTION_MATCHES = 4, 6  # and every fourth column after, for each further matcher


@dataclass(frozen=True)
class _Language:
    """The parameters that the program prints for it."""

    flag: str
    alpha: float  # recall's weight
    beta: float  # the fragmentation's exponent
    gamma: float  # the largest penalty
    delta: float  # a content word's weight
    weights: tuple[float, ...]  # of its matchers

    def score(self, sums: list[float]) -> float:
        if not sums[_MATCHED]:
            return 0.0
        precision, recall = self._share(sums, 0), self._share(sums, 1)
        mean = precision * recall / (self.alpha * precision + (1 - self.alpha) * recall)
        fragmentation = 2 * sums[_CHUNKS] / (sums[_MATCHED] + sums[_MATCHED + 1])
        return 100 * mean * (1 - self.gamma * fragmentation**self.beta)

    def _share(self, sums: list[float], side: int) -> float:
        content, function = (
            sum(weight * sums[first + side + 4 * matcher] for matcher, weight in enumerate(self.weights))
            for first in (_CONTENT_MATCHES, _FUNCTION_MATCHES)
        )
        words, function_words = sums[_WORDS + side], sums[_FUNCTION_WORDS + side]
        return (self.delta * content + (1 - self.delta) * function) / (
            self.delta * (words - function_words) + (1 - self.delta) * function_words
        )


# The languages that it can tokenize.
LANGUAGES = {
    "en": _Language("en", 0.85, 0.2, 0.6, 0.75, (1.0, 0.6, 0.8, 0.6)),
    "cs": _Language("cz", 0.95, 0.2, 0.6, 0.8, (1.0, 0.4)),
    "de": _Language("de", 0.95, 1.0, 0.55, 0.55, (1.0, 0.8, 0.2)),
    "es": _Language("es", 0.65, 1.3, 0.5, 0.8, (1.0, 0.8, 0.6)),
    "fr": _Language("fr", 0.9, 1.4, 0.6, 0.65, (1.0, 0.2, 0.4)),
    "ru": _Language("ru", 0.75, 1.4, 0.7, 0.5, (1.0, 0.5, 0.5)),
}


class Meteor:
    """Scores are the program's, times 100."""

    def __init__(self, jar: str | Path, references: Sequence[Lines], target_lang: str | None) -> None:
        self._jar, self._references = Path(jar).expanduser().resolve(), references
        if not self._jar.is_file():
            raise ValueError(f"METEOR's program is not at {jar}: {_INSTALL}")
        if shutil.which("java") is None:
            raise ValueError("METEOR needs `java` on the PATH: apt install default-jre-headless, or the like")
        usage = subprocess.run(["java", "-jar", self._jar], capture_output=True, errors="replace").stderr
        if "Meteor version 1.5" not in usage.splitlines():
            said = usage.strip().partition("\n")[0]
            raise ValueError(f"{jar} does not run as METEOR 1.5 ({said}): {_INSTALL}")
        # Left to itself the program would take any language for English.
        if target_lang is None or (code := language_code(target_lang)) not in LANGUAGES:
            raise ValueError(
                f"METEOR needs a --target-lang of {', '.join(LANGUAGES)}, and has {target_lang or 'none'}"
            )
        self._language = LANGUAGES[code]
        self._paraphrases = self._jar.parent / "data" / f"paraphrase-{self._language.flag}.gz"
        if not self._paraphrases.is_file():
            raise ValueError(f"METEOR's {self._paraphrases} is missing: {_INSTALL}")

    def __call__(self, translations: Sequence[Lines]) -> dict[str, Tally]:
        items, where = distinct_lines(translations)
        flags = ["-l", self._language.flag, "-norm"]
        if len(self._references) > 1:
            flags += ["-r", str(len(self._references))]
        with TemporaryDirectory() as folder:
            test = write_lines(Path(folder, "test"), (text for _, text in items))
            references = (lines[number] for number, _ in items for lines in self._references)
            files = [test, write_lines(Path(folder, "references"), references)]
            # The table is named because the program cannot find it from a path that has a space.
            options = [*flags, "-a", str(self._paraphrases), "-ssOut"]
            output = run("METEOR", ["java", "-Xmx2G", "-jar", self._jar, *files, *options])
        # Java may print warnings of its own among them.
        rows = [line.split() for line in output.splitlines() if line[:1].isdigit()]
        if len(rows) != len(items) or any(len(row) != _COLUMNS for row in rows):
            raise ValueError(f"METEOR printed {len(rows)} lines: expected {len(items)} of {_COLUMNS} counts")
        counts = np.array(rows, dtype=np.float64)
        # A line that matches whole and in one piece adds no chunk to the corpus.
        whole = (counts[:, _MATCHED : _MATCHED + 2] == counts[:, _WORDS : _WORDS + 2]).all(axis=1)
        counts[whole & (counts[:, _CHUNKS] == 1), _CHUNKS] = 0
        return {"meteor": Tally(counts[where], self._language.score, f"meteor-1.5 {' '.join(flags)}")}
