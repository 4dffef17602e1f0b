"""What has gone wrong in other fused losses does not go wrong here."""

import functools
import math
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import cfe_core as cfe
from tests import oracle
from tests.ops.test_loss import each_reduction, problem
from tests.oracle import DEVICE, INTERPRETED, KERNELS, ON_HOST, assert_accurate, each_dtype, randint, randn

low_precision = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bfloat16", "float16"])
on_a_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def fused(hidden, weight, target, **options):
    return cfe.linear_cross_entropy(hidden, weight, target, **options)


def unfused(hidden, weight, target, **options):
    return cfe.cross_entropy(hidden @ weight.T, target, **options)


def plain(hidden, weight, target, **options):
    return oracle.cross_entropy(hidden @ weight.T, target, **options)


each_loss = pytest.mark.parametrize("loss", [fused, unfused])


def assert_like_plain(loss, hidden, weight, target, upstream=None, autocast=None, **options):
    assert_accurate(
        lambda h, w: loss(h, w, target, **options),
        lambda h, w: plain(h, w, target, **options),
        [hidden, weight],
        upstream,
        autocast,
    )


@each_loss
@pytest.mark.parametrize(
    ("reduction", "upstream"),
    [
        ("mean", torch.tensor(-37.5)),
        ("none", torch.linspace(-3, 5, 51).view(3, 17)),
        ("none", torch.tensor(2.5).expand(3, 17)),
        ("none", torch.zeros(3, 17)),
    ],
    ids=["scalar", "by token", "stride 0", "zeros"],
)
def test_the_upstream_gradient_counts(loss, reduction, upstream):
    hidden, weight, _, target = problem(torch.float32)
    assert_like_plain(loss, hidden, weight, target, upstream, reduction=reduction)


@each_loss
def test_backward_can_run_twice_and_the_loss_can_be_scaled_in_place(loss):
    hidden, weight, _, target = problem(torch.float32)
    loss = loss(hidden, weight.requires_grad_(), target, reduction="sum")
    loss *= 3
    loss.backward(retain_graph=True)
    loss.backward()
    (expected,) = torch.autograd.grad(6 * plain(hidden, weight, target, reduction="sum"), weight)
    torch.testing.assert_close(weight.grad, expected, rtol=1e-4, atol=1e-4)


@each_loss
@each_dtype
def test_the_losses_by_token_can_be_weighed_in_place(loss, dtype):
    hidden, weight, _, target = problem(dtype, (4,))
    assert_accurate(
        lambda h, w: loss(h, w, target, reduction="none").mul_(2),
        lambda h, w: plain(h, w, target, reduction="none") * 2,
        [hidden, weight],
    )


@pytest.mark.parametrize("way", ["compiled", "checkpointed"])
def test_backward_can_run_twice_through_a_wrapper(way):
    hidden, weight, _, target = problem(torch.float32)
    wrapped = {
        "compiled": torch.compile(fused, fullgraph=True, backend="aot_eager"),
        "checkpointed": functools.partial(checkpoint, fused, use_reentrant=False),
    }[way]
    loss = wrapped(hidden, weight.requires_grad_(), target)
    expected = torch.autograd.grad(plain(hidden, weight, target), weight)
    for again in (True, False):
        torch.testing.assert_close(torch.autograd.grad(loss, weight, retain_graph=again), expected)


@each_loss
def test_memory_that_a_saved_tensor_hook_lends_is_neither_changed_nor_kept(loss):
    hidden, weight, _, target = problem(torch.float32)
    (expected,) = torch.autograd.grad(plain(hidden, weight.requires_grad_(), target), weight)
    pool = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: pool.append(x.clone()) or pool[-1], torch.detach):
        result = loss(hidden, weight, target)
    before = [x.clone() for x in pool]
    result.backward()
    torch.testing.assert_close(pool, before, rtol=0, atol=0)
    for x in pool:
        x.zero_()
    torch.testing.assert_close(weight.grad, expected)


@pytest.mark.parametrize("again", [False, True])
def test_nan_in_a_row_that_does_not_count_stays_out_of_the_logits_gradient(again):
    logits, target = randn(3, 20), torch.tensor([1, -100, 2], device=DEVICE)
    logits[0] = math.nan
    losses = cfe.cross_entropy(logits.requires_grad_(), target, reduction="none")
    losses.backward(torch.tensor([0, math.nan, 1], device=DEVICE), retain_graph=again)
    assert not logits.grad[:2].any() and logits.grad[2].all()


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_batch_of_upstream_gradients(loss, reduction):
    hidden, weight, _, target = problem(torch.float32, (9,))
    upstream = randn(2) if reduction == "mean" else randn(2, 9)
    values = (f(hidden, weight.requires_grad_(), target, reduction=reduction) for f in (loss, plain))
    ours, stock = (torch.autograd.grad(x, weight, upstream, is_grads_batched=True) for x in values)
    torch.testing.assert_close(ours, stock)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("dtype", "rows", "copied"),
    [(torch.float32, 81, False), (torch.bfloat16, 80, False), (torch.bfloat16, 81, True)],
)
def test_the_weight_gradient_is_copied_only_to_narrow_a_sum(monkeypatch, reduction, dtype, rows, copied):
    hidden, weight, _, target = problem(dtype, (rows,), width=40)
    places, product = [], KERNELS.product
    monkeypatch.setattr(
        KERNELS, "product", lambda *x, **y: places.append(x[2].data_ptr()) or product(*x, **y)
    )
    fused(hidden, weight.requires_grad_(), target, reduction=reduction).sum().backward()
    assert (weight.grad.data_ptr() != places[-1]) == copied


def test_a_bfloat16_gradient_is_scaled_by_the_unrounded_factor():
    hidden, weight, _, target = problem(torch.bfloat16)
    factor = torch.tensor(1 + 2**-8 - 2**-12, device=DEVICE)  # which bfloat16 would round to 1
    leaves = hidden.requires_grad_(), weight.requires_grad_()
    unscaled = torch.autograd.grad(fused(*leaves, target, reduction="sum"), leaves)
    scaled = torch.autograd.grad(fused(*leaves, target, reduction="sum"), leaves, factor)
    torch.testing.assert_close(scaled, [(x.float() * factor).bfloat16() for x in unscaled], rtol=0, atol=0)


@pytest.mark.skipif(
    DEVICE.type != "cpu" or not Path("/sys/kernel/mm/transparent_hugepage").exists(),
    reason="needs Linux's huge pages",
)
def test_a_large_weight_gradient_asks_for_huge_pages():
    # Large enough for a mapping of its own, which no earlier advice can have touched.
    weight = torch.zeros(1 << 14, 1 << 10, requires_grad=True)
    fused(torch.zeros(1, 1 << 10), weight, torch.tensor([-100])).backward()
    maps = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    (flags,) = (x for start, end, x in maps if int(start, 16) <= weight.grad.data_ptr() < int(end, 16))
    assert "hg" in flags.split()


def with_gaps(gaps, dtype, vocabulary=32000):
    """Row i's target is token i, whose logit stands gaps[i] above the others."""
    rows = len(gaps)
    hidden, weight = randn(rows, 16, scale=0.5), randn(vocabulary, 16, scale=0.25)
    hidden[:, :rows], weight[:, :rows] = torch.eye(rows), 0
    weight[:rows, :rows] = torch.tensor(gaps).diag()
    return hidden.to(dtype), weight.to(dtype), torch.arange(rows, device=DEVICE)


@each_loss
@each_dtype
def test_a_confident_token_keeps_its_gradient(loss, dtype):
    hidden, weight, target = with_gaps([18.0, 20.0, 22.0], dtype)
    if loss is unfused:
        weight[:3, 3:] = 0  # its logits are rounded before it sees them, so make the large ones exact
    scale = torch.full((3,), 1024.0)
    ours = oracle.differentiate(lambda h, w: loss(h, w, target, reduction="none"), [hidden, weight], scale)
    exact = oracle.differentiate(
        lambda h, w: plain(h, w, target, reduction="none"), [hidden.double(), weight.double()], scale
    )
    assert (-exact[0]).exp().min() > 0.999
    torch.testing.assert_close(ours[0], exact[0], rtol=0.01, atol=0, check_dtype=False)
    assert ((ours[1] - exact[1]).norm(dim=1) < 0.01 * exact[1].norm(dim=1)).all()


@each_loss
@each_dtype
def test_a_hopeless_token_does_not_overflow(loss, dtype):
    hidden, weight, target = with_gaps([0.0, -20.0, -28.0, -34.0, -45.0, -70.0, -90.0, -200.0], dtype)
    assert_like_plain(loss, hidden, weight, target, reduction="none", label_smoothing=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.skipif(not ON_HOST, reason="a GPU redoes each such row")
def test_many_hopeless_tokens_cost_no_fourth_product(monkeypatch, dtype):
    hidden, weight, target = with_gaps([0.0, 9.0, 0.0] + [-70.0] * 8 + [0.0], dtype, 300)
    pairs = [slice(start, start + 2) for start in range(0, 12, 2)]
    monkeypatch.setattr(sys.modules[KERNELS.exp_product.__module__], "blocks", lambda _: pairs)
    rows, mm = [], torch.mm
    monkeypatch.setattr(torch, "mm", lambda a, b, out: rows.append(len(a)) or mm(a, b, out=out))
    fused(hidden, weight, target)
    assert rows == [12, 2]
    assert_like_plain(fused, hidden, weight, target, reduction="none", label_smoothing=0.1)


@each_loss
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_float16_gradients_wait_for_the_loss_scale(loss, reduction):
    hidden, weight, _, target = problem(torch.float16, (24,), 16, 32000)
    hidden, scale = hidden / 2048, torch.full(() if reduction == "mean" else (24,), 4096.0)
    assert_like_plain(loss, hidden, weight, target, scale, reduction=reduction)
    # The tokens that are nobody's target are the ones with tiny gradients.
    rest = torch.ones(32000, dtype=torch.bool, device=DEVICE).index_fill(0, target.clamp(min=0), False)
    ours, exact = (
        oracle.differentiate(lambda h, w, f=f: f(h, w, target, reduction=reduction), inputs, scale)[2][rest]
        for f, inputs in ((loss, [hidden, weight]), (plain, [hidden.double(), weight.double()]))
    )
    assert (ours - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("epsilon", [0.0, 0.1, 1.0])
@pytest.mark.parametrize("way", ["bfloat16", "wide head", *["float32"] * ON_HOST])
def test_what_the_weights_rows_share_does_not_leak_into_the_gradient(monkeypatch, epsilon, way):
    dtype = torch.float32 if way == "float32" else torch.bfloat16
    if way == "wide head":
        monkeypatch.setattr(KERNELS, "has_exp_product", lambda _: False)
    hidden, weight, _, target = problem(torch.float32, (24,), 64, 4000)
    hidden, weight = hidden - hidden.mean(1, keepdim=True), (randn(4000, 64) + 50) * 0.02
    assert_like_plain(
        fused, hidden.to(dtype), weight.to(dtype), target, reduction="sum", label_smoothing=epsilon
    )


@pytest.mark.parametrize("width", [16, 50], ids=["chunks", "one product"])
def test_the_weight_gradient_is_summed_in_float32(monkeypatch, width):
    monkeypatch.setattr(KERNELS, "chunk_rows", lambda *_: 1)
    hidden, weight, _, _ = problem(torch.bfloat16, (1,), width, 24)
    # In bfloat16, a sum of equal terms drifts by several percent within a hundred of them.
    target = torch.zeros(100, dtype=torch.int64, device=DEVICE)
    assert_like_plain(fused, hidden.expand(100, -1), weight, target)


@low_precision
@each_reduction
def test_autocast_with_float32_weights(dtype, reduction):
    hidden, weight, _, target = problem(torch.float32)
    assert_like_plain(fused, hidden, weight, target, autocast=dtype, reduction=reduction)
    assert_like_plain(fused, hidden.to(dtype), weight, target, autocast=dtype, reduction=reduction)
    with torch.autocast(DEVICE.type, dtype):
        low = fused(hidden, weight, target, reduction="none")
    assert torch.equal(low, fused(hidden.to(dtype), weight.to(dtype), target, reduction="none"))


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("trained", range(4), ids=["hidden", "fluency_hidden", "weight", "bias"])
def test_any_input_alone_can_be_trained(reduction, trained):
    hidden, weight, bias, target = problem(torch.float32, (9,))
    h, f, w, b = inputs = [hidden, randn(*hidden.shape), weight, bias]
    teacher = oracle.teacher_for(F.linear(f, w, b), target)
    leaf = inputs[trained].requires_grad_()
    ours = cfe.cfe_loss(h, f, w, target, teacher, bias=b, reduction=reduction).total
    stock = oracle.cross_entropy(F.linear(h, w, b), target, 0.1, reduction)
    stock = stock + oracle.hinge(F.linear(f, w, b), target, teacher, reduction=reduction)
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), leaf), torch.autograd.grad(stock.sum(), leaf))


def test_no_gradient_product_runs_when_no_gradient_is_wanted(monkeypatch):
    hidden, weight, _, target = problem(torch.float32)
    calls = []
    for name in ("product", "exp_product"):
        run = getattr(KERNELS, name)
        monkeypatch.setattr(KERNELS, name, lambda *x, run=run, **y: calls.append(run) or run(*x, **y))
    with torch.no_grad():
        fused(hidden.requires_grad_(), weight.requires_grad_(), target)
    assert len(calls) == 1
    fused(hidden, weight, target)
    assert len(calls) == 1 + 3


@each_dtype
def test_a_bias_of_minus_infinity_rules_a_token_out(dtype):
    hidden, weight, bias, target = problem(dtype, (5,), vocabulary=4500)
    bias[:4200], target = -math.inf, 4200 + randint(300, 5)
    assert_accurate(
        lambda h, w, b: fused(h, w, target, bias=b),
        lambda h, w, b: oracle.cross_entropy(F.linear(h, w, b), target),
        [hidden, weight, bias],
    )


@each_dtype
def test_any_strides_and_no_input_is_overwritten(dtype):
    hidden, weight, bias, target = problem(dtype, (6, 5))
    logits = F.linear(hidden, weight, bias)
    teacher = oracle.teacher_for(logits, target)

    def scattered(x):
        backwards = range(x.dim() - 1, -1, -1)
        return torch.stack([x, x], -1).permute(*backwards, -1).contiguous()[..., 0].permute(*backwards)

    def total(h, w, b, z, target, teacher):
        both = cfe.cfe_loss(h, h, w, target, teacher, bias=b).total
        return (
            both
            + cfe.cross_entropy(z, target)
            + cfe.cfe_hinge(z.flatten(0, 1).T.contiguous().T, target.flatten(), teacher.flatten())
        )

    inputs = [hidden, weight, bias, logits, target, teacher]
    strided, copies = [scattered(x) for x in inputs], [x.clone() for x in inputs]
    assert not any(x.is_contiguous() for x in strided)
    results = [oracle.differentiate(lambda *x, i=i: total(*x, *i[4:]), i[:4]) for i in (inputs, strided)]
    torch.testing.assert_close(*results)
    assert all(map(torch.equal, inputs + strided, copies * 2))


@each_dtype
@each_reduction
@pytest.mark.parametrize("rows", [0, 5], ids=["no rows", "all ignored"])
def test_nothing_to_learn_gives_zeros(dtype, reduction, rows):
    hidden, weight, bias, target = problem(dtype, (rows,))
    target, teacher = torch.full_like(target, -100), randn(rows)

    def total(h, w, b):
        options = {"groups": target, "reduction": reduction}
        both = cfe.cfe_loss(h, h, w, target, teacher, bias=b, **options).total
        return (
            both
            + cfe.cfe_hinge(h @ w.T, target, teacher, **options)
            + unfused(h, w, target, reduction=reduction)
        )

    assert not any(result.any() for result in oracle.differentiate(total, [hidden, weight, bias]))


@each_dtype
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_garbage_at_ignored_positions_is_never_used(dtype, reduction):
    hidden, weight, _, target = problem(dtype, (2, 11))
    logits, groups, ignored = hidden @ weight.T, randint(2, *target.shape), target == -100
    teacher = oracle.teacher_for(logits, target, groups)

    def results(value, group):
        h, z = (x.masked_fill(ignored[..., None], value) for x in (hidden, logits))
        scores = teacher.masked_fill(ignored, value)
        options = {"groups": groups.masked_fill(ignored, group), "reduction": reduction}
        return oracle.differentiate(
            lambda h, w, z: (
                cfe.cfe_loss(h, h, w, target, scores, **options).total
                + cfe.cfe_hinge(z, target, scores, **options)
                + cfe.cross_entropy(z, target, label_smoothing=0.1, reduction=reduction)
            ),
            [h, weight, z],
        )

    torch.testing.assert_close(results(math.nan, -100), results(0.0, 0))
    torch.testing.assert_close(results(math.inf, 1), results(0.0, 0))


@each_dtype
@pytest.mark.parametrize("host", [True, False], ids=["host", "device"])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("target", 301),
        ("target", -1),
        ("target", 2**40),
        ("teacher_nll", math.nan),
        ("teacher_nll", -math.inf),
    ],
)
def test_a_bad_value_raises_on_the_host_and_gives_nan_on_a_device(dtype, host, name, value, as_on_a_device):
    hidden, weight, _, target = problem(dtype, (4,))
    values = {"target": target.clamp(min=0), "teacher_nll": randn(4)}
    values[name][2] = value
    losses = [
        lambda h, w: cfe.cfe_loss(h, h, w, **values).total,
        lambda h, w: cfe.cfe_hinge(h @ w.T, **values),
    ]
    if host and not ON_HOST:
        pytest.skip("this back end never reads values")
    if not host:
        as_on_a_device()
    for loss in losses:
        if host:
            with pytest.raises(ValueError, match=f"{name} must be .* got {value}"):
                loss(hidden, weight)
        else:
            assert all(x.isnan().any() for x in oracle.differentiate(loss, [hidden, weight]))


def test_rows_that_lie_past_32_bit_offsets():
    # Untouched pages cost no memory, so only the three rows are real on a CPU.
    memory = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=DEVICE)
    logits, target = memory.as_strided((3, 50), (2**30, 1)).copy_(randn(3, 50)), randint(50, 3)
    assert_accurate(
        lambda z: cfe.cross_entropy(z, target, reduction="none"),
        lambda z: oracle.cross_entropy(z, target, reduction="none"),
        [logits],
    )


@on_a_gpu
@pytest.mark.parametrize("width", [64, 1088], ids=["epilogue", "row kernel"])
def test_a_workspace_of_more_than_2_to_the_31_elements(width, monkeypatch):
    monkeypatch.setattr(KERNELS, "chunk_rows", lambda *_: 8448)
    hidden, weight, _, target = problem(torch.bfloat16, (8448,), width, 256000)
    ours = oracle.differentiate(lambda h: fused(h, weight, target, reduction="sum"), [hidden])[1][-64:]
    exact = oracle.differentiate(
        lambda h: plain(h, weight.float(), target[-64:], reduction="sum"), [hidden[-64:].float()]
    )[1]
    assert (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.skipif(torch.cuda.device_count() < 2 or DEVICE.type != "cuda", reason="needs two GPUs")
def test_kernels_run_on_the_device_that_holds_the_tensors():
    hidden, weight, _, target = (x.to("cuda:1") for x in problem(torch.bfloat16))
    with torch.cuda.device(0):
        assert_like_plain(fused, hidden, weight, target)


@each_reduction
def test_compiled_equals_eager(reduction):
    hidden, weight, bias, target = problem(torch.float32, (2, 7))
    groups = randint(2, *target.shape)
    teacher = oracle.teacher_for(F.linear(hidden, weight, bias), target, groups)

    def total(h, w, b):
        options = {"groups": groups, "reduction": reduction}
        both = cfe.cfe_loss(h, h, w, target, teacher, bias=b, **options).total
        logits = F.linear(h, w, b)
        return both + cfe.cfe_hinge(logits, target, teacher, **options) + logits.square().mean()

    # Inductor reuses buffers, which is where a wrong schema shows. It takes seconds, so it runs once.
    too_old = DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (7, 0)
    backend = "inductor" if reduction == "mean" and not (INTERPRETED or too_old) else "aot_eager"
    compiled = torch.compile(total, fullgraph=True, backend=backend)
    torch.testing.assert_close(*(oracle.differentiate(f, [hidden, weight, bias]) for f in (compiled, total)))


@pytest.mark.skipif(INTERPRETED, reason="the compiler sees the same ops on every back end")
def test_a_compiled_bfloat16_backward_pass_serves_any_number_of_rows():
    compiled = torch.compile(functools.partial(fused, reduction="none"), dynamic=True, backend="aot_eager")
    for rows, stance in ((9, "default"), (90, "fail_on_recompile")):
        hidden, weight, _, target = problem(torch.bfloat16, (rows,))
        with torch.compiler.set_stance(stance):
            ours = oracle.differentiate(lambda h, w, t=target: compiled(h, w, t), [hidden, weight])
    eager = oracle.differentiate(lambda h, w: fused(h, w, target, reduction="none"), [hidden, weight])
    torch.testing.assert_close(ours, eager)


@each_loss
@each_reduction
def test_double_backward_is_refused(loss, reduction):
    hidden, weight, _, target = problem(torch.float32, (3,))
    value = loss(hidden.requires_grad_(), weight, target, reduction=reduction).sum()
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(value, hidden, create_graph=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"weight": torch.zeros(40, 301)}, ValueError, r"weight must be \[vocabulary, width\]"),
        ({"weight": torch.zeros(301, 40).half()}, TypeError, "must have one type"),
        ({"hidden": torch.zeros(4, 40, dtype=torch.int64)}, TypeError, "hidden must hold float32"),
        ({"fluency_hidden": torch.zeros(5, 40)}, ValueError, r"fluency_hidden must have shape \[4, 40\]"),
        ({"target": torch.zeros(4)}, TypeError, "target must hold integers"),
        ({"target": torch.zeros(2, 2, dtype=torch.int64)}, ValueError, r"target must have shape \[4\]"),
        ({"target": torch.zeros(4, dtype=torch.int64, device="meta")}, ValueError, "target must be on"),
        ({"teacher_nll": None}, TypeError, "teacher_nll must be a tensor"),
        ({"teacher_nll": torch.zeros(4, 1)}, ValueError, "teacher_nll must have shape"),
        ({"groups": torch.zeros(4)}, TypeError, "groups must hold integers"),
        ({"bias": torch.zeros(1, 301)}, ValueError, r"bias must have shape \[301\]"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing must be between 0 and 1"),
        ({"smoothing": "uniform"}, ValueError, "smoothing must be one of"),
        ({"reduction": "average"}, ValueError, "reduction must be one of"),
        ({"margin": math.nan}, ValueError, "margin must be finite"),
    ],
)
def test_a_bad_argument_is_named(change, error, message):
    hidden, weight, _, target = (x.cpu() for x in problem(torch.float32, (4,)))
    good = {"hidden": hidden, "fluency_hidden": hidden, "weight": weight, "target": target}
    with pytest.raises(error, match=message):
        cfe.cfe_loss(**good | {"teacher_nll": torch.zeros(4)} | change)
