"""The ops as PyTorch's compiler sees them."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import cfe_core as cfe
from cfe_core.ops import activation, attention, loss, norm  # noqa: F401 (they register the ops)
from cfe_core.ops.dropout import draw_seed
from tests import oracle
from tests.oracle import DEVICE, randint, randn


def arguments(name, dtype):
    def leaf(*shape):
        return randn(*shape, dtype=dtype).requires_grad_()

    target, seed = randint(20, 6), draw_seed(0.1, leaf(1))
    layer = leaf(20, 16), leaf(20), target, 0.1
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32, device=DEVICE)
    hinge = target, randn(6), target.sort().values // 4, 0.1
    return {
        "kernel_targets": (target, randn(6), 20, -100),
        "logit_losses": (leaf(6, 20), target, 0.1),
        "token_losses": (leaf(6, 16), *layer, dtype),
        "summed_losses": (leaf(6, 16), leaf(6, 16), *layer, None, *hinge, dtype, torch.float32, [True] * 4),
        "residual_layer_norm": (leaf(4, 16), leaf(6, 16), *map(leaf, [16] * 4), 0.1, seed, 1e-5, True, 4),
        "activated_linear": (leaf(6, 16), leaf(24, 16), leaf(24), "gelu", 0.1, seed),
        "dropout": (leaf(6, 16), 0.1, seed),
        "attention": ([leaf(6, 2, 16) for _ in "qkv"], [offsets] * 2, seed, 2, 4, 4, True, 0.25, 0.1, True),
    }[name]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=["float32", "float16"])
@pytest.mark.parametrize(
    "name",
    [
        "kernel_targets",
        "logit_losses",
        "token_losses",
        "summed_losses",
        "residual_layer_norm",
        "activated_linear",
        "dropout",
        "attention",
    ],
)
def test_opcheck(name, dtype):
    assert set(torch.library.opcheck(getattr(torch.ops.cfe, name), arguments(name, dtype)).values()) == {
        "SUCCESS"
    }


def test_a_sublayer_with_dropout_compiles_whole():
    offsets = torch.tensor([0, 2, 6], dtype=torch.int32, device=DEVICE)

    def sublayer(x, residual, weight):
        mixed = cfe.varlen_attention(x, x, x, offsets, offsets, 4, 4, 0.1, causal=True).flatten(1)
        constant = cfe.ones_cross_attention(weight, None, weight, None)
        return cfe.residual_layer_norm(
            mixed, residual, weight[0], weight[1], constant=constant, dropout_p=0.1
        )

    inputs, results = [randn(6, 2, 8), randn(12, 16), randn(16, 16)], []
    for function in (sublayer, torch.compile(sublayer, fullgraph=True, backend="aot_eager")):
        torch.manual_seed(1)
        results.append(oracle.differentiate(function, inputs))
    torch.testing.assert_close(*results)


def test_attention_compiles_once_for_every_length():
    graphs = []
    compiled = torch.compile(
        cfe.varlen_attention,
        fullgraph=True,
        dynamic=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for edges in ([0, 4, 9], [0, 11, 12, 20], [0, 3, 10, 17, 22]):
        offsets, longest = torch.tensor(edges, device=DEVICE), edges[-1] - 2
        qkv = [randn(edges[-1], 2, 16) for _ in "qkv"]
        expected = oracle.attention(*qkv, edges, edges)
        torch.testing.assert_close(compiled(*qkv, offsets, offsets, longest, longest), expected)
    assert len(graphs) == 1


def test_importing_the_ops_loads_neither_transformers_nor_the_compiler_nor_a_back_end():
    heavy = {"transformers", "torch._dynamo", "sympy", "torch.distributed.tensor", "cfe_kernels.triton"}
    code = f"from cfe_core import *; sys.exit(bool({heavy} & set(sys.modules)))"
    root = Path(__file__).parents[2]
    code = f"import sys; sys.path[:0] = [{str(root)!r}, {str(root / 'kernels')!r}]; {code}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
