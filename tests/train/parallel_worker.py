"""What the ranks that `torchrun` starts do: check the sharded loss, and train each job of a JSON file."""

import itertools
import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Shard

from cfe_core.ops.sharded_loss import sharded_linear_cross_entropy
from cfe_core.train import Recipe, train
from cfe_core.train.parallel import storage
from tests import oracle


def check_the_sharded_loss(dtype, gap, smoothing):
    """Against float64, for targets `gap` logits ahead and a vocabulary that the ranks do not divide."""
    torch.manual_seed(0)
    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    weight, target = F.normalize(torch.randn(101, 64), dim=1), torch.randint(101, (50,))
    hidden = torch.randn(50, 64) + gap * weight[target]
    target[::7] = -100

    def sharded(hidden, weight, target=target):
        split = DTensor.from_local(weight, mesh).redistribute(placements=[Shard(0)])
        return sharded_linear_cross_entropy(
            hidden, split, target, label_smoothing=smoothing, smoothing="torch"
        )

    def plain(hidden, weight):
        return oracle.cross_entropy(hidden @ weight.T, target, smoothing, "sum")

    oracle.assert_accurate(sharded, plain, [hidden.to(dtype), weight.to(dtype)])
    with pytest.raises(ValueError, match="target must be in"):
        sharded(hidden, weight, target.abs() + 1)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for case in itertools.product((torch.float32, torch.bfloat16), (0, 16, -60), (0.0, 0.1)):
        check_the_sharded_loss(*case)
    torch.compiler.set_stance(force_backend="aot_eager")  # all of the tracing, and no C++
    storage._FILE_BYTES = 20_000  # so that several ranks write
    for recipe, settings, arguments in json.loads(Path(sys.argv[1]).read_text()):
        train(Recipe.load(recipe, **settings), **arguments)
    dist.destroy_process_group()
