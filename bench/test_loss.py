"""The losses, forward and backward, beside their peers and their floor: the bare matrix products."""

import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import cfe_core as cfe
from bench import loss_peers
from bench.memory import RESIDENT, growth
from bench.peers import within
from cfe_core.devices import default_device, fastest_dtype

DEVICE = default_device()
GPU = DEVICE.type == "cuda"
DTYPE = fastest_dtype(DEVICE)
TINY = (32, 16, 100)


def problem(tokens, width, vocabulary, passes=1):
    """Each pass's hidden states and then the weight; and the targets."""
    hidden = [torch.randn(tokens, width, device=DEVICE, dtype=DTYPE) for _ in range(passes)]
    weight = torch.randn(vocabulary, width, device=DEVICE, dtype=DTYPE) * width**-0.5
    target = torch.randint(vocabulary, (tokens,), device=DEVICE)
    return [x.requires_grad_() for x in (*hidden, weight)], target


def with_gradients(leaves, function):
    def work():
        loss = function(*leaves)
        return loss.detach(), *torch.autograd.grad(loss, leaves)

    return work


def floor(hidden, weight, *open_rows):
    """For each pass, the logits of all rows and the two gradient products of its open ones."""
    hidden, weight = hidden.detach(), weight.detach()
    logits = hidden @ weight.T
    d_hidden, d_weight = torch.empty_like(hidden), torch.empty_like(weight)

    def work():
        for rows in open_rows:
            torch.mm(hidden, weight.T, out=logits)
            torch.mm(logits[:rows], weight, out=d_hidden[:rows])
            torch.mm(logits[:rows].T, hidden[:rows], out=d_weight)

    return work


def agrees(name, results, ours):
    """In the loss and in every gradient."""
    tolerances = [1e-3 if DTYPE is torch.float32 else 0.03] * len(ours)
    if "approximate" in name:
        tolerances[1:] = [0.2] * (len(ours) - 1)
    elif name.endswith("256 rows") and DTYPE is torch.bfloat16:
        tolerances[0] = 0.1  # it sums its many chunks' losses in bfloat16
    return all(map(within, results, ours, tolerances))


def test_linear_cross_entropy(race, tiny, head):
    leaves, target = problem(*(TINY if tiny else head))
    run = functools.partial(with_gradients, leaves)
    rivals = loss_peers.builders(DEVICE, lambda loss: lambda h, w: loss(h, w, target, 0.0, "mean"), run)
    rivals["floor"] = lambda: floor(*leaves, len(target))
    ours = run(lambda h, w: cfe.linear_cross_entropy(h, w, target))
    race(lambda: ours, rivals, agrees, close_rounds=5, memory="of a call")


def race_cfe_loss(race, sizes, grouped=False, closed=0.5, keep=lambda name: True):
    leaves, target = problem(*sizes, passes=2)
    tokens = len(target)
    # Groups of 1.5 tokens, as between two real tokenizers.
    ids = torch.arange(tokens, device=DEVICE) * 2 // (3 if grouped else 2)
    is_open = (torch.randperm(tokens, device=DEVICE) >= closed * tokens)[ids]
    teacher, groups = torch.where(is_open, 1.0, 40.0), ids if grouped else None
    run = functools.partial(with_gradients, leaves)
    rivals = loss_peers.builders(
        DEVICE, lambda loss: loss_peers.cfe(loss, target, teacher, 0.1, 0.1, groups), run
    )
    rivals = {name: build for name, build in rivals.items() if keep(name)}
    rivals["floor"] = lambda: floor(*leaves[1:], tokens, int(is_open.sum()))
    ours = run(lambda h, f, w: cfe.cfe_loss(h, f, w, target, teacher, groups=groups).total)
    race(lambda: ours, rivals, agrees, close_rounds=5, memory="of a call")


def test_cfe_loss(race, tiny, hinge):
    kind, tokens = hinge
    race_cfe_loss(race, TINY if tiny else (tokens, 512, 32000), grouped=kind == "groups")


def workspace_bytes(name, tokens, width, vocabulary):
    """The peak memory of a loss and its backward pass, beyond the inputs and their gradients."""

    def prepare(*sizes):
        leaves, target = problem(*sizes)
        loss = cfe.linear_cross_entropy if name == "ours" else lambda *x: loss_peers.eager(*x, 0.0, "mean")
        return with_gradients(leaves, lambda h, w: loss(h, w, target))

    prepare(8, width, 64)()  # loads the libraries
    work = prepare(tokens, width, vocabulary)
    peak_bytes = growth(DEVICE)
    gradients = sum(x.nbytes for x in work())
    return peak_bytes() - gradients


@pytest.mark.skipif(not GPU and not RESIDENT.exists(), reason="needs Linux's peak memory")
def test_workspace(benchmark, report, tiny, workspace):
    tokens, *head = (64, 16, 100) if tiny else (workspace, 512, 32000)
    cases = {
        "ours": ("ours", tokens),
        "ours, a quarter of the tokens": ("ours", tokens // 4),
        "eager": ("eager", tokens),
    }

    def measure():
        # A process for each, since freed memory stays resident.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
            return {
                name: pool.submit(workspace_bytes, *case, *head).result() / 2**20
                for name, case in cases.items()
            }

    report("MiB", benchmark.pedantic(measure))
