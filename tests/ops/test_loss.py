"""Each loss equals its formula, in value and in every gradient."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import cfe_core as cfe
from cfe_core.ops import head
from cfe_kernels import portable
from tests import oracle
from tests.oracle import DEVICE, KERNELS, ON_HOST, assert_accurate, each_dtype, randint, randn

each_reduction = pytest.mark.parametrize("reduction", ["mean", "sum", "none"])


def problem(dtype, shape=(3, 17), width=40, vocabulary=301):
    """hidden, weight, bias and target. No tile divides any size, and a fifth of the targets are ignored."""
    target = randint(vocabulary, *shape).masked_fill(randint(5, *shape) == 0, -100)
    weight = randn(vocabulary, width, dtype=dtype, scale=2 * width**-0.5)
    return randn(*shape, width, dtype=dtype), weight, randn(vocabulary, dtype=dtype), target


@pytest.fixture(params=["one chunk", "chunks", *["chunks as on a device"] * ON_HOST])
def chunk(request, monkeypatch, as_on_a_device):
    if request.param != "one chunk":
        monkeypatch.setattr(head, "_ROWS_PER_COLUMN", 0)
        for kernels in (KERNELS, portable):
            monkeypatch.setattr(kernels, "chunk_rows", lambda *_: 16)
    if "device" in request.param:
        as_on_a_device()


@each_dtype
@each_reduction
@pytest.mark.parametrize("epsilon", [0.0, 0.1])
def test_cross_entropy(dtype, reduction, epsilon):
    hidden, weight, bias, target = problem(dtype, (2, 9), vocabulary=4999)
    assert_accurate(
        lambda z: cfe.cross_entropy(z, target, label_smoothing=epsilon, reduction=reduction),
        lambda z: oracle.cross_entropy(z, target, epsilon, reduction),
        [F.linear(hidden, weight, bias)],
    )


@each_dtype
@pytest.mark.parametrize(("reduction", "epsilon"), [("mean", 0.0), ("sum", 0.1), ("none", 0.1)])
def test_linear_cross_entropy(dtype, reduction, epsilon, chunk):
    *inputs, target = problem(dtype)
    options = {"label_smoothing": epsilon, "reduction": reduction}
    assert_accurate(
        lambda h, w, b: cfe.linear_cross_entropy(h, w, target, bias=b, **options),
        lambda h, w, b: oracle.cross_entropy(F.linear(h, w, b), target, **options),
        inputs,
    )


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("grouped", [False, True])
def test_hinges(dtype, reduction, grouped, chunk):
    *inputs, target = problem(dtype, (2, 17))
    options = {
        "margin": 0.3,
        "groups": randint(2, *target.shape) if grouped else None,
        "reduction": reduction,
    }
    teacher = oracle.teacher_for(F.linear(*inputs), target, options["groups"])
    teacher[:, 3] = math.inf
    assert_accurate(
        lambda h, w, b: cfe.linear_cfe_hinge(h, w, target, teacher, bias=b, **options),
        lambda h, w, b: oracle.hinge(F.linear(h, w, b), target, teacher, **options),
        inputs,
    )
    assert_accurate(
        lambda z: cfe.cfe_hinge(z, target, teacher, **options),
        lambda z: oracle.hinge(z, target, teacher, **options),
        [F.linear(*inputs)],
    )


@each_dtype
@each_reduction
@pytest.mark.parametrize("grouped", [False, True])
def test_cfe_loss(dtype, reduction, grouped):
    hidden, weight, bias, target = problem(dtype, (2, 13))
    second = randn(*hidden.shape, dtype=dtype)
    options = {"groups": randint(2, *target.shape) if grouped else None, "reduction": reduction}
    teacher = oracle.teacher_for(F.linear(second, weight, bias), target, options["groups"])
    assert_accurate(
        lambda h, f, w, b: cfe.cfe_loss(h, f, w, target, teacher, bias=b, **options).total,
        lambda h, f, w, b: (
            oracle.cross_entropy(F.linear(h, w, b), target, 0.1, reduction)
            + oracle.hinge(F.linear(f, w, b), target, teacher, **options)
        ),
        [hidden, second, weight, bias],
    )


@each_reduction
def test_cfe_loss_reports_its_parts_detached(reduction):
    hidden, weight, _, target = problem(torch.float32)
    second = randn(*hidden.shape)
    teacher = oracle.teacher_for(second @ weight.T, target)
    result = cfe.cfe_loss(hidden, second, weight.requires_grad_(), target, teacher, reduction=reduction)
    hinges = oracle.hinge(second @ weight.T, target, teacher, reduction="none")
    torch.testing.assert_close(result.mle, oracle.cross_entropy(hidden @ weight.T, target, 0.1, reduction))
    torch.testing.assert_close(result.hinge, oracle.reduce(hinges, target, reduction))
    torch.testing.assert_close(
        result.fluency_nll, oracle.cross_entropy(second @ weight.T, target, 0.0, reduction)
    )
    torch.testing.assert_close(result.open_share, (hinges > 0).sum() / (target != -100).sum())
    torch.testing.assert_close(result.total, result.mle + result.hinge)
    assert [part.requires_grad for part in result] == [True, False, False, False, False]


@pytest.mark.parametrize("width", [64, 1100], ids=["whole tiles", "past the epilogue"])
def test_several_tiles_of_rows(width):
    hidden, weight, _, target = problem(torch.bfloat16, (150,), width, 256)
    assert_accurate(
        lambda h, w: cfe.linear_cross_entropy(h, w, target, label_smoothing=0.1),
        lambda h, w: oracle.cross_entropy(h @ w.T, target, 0.1),
        [hidden, weight],
    )


def test_fairseq_smoothing_spreads_over_the_other_tokens():
    hidden, weight, _, target = problem(torch.float32, vocabulary=7)
    target = target.clamp(min=0)
    wanted = F.one_hot(target, 7) * (0.8 - 0.2 / 6) + 0.2 / 6
    expected = -(wanted * (hidden @ weight.T).log_softmax(-1)).sum(-1).mean()
    options = {"label_smoothing": 0.2, "smoothing": "fairseq"}
    torch.testing.assert_close(cfe.linear_cross_entropy(hidden, weight, target, **options), expected)
    torch.testing.assert_close(cfe.cross_entropy(hidden @ weight.T, target, **options), expected)


def test_a_run_survives_an_ignored_token_and_ends_with_its_row():
    logits, nll = torch.zeros(2, 4, 3, device=DEVICE), math.log(3)
    target = torch.tensor([[0, -100, 0, 0], [0, 0, 0, 0]], device=DEVICE)
    groups = torch.tensor([[5, 9, 5, 7], [7, 7, 7, 5]], device=DEVICE)
    teacher = torch.tensor([[0, math.nan, 1, 0], [3, math.inf, 0, math.inf]], device=DEVICE)
    shared = (0.1 + 2 * nll - 1) / 2
    expected = torch.tensor([[shared, 0, shared, 0.1 + nll], [0, 0, 0, 0]], device=DEVICE)
    torch.testing.assert_close(
        cfe.cfe_hinge(logits, target, teacher, groups=groups, reduction="none"), expected
    )
    torch.testing.assert_close(cfe.cfe_hinge(logits, target, teacher, groups=groups), expected.sum() / 7)


def test_a_run_longer_than_a_chunk(chunk):
    *inputs, target = problem(torch.float32, (90,))
    groups = torch.arange(90, device=DEVICE) // 30
    teacher = oracle.cross_entropy(F.linear(*inputs), target, reduction="none") + (groups % 2 - 0.5)
    assert_accurate(
        lambda h, w, b: cfe.linear_cfe_hinge(h, w, target, teacher, bias=b, groups=groups),
        lambda h, w, b: oracle.hinge(F.linear(h, w, b), target, teacher, groups=groups),
        inputs,
    )


def test_the_gradient_starts_just_past_the_kink():
    hidden, weight, _, target = problem(torch.float64, (3,))
    target = target.clamp(min=0)
    nll = cfe.linear_cross_entropy(hidden, weight, target, reduction="none")
    teacher = nll + torch.tensor([-1e-12, 0, 1e-12], dtype=torch.float64, device=DEVICE)
    cfe.linear_cfe_hinge(hidden.requires_grad_(), weight, target, teacher, margin=0.0).backward()
    assert hidden.grad.any(1).tolist() == [True, False, False]


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.integers(1, 70),
    st.integers(1, 300),
    st.sampled_from(["mean", "sum", "none"]),
    st.sampled_from([0.0, 0.3, 1.0]),
    st.integers(0, 99),
)
def test_any_shape(shape, width, vocabulary, reduction, epsilon, seed):
    torch.manual_seed(seed)
    hidden, weight, bias, target = problem(torch.float32, shape, width, vocabulary)
    groups, inputs = randint(3, *shape), [hidden, randn(*hidden.shape), weight, bias]
    teacher = oracle.teacher_for(F.linear(*inputs[1:]), target, groups)
    options = {"groups": groups, "reduction": reduction}
    ours = oracle.differentiate(
        lambda h, f, w, b: (
            cfe.cfe_loss(h, f, w, target, teacher, bias=b, label_smoothing=epsilon, **options).total
        ),
        inputs,
    )
    exact = oracle.differentiate(
        lambda h, f, w, b: (
            oracle.cross_entropy(F.linear(h, w, b), target, epsilon, reduction)
            + oracle.hinge(F.linear(f, w, b), target, teacher, **options)
        ),
        [x.double() for x in inputs],
    )
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-4, atol=2e-5)


def test_modules_apply_their_settings():
    hidden, weight, bias, target = problem(torch.float32)
    logits, groups = F.linear(hidden, weight, bias), randint(2, *target.shape)
    teacher = oracle.teacher_for(logits, target, groups)
    marked, options = target.masked_fill(target == -100, -7), {"label_smoothing": 0.2, "reduction": "sum"}
    mle = oracle.cross_entropy(logits, target, **options)
    options["ignore_index"] = -7
    torch.testing.assert_close(cfe.nn.CrossEntropyLoss(**options)(logits, marked), mle)
    torch.testing.assert_close(cfe.nn.LinearCrossEntropyLoss(**options)(hidden, weight, marked, bias), mle)
    result = cfe.nn.CFELoss(margin=0.4, **options)(hidden, hidden, weight, marked, teacher, bias, groups)
    torch.testing.assert_close(result.total, mle + oracle.hinge(logits, target, teacher, 0.4, groups, "sum"))
