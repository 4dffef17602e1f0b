"""The losses as modules, in a model of the user's own."""

import inspect

import pytest
import torch

import cfe_core as cfe
from tests import oracle
from tests.oracle import randint, randn


@pytest.mark.parametrize(
    "arguments", [(), (None, None, 3), (None, None, -100, None, "none", 0.2), (None, None, 0, None, "sum")]
)
def test_cross_entropy_loss_takes_the_place_of_torchs(arguments):
    logits, target = randn(40, 7), randint(7, 40)
    ours, theirs = (
        oracle.differentiate(lambda x, kind=kind: kind(*arguments)(input=x, target=target), [logits])
        for kind in (cfe.nn.CrossEntropyLoss, torch.nn.CrossEntropyLoss)
    )
    torch.testing.assert_close(ours, theirs)
    names = [*inspect.signature(torch.nn.CrossEntropyLoss).parameters]
    assert [*inspect.signature(cfe.nn.CrossEntropyLoss).parameters][: len(names)] == names


@pytest.mark.parametrize(
    "settings",
    [
        {"weight": torch.ones(7)},
        {"size_average": False},
        {"reduce": False},
        {"reduction": "batchmean"},
        {"label_smoothing": 1.5},
    ],
    ids=lambda settings: next(iter(settings)),
)
def test_it_refuses_a_setting_by_name_when_it_is_built(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} "):
        cfe.nn.CrossEntropyLoss(**settings)


def test_it_refuses_probabilities_and_whatever_torch_would_read_along_another_axis():
    with pytest.raises(ValueError, match="class probabilities"):
        cfe.nn.CrossEntropyLoss()(randn(4, 7), randn(4, 7).softmax(1))
    for length in (5, 7):
        with pytest.raises(ValueError, match="classes on axis 1"):
            cfe.nn.CrossEntropyLoss()(randn(2, 7, length), randint(5, 2, length))


class OwnModel(torch.nn.Module):
    """Every public op and module."""

    def __init__(self):
        super().__init__()
        self.value, self.head, self.norm = (
            torch.nn.Linear(16, 16),
            torch.nn.Linear(16, 30),
            torch.nn.LayerNorm(16),
        )
        self.plain, self.fused = cfe.nn.CrossEntropyLoss(), cfe.nn.LinearCrossEntropyLoss(label_smoothing=0.1)
        self.contrastive = cfe.nn.CFELoss(smoothing="fairseq", margin=0.3)

    def forward(self, x, offsets, target, scores):
        heads, weight, bias = x.unflatten(1, (2, 8)), self.head.weight, self.head.bias
        mixed = cfe.varlen_attention(heads, heads, heads, offsets, offsets, len(x), len(x), 0.1, causal=True)
        constant = cfe.ones_cross_attention(*self.value.parameters(), *self.value.parameters())
        first, second = cfe.residual_layer_norm(
            mixed.flatten(1), x.repeat(2, 1), *self.norm.parameters(), constant=constant, dropout_p=0.1
        ).chunk(2)
        result = self.contrastive(first, second, weight, target, scores, bias, target // 10)
        hinges = cfe.linear_cfe_hinge(second, weight, target, scores) + cfe.cfe_hinge(
            first, target % 9, scores
        )
        losses = self.plain(self.head(first), target) + self.fused(first, weight, target, bias)
        return result.total + hinges + losses, result.open_share


@pytest.mark.skipif(oracle.INTERPRETED, reason="the compiler sees the same ops on every back end")
def test_a_model_of_them_all_compiles_whole_and_once():
    from torch._dynamo.testing import CompileCounterWithBackend

    model, counter = OwnModel().to(oracle.DEVICE), CompileCounterWithBackend("aot_eager")
    compiled, counts = torch.compile(model, fullgraph=True, dynamic=True, backend=counter), []
    for edges in ([0, 4, 9], [0, 3, 5, 11, 13]):
        tokens, results = edges[-1], []
        inputs = (
            randn(tokens, 16),
            torch.tensor(edges).to(oracle.DEVICE),
            randint(30, tokens),
            randn(tokens) + 3,
        )
        for each in (model, compiled):
            torch.manual_seed(1)
            loss, share = each(*inputs)
            results.append((loss, share, *torch.autograd.grad(loss, [*model.parameters()])))
        torch.testing.assert_close(*results)
        counts.append(counter.frame_count)
    assert counts[0] == counts[1]
