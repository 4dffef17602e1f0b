"""What a language model thinks of the targets, in the tokens of the student."""

from cfe_core.teacher.columns import add_scores
from cfe_core.teacher.language_model import Teacher
from cfe_core.teacher.scoring import is_scored_by, score

__all__ = ["Teacher", "add_scores", "is_scored_by", "score"]
