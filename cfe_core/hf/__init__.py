"""Fast training forwards for `transformers` models, over the models' own parameters."""

from cfe_core.hf.loss import PackedOutput
from cfe_core.hf.patching import fast_paths, patch, unpatch
from cfe_core.hf.scores import CFECollator, require_scores

__all__ = ["CFECollator", "PackedOutput", "fast_paths", "patch", "require_scores", "unpatch"]
