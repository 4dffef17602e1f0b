"""BLEU, d-BLEU and chrF, by SacreBLEU with its default settings, on text exactly as it was given."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from sacrebleu.metrics import BLEU, CHRF

from cfe_core.data.corpus import document_offsets


@dataclass(frozen=True)
class Quality:
    bleu: float
    chrf: float
    signature: str  # BLEU's settings, to be quoted with it
    d_bleu: float | None = None  # BLEU of whole documents, each as one line


def evaluate(
    hypotheses: Sequence[str], references: Sequence[Sequence[str]], documents: Sequence[str] | None = None
) -> Quality:
    """Corpus scores from 0 to 100. `documents` and each of `references` have a line for each hypothesis."""
    if not hypotheses or not references:
        raise ValueError("there is nothing to evaluate: expected at least one line and one reference")
    for reference in references:
        if isinstance(reference, str):
            raise ValueError("expected a list of references, each a list of lines; for one, pass [lines]")
        if len(reference) != len(hypotheses):
            raise ValueError(
                f"there are {len(hypotheses)} hypotheses, and a reference has {len(reference)} lines"
            )
    bleu, d_bleu = BLEU(), None
    if documents is not None:
        if len(documents) != len(hypotheses):
            raise ValueError(
                f"there are {len(hypotheses)} hypotheses, and documents for {len(documents)} lines"
            )
        spans = list(pairwise(document_offsets(documents)))
        whole = [
            [" ".join(lines[start:stop]) for start, stop in spans] for lines in (hypotheses, *references)
        ]
        d_bleu = bleu.corpus_score(whole[0], whole[1:]).score
    return Quality(
        bleu.corpus_score(hypotheses, references).score,
        CHRF().corpus_score(hypotheses, references).score,
        str(bleu.get_signature()),
        d_bleu,
    )
