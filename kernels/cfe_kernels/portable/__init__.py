"""The primitives in PyTorch operations: tuned for the CPU, and right on any device."""

from cfe_kernels.portable.attention import attention_backward, attention_forward, attention_layout
from cfe_kernels.portable.dropout import dropout
from cfe_kernels.portable.loss import chunk_rows, has_exp_product, logits_workspace, softmax_rows, target_logits
from cfe_kernels.portable.memory import allocate, on_host
from cfe_kernels.portable.norm import norm_backward, norm_forward
from cfe_kernels.portable.product import product, scaled

__all__ = [
    "allocate",
    "attention_backward",
    "attention_forward",
    "attention_layout",
    "chunk_rows",
    "dropout",
    "has_exp_product",
    "logits_workspace",
    "norm_backward",
    "norm_forward",
    "on_host",
    "product",
    "scaled",
    "softmax_rows",
    "target_logits",
]
