"""BLEU and chrF, by SacreBLEU with its default settings, on text exactly as it was given."""

from collections.abc import Sequence
from dataclasses import dataclass

from sacrebleu.metrics import BLEU, CHRF


@dataclass(frozen=True)
class Quality:
    bleu: float
    chrf: float
    signature: str  # BLEU's settings, to be quoted with it


def evaluate(hypotheses: Sequence[str], references: Sequence[Sequence[str]]) -> Quality:
    """Corpus scores from 0 to 100. Each of `references` has a line for each hypothesis."""
    if not hypotheses or not references:
        raise ValueError("there is nothing to evaluate: expected at least one line and one reference")
    for reference in references:
        if isinstance(reference, str):
            raise ValueError("expected a list of references, each a list of lines; for one, pass [lines]")
        if len(reference) != len(hypotheses):
            raise ValueError(
                f"there are {len(hypotheses)} hypotheses, and a reference has {len(reference)} lines"
            )
    bleu = BLEU()
    return Quality(
        bleu.corpus_score(hypotheses, references).score,
        CHRF().corpus_score(hypotheses, references).score,
        str(bleu.get_signature()),
    )
