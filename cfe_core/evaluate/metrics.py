"""BLEU, d-BLEU and chrF, by SacreBLEU, on text exactly as it was given."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from sacrebleu.metrics.base import Metric

from cfe_core.data.corpus import document_offsets
from cfe_core.evaluate.languages import bleu_tokenizer
from cfe_core.evaluate.ngrams import Bleu, ChrF
from cfe_core.evaluate.tally import Lines, Tally

_CHARACTERS_AT_ONCE = 100_000  # counting takes many times a text's size
_LINE_COST = 20  # in characters, beside a line's own


@dataclass(frozen=True)
class Quality:
    bleu: float
    chrf: float
    signature: str  # BLEU's settings, to be quoted with it
    d_bleu: float | None = None  # BLEU of whole documents, each as one line


def evaluate(
    hypotheses: Lines,
    references: Sequence[Lines],
    documents: Lines | None = None,
    *,
    target_lang: str | None = None,
    tokenize: str | None = None,
) -> Quality:
    """Corpus scores from 0 to 100. `documents` and each of `references` have a line for each hypothesis."""
    check_lines(references, {"hypotheses": hypotheses, "document names": documents})
    tallies = Overlap(references, documents, target_lang, tokenize)([hypotheses])
    scores = {name: tally.corpus_score(0) for name, tally in tallies.items()}
    return Quality(scores["bleu"], scores["chrf"], tallies["bleu"].signature, scores.get("d_bleu"))


def check_lines(references: Sequence[Lines], others: dict[str, Lines | None]) -> None:
    """Refuses texts that do not line up. `others` are named in the plural."""
    if any(isinstance(reference, str) for reference in references):
        raise ValueError("expected a list of references, each a list of lines; for one, pass [lines]")
    if not references or not references[0]:
        raise ValueError("there is nothing to evaluate: expected at least one line and one reference")
    named = {f"lines in reference {number}": lines for number, lines in enumerate(references, 1)} | others
    for name, lines in named.items():
        if isinstance(lines, str):
            raise ValueError(f"the {name} are one string: expected a list of lines")
        if lines is not None and len(lines) != len(references[0]):
            raise ValueError(f"there are {len(lines)} {name}, and a reference has {len(references[0])} lines")


class Overlap:
    """The metrics that count n-grams."""

    def __init__(
        self,
        references: Sequence[Lines],
        documents: Lines | None,
        target_lang: str | None,
        tokenize: str | None,
    ) -> None:
        self._references, self._documents = references, documents
        tokenize = tokenize or bleu_tokenizer(references[0], target_lang)
        if tokenize not in Bleu.TOKENIZERS:
            raise ValueError(f"--tokenize is {tokenize!r}: expected one of {', '.join(Bleu.TOKENIZERS)}")
        self._bleu = partial(Bleu, tokenize=tokenize)
        try:
            self._bleu()
        except RuntimeError:  # which only MeCab's raise
            raise ValueError(
                f"BLEU's {tokenize} tokenizer is missing: pip install 'sacrebleu[{tokenize[:2]}]', "
                "or use --tokenize char"
            ) from None
        except OSError as error:
            raise ValueError(
                f"SacreBLEU cannot fetch or read the model of its {tokenize} tokenizer ({error}): "
                "copy ~/.sacrebleu from a machine that has used it, or give another --tokenize"
            ) from None

    def __call__(self, translations: Sequence[Lines]) -> dict[str, Tally]:
        tallies = {
            "bleu": _tally(self._bleu, translations, self._references),
            "chrf": _tally(ChrF, translations, self._references),
        }
        if self._documents is not None:
            spans = list(pairwise(document_offsets(self._documents)))
            whole, references = (
                [[" ".join(lines[start:stop]) for start, stop in spans] for lines in texts]
                for texts in (translations, self._references)
            )
            tallies["d_bleu"] = _tally(self._bleu, whole, references)
        return tallies


def _tally(make: Callable[..., Metric], translations: Sequence[Lines], references: Sequence[Lines]) -> Tally:
    """By the two halves of `corpus_score`, which SacreBLEU's own significance tests also call."""
    blocks = []
    for block in _blocks([*translations, *references]):
        metric = make(references=[lines[block] for lines in references])
        counts = [metric._extract_corpus_statistics(lines[block], None) for lines in translations]
        blocks.append(np.array(counts, dtype=np.float64))
    return Tally(
        np.concatenate(blocks, axis=1),
        lambda sums: metric._compute_score_from_stats(sums).score,
        str(metric.get_signature()),
    )


def _blocks(texts: Sequence[Lines]) -> Iterator[slice]:
    """By size, since a line may be a whole document."""
    start = size = 0
    for stop, lines in enumerate(zip(*texts, strict=True), start=1):
        size += max(map(len, lines)) + _LINE_COST
        if size >= _CHARACTERS_AT_ONCE or stop == len(texts[0]):
            yield slice(start, stop)
            start, size = stop, 0
