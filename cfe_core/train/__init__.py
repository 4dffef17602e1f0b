"""Training: recipes, the step, the loop, and the run's folder."""

from cfe_core.train.recipe import Recipe
from cfe_core.train.translation import train

__all__ = ["Recipe", "train"]
