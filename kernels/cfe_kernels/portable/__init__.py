"""The primitives in PyTorch operations: tuned for the CPU, and right on any device."""

from cfe_kernels.portable.activation import activate, activate_backward
from cfe_kernels.portable.attention import attention_backward, attention_forward
from cfe_kernels.portable.attention_layout import attention_layout, has_static_layout
from cfe_kernels.portable.exp_product import exp_product, has_exp_product
from cfe_kernels.portable.loss import chunk_rows, logits_workspace, softmax_rows, target_logits
from cfe_kernels.portable.memory import on_host
from cfe_kernels.portable.norm import norm_backward, norm_forward
from cfe_kernels.portable.product import column_means, product, scaled

__all__ = [
    "activate",
    "activate_backward",
    "attention_backward",
    "attention_forward",
    "attention_layout",
    "chunk_rows",
    "column_means",
    "exp_product",
    "has_exp_product",
    "has_static_layout",
    "logits_workspace",
    "norm_backward",
    "norm_forward",
    "on_host",
    "product",
    "scaled",
    "softmax_rows",
    "target_logits",
]
