"""Fast training forwards for `transformers` models, over the models' own parameters."""

from cfe_core.hf.patching import PackedOutput, patch

__all__ = ["PackedOutput", "patch"]
