"""The primitives as launchers of `csrc`, for sm_61 and newer. `cfe_kernels.portable` documents each.

Products go to cuBLAS, through the portable code.
"""

from torch import Tensor

from cfe_kernels.checked_layout import has_static_layout
from cfe_kernels.cuda.activation import activate, activate_backward
from cfe_kernels.cuda.attention import attention_backward, attention_forward
from cfe_kernels.cuda.attention_layout import attention_layout
from cfe_kernels.cuda.loss import softmax_rows, target_logits
from cfe_kernels.cuda.norm import norm_backward, norm_forward
from cfe_kernels.portable import column_means, exp_product, product, scaled
from cfe_kernels.portable.memory import never_on_host as on_host
from cfe_kernels.workspace import chunk_rows, logits_workspace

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


def has_exp_product(weight: Tensor) -> bool:
    """Never: without tensor cores, a product of our own would only lose to cuBLAS."""
    return False
