"""Whether a backward pass may turn what it saved into its result, and so spare a copy."""

from typing import Any

import torch
from torch import Tensor


def holds_values(tensor: Tensor) -> bool:
    """Not if it is being traced, or is one of `vmap`'s."""
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and torch._C._has_storage(tensor)


def may_overwrite_saved(ctx: Any, upstream: Tensor) -> bool:
    """Not under `retain_graph`, nor in a trace, which may later run under it.

    Nor if a saved-tensor hook supplies the memory, which it may use again.
    """
    return (
        holds_values(upstream)
        and not torch._C._autograd._get_current_graph_task_keep_graph()
        and all(saved.unpack_hook is None for saved in ctx._raw_saved_tensors)
    )
