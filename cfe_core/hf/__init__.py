"""Fast training forwards for `transformers` models, over the models' own parameters."""

from cfe_core.hf.loss import PackedOutput
from cfe_core.hf.patching import patch

__all__ = ["PackedOutput", "patch"]
