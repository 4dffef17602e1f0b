"""Embeddings that share their weight with the head.

A look-up's dense gradient is a table of zeros with a few rows filled in, and making it is a third of a small
step on the CPU. A sparse one is added straight into the head's, so the weight's own gradient is still dense.
"""

import copy
from typing import Any

import torch
from torch import nn

from cfe_core.hf.plain import is_plain
from cfe_kernels import backend


def sparse_twin(table: Any, head: Any) -> nn.Embedding | None:
    """The table with sparse gradients, where that pays. The caller must differentiate the head too."""
    plain = isinstance(table, nn.Embedding) and is_plain(table, type(table)) and is_plain(head)
    if not plain or head.weight is not table.weight or torch.compiler.is_compiling():
        return None
    if not backend(table.weight).on_host(table.weight):
        return None
    twin = copy.copy(table)
    twin.sparse = True
    return twin
