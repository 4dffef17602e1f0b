"""The fused loss for a head whose vocabulary is split among ranks. Logits never leave a rank.

Each rank s picks a column for each token: the target if it has it, else any. With zₛ the logit there and nₛ
the NLL of that column within the rank's own shard, which the fused loss gives,

    nll = log Σₛ exp(nₛ + zₛ − z_target),   smoothed = nll + ε·(z_target − mean logit)

so three numbers a token are exchanged, and the gradient of the hidden states is summed.
"""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from cfe_core.ops.checks import product_dtype
from cfe_core.ops.loss import linear_cross_entropy, torch_smoothing
from cfe_core.ops.targets import SKIP, kernel_targets
from cfe_kernels.precision import wide


def sharded_linear_cross_entropy(
    hidden: Tensor,
    weight: DTensor,
    target: Tensor,
    *,
    label_smoothing: float,
    smoothing: str,
    ignore_index: int = -100,
) -> Tensor:
    """`linear_cross_entropy`, summed, for a weight sharded by rows and states that all ranks share."""
    if weight.placements != (Shard(0),):
        raise ValueError(f"a sharded head must be split by rows over one mesh axis; got {weight.placements}")
    mesh, vocabulary, shard = weight.device_mesh, len(weight), weight.to_local()
    rank, size = mesh.get_local_rank(), -(-vocabulary // mesh.size())
    hidden = DTensor.from_local(hidden, mesh, [Replicate()]).to_local(grad_placements=[Partial()])

    target = kernel_targets(target, None, vocabulary, ignore_index)
    counted, owner = target != SKIP, (target // size).clamp(0, mesh.size() - 1)
    column = (target % size) % len(shard)
    # A target out of range stays so, and gives NaN.
    local = torch.where(target == vocabulary, len(shard), column).masked_fill(~counted, SKIP)
    nll = linear_cross_entropy(hidden, shard, local, ignore_index=SKIP, reduction="none")

    dtype = product_dtype(hidden=hidden, weight=shard)
    states = torch.where(counted[:, None], hidden, 0).to(dtype).to(wide(dtype))
    logit = (states * shard.index_select(0, column).to(dtype)).sum(1)
    epsilon = torch_smoothing(label_smoothing, smoothing, vocabulary)
    share_of_mean = (states * shard.sum(0, dtype=wide(dtype))).sum(1) / vocabulary if epsilon else 0 * nll

    # float64, so that a confident token's weights, 1 − p, keep their digits.
    own = torch.stack([nll, logit, share_of_mean]).double()
    everyone = [torch.empty_like(own) for _ in range(mesh.size())]
    dist.all_gather(everyone, own.detach(), mesh.get_group())
    everyone[rank] = own  # every rank computes the same loss, and differentiates its own part
    nlls, logits, shares = torch.stack(everyone, 1)
    at_target = logits.gather(0, owner[None])[0]
    losses = (nlls + (logits - at_target)).logsumexp(0) + epsilon * (at_target - shares.sum(0))
    return (losses * counted).sum().to(nll.dtype)
