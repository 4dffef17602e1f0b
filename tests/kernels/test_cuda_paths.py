"""The paths of the CUDA back end that the op tests' small shapes do not reach."""

import contextlib
import ctypes
import types

import pytest
import torch
import torch.nn.functional as F

import cfe_core as cfe
from cfe_core.ops.dropout import dropout
from cfe_kernels import portable
from tests import oracle
from tests.ops import test_attention, test_loss, test_norm
from tests.oracle import DEVICE, INTERPRETED, KERNELS, assert_accurate, randint, randn

if KERNELS.__name__ != "cfe_kernels.cuda":
    pytest.skip("test_cuda.py runs it on the CUDA back end", allow_module_level=True)

from cfe_kernels.cuda.launch import launch, native

emulated = pytest.mark.skipif(not INTERPRETED, reason="looks inside the emulator")


@pytest.mark.parametrize("vocabulary", [3, 2048, 32768, 32771, 58101])
def test_a_vocabulary_within_a_blocks_registers_and_past_them(vocabulary):
    hidden, weight, bias, _ = test_loss.problem(torch.float32, (7,), 8, vocabulary)
    last = vocabulary - 1
    target = torch.tensor([0, last, -100, last - 1, max(last - 5, 0), last // 2, 1], device=DEVICE)
    bias[max(last - 7, 0)] += 12  # the highest logit comes late
    options = {"label_smoothing": 0.1, "reduction": "none"}
    assert_accurate(
        lambda h, w, b: cfe.linear_cross_entropy(h, w, target, bias=b, **options),
        lambda h, w, b: oracle.cross_entropy(F.linear(h, w, b), target, **options),
        [hidden, weight, bias],
    )
    assert_accurate(
        lambda z: cfe.cross_entropy(z, target, **options),
        lambda z: oracle.cross_entropy(z, target, **options),
        [F.linear(hidden, weight, bias)],
    )


def shifted(x):
    """The same values, starting between two 16-byte boundaries."""
    return F.pad(x.flatten(), (1, 0))[1:].view_as(x)


def test_tensors_that_start_off_a_16_byte_boundary():
    target = randint(64, 5)
    assert_accurate(
        lambda z: cfe.cross_entropy(shifted(z), target),
        lambda z: oracle.cross_entropy(z, target),
        [randn(5, 64)],
    )
    inputs = test_norm.problem(torch.float32, 3, 7, 64)
    assert_accurate(lambda *x: test_norm.ours(*map(shifted, x)), test_norm.plain, inputs)
    ours, plain, inputs = test_attention.problem([(5, 9)])
    assert_accurate(lambda *x: ours(*map(shifted, x)), plain, inputs)


@pytest.mark.parametrize("width", [511, 512, 1024, native.WIDEST_NORM, native.WIDEST_NORM + 1])
def test_the_norm_up_to_the_widest_block_and_past_it(width):
    x, residual, weight, bias, constant = inputs = test_norm.problem(torch.float32, 9, 21, width)
    dropped = test_norm.seeded(lambda *x: test_norm.ours(*x, dropout_p=0.25))
    kept = dropped(x * 0 + 1, residual * 0, weight, bias, constant * 0 + 1)[1] != 0
    assert_accurate(dropped, lambda *x: test_norm.plain(*x, noise=kept.double() / 0.75), inputs)


def test_an_activation_of_several_blocks_of_columns():
    x, d_out = randn(70, 2, 1027).unbind(1)
    d_x, d_bias = KERNELS.activate_backward(d_out.contiguous(), x.contiguous(), "relu", 0.0, None)
    torch.testing.assert_close((d_x, d_bias), (d_out * (x > 0), (d_out * (x > 0)).sum(0)))


def test_no_two_columns_share_their_dropout():
    kept = dropout(torch.ones(64, 1024, device=DEVICE), 0.5) != 0
    assert len(kept.unique(dim=1).T) == 1024


def test_the_generator_gives_philoxs_published_answer():
    words = 0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8  # for a counter and a key of zeros
    draws = [word >> shift & 0xFFFF for word in words for shift in (0, 16)]
    ones, seed = torch.ones(1, 256, device=DEVICE), torch.zeros((), dtype=torch.int64, device=DEVICE)
    for column, draw in zip([0, 1, 2, 3, 128, 129, 130, 131], draws, strict=True):
        kept = [
            bool(KERNELS.activate(ones, "identity", x / 2**16, seed)[0, column]) for x in (draw, draw + 1)
        ]
        assert kept == [True, False]


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize(("queries", "causal"), [(75, False), (75, True), (50, True)])
def test_attention_dropout_is_the_same_both_ways_in_every_tile(head_dim, queries, causal):
    ours, plain, (q, k, _) = test_attention.problem(
        [(queries, 61)], heads=2, kv_heads=1, head_dim=head_dim, spare=0
    )
    v = torch.eye(61, head_dim, device=DEVICE)[:, None]  # the output is the weights
    dropped = test_norm.seeded(lambda *x: ours(*x, dropout_p=0.25, causal=causal))
    kept = dropped(q, k, v) != 0
    assert (kept.sum() / plain(q, k, v, causal=causal).ne(0).sum()).item() == pytest.approx(0.75, abs=0.032)
    torch.testing.assert_close(
        oracle.differentiate(dropped, [q, k, v]),
        oracle.differentiate(
            lambda q, k, w: (plain(q, k, v, causal=causal) * kept / 0.75)[..., :61] @ w[:, 0], [q, k, v]
        ),
    )


@pytest.mark.parametrize("causal", [False, True])
def test_a_segment_of_many_tiles_is_as_accurate_as_a_sentence(causal):
    ours, plain, inputs = test_attention.problem([(500, 500), (9, 9)], heads=1, kv_heads=1, head_dim=64)
    assert_accurate(lambda *x: ours(*x, causal=causal), lambda *x: plain(*x, causal=causal), inputs)


def test_more_segments_than_the_later_axes_of_a_grid_hold():
    ours, _, (q, k, v) = test_attention.problem([(0, 0)] * 66_000 + [(3, 3)], heads=1, kv_heads=1, spare=0)
    torch.testing.assert_close(ours(q, k, v), oracle.attention(q, k, v, [0, 3], [0, 3]))


def test_float32_rows_past_two_billion_elements_are_read_in_place():
    ours, _, inputs = test_attention.problem([(1, 1), (1, 0), (1, 2)], heads=1, kv_heads=1, spare=0)
    spread = torch.empty(2**31 + 16, device=DEVICE)  # hardly touched
    q = spread.as_strided(inputs[0].shape, (2**30, 16, 1)).copy_(inputs[0])
    assert torch.equal(ours(q, *inputs[1:]), ours(*inputs))


def test_a_head_that_no_tile_holds_is_refused():
    ours, _, inputs = test_attention.problem([(1, 1)], head_dim=257)
    with pytest.raises(ValueError, match="head_dim of up to 256; got 257"):
        ours(*inputs)


def activate(like, **change):
    x = torch.ones(1, 4, device=DEVICE)
    fields = {"x": x, "d_out": None, "out": x, "partial_sums": None, "dropout": (None, 0, 1.0)}
    launch(
        "activate",
        like,
        **fields | {"kind": native.Activation.relu, "blocks": 1, "rows": 1, "width": 4} | change,
    )


def test_a_launch_that_cannot_work_raises():
    with pytest.raises(RuntimeError, match="a CUDA kernel failed to launch: invalid"):
        activate(randn(1), blocks=70_000)
    with pytest.raises(TypeError, match="wrong type"):
        activate(randn(1), partial_sums=randn(1, 4).half())
    with pytest.raises(ValueError, match="needs tensors on a GPU; got one on meta"):
        activate(torch.empty(1, device="meta"))


@emulated
def test_a_launch_goes_to_the_current_stream_of_its_tensors_device(monkeypatch):
    like, log = types.SimpleNamespace(device=torch.device("cpu", 1), is_cuda=True), []
    last_stream = ctypes.CDLL(native.__file__).stream_of_last_launch

    @contextlib.contextmanager
    def device_of(tensor):
        log.append((tensor.device.index, last_stream()))
        yield
        log.append((tensor.device.index, last_stream()))

    activate(randn(1))
    monkeypatch.setattr(torch.cuda, "device_of", device_of)
    monkeypatch.setattr(
        torch.cuda, "current_stream", lambda x: types.SimpleNamespace(cuda_stream=40 + x.index)
    )
    activate(like)
    assert log == [(1, 0), (1, 41)]


def test_it_exports_the_primitives_of_the_other_back_ends_and_can_be_replayed():
    assert KERNELS.__all__ == portable.__all__
    assert KERNELS.has_static_layout()
