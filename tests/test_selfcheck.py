"""`cfe info --check` passes on sound kernels, and fails on each that is not."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from cfe_core import selfcheck
from cfe_core.cli import main
from cfe_kernels import portable
from tests.launches import Launches, counting_triton

ROOT, CPU = Path(__file__).parents[1], torch.device("cpu")
SHORT = [check for check in selfcheck.CHECKS if "long" not in check.name]
LONG = [check for check in selfcheck.CHECKS if check not in SHORT]
MOST_KERNELS = 32  # each takes a second or so to compile, of the minute that users are promised


def command(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit) as stop:
        main(["info", "--check"])
    out, err = capsys.readouterr()
    return stop.value.code, out.partition("\n\n")[2].splitlines(), err


def failures(word):
    checks = [check for check in SHORT if word in check.name]
    return [result for result in selfcheck.run(CPU, checks) if not result.passed]


def python(code, interpret):
    pytest.importorskip("triton")
    environment = {"CFE_BACKEND": "triton", "TRITON_INTERPRET": interpret, "PYTHONPATH": "kernels"}
    arguments = [sys.executable, "-c", f"from tests.test_selfcheck import *; {code}"]
    return subprocess.check_output(arguments, cwd=ROOT, env=os.environ | environment, text=True)


def plant(monkeypatch, name, fault):
    """`fault` gets the sound primitive and its arguments. It spares float64, as a broken back end would."""
    sound = getattr(portable, name)

    def faulty(*arguments, **options):
        tensors = filter(torch.is_tensor, torch.utils._pytree.tree_leaves(arguments))
        if any(x.dtype == torch.float64 for x in tensors):
            return sound(*arguments, **options)
        return fault(sound, *arguments, **options)

    monkeypatch.setattr(portable, name, faulty)


def test_the_command_prints_each_check_with_its_error_and_limit(capsys, monkeypatch):
    code, lines, _ = command(capsys, monkeypatch)
    assert code == 0
    assert len(lines) == len(selfcheck.CHECKS)
    assert all(line.startswith("ok") and "error" in line and "limit" in line for line in lines)


def test_it_goes_on_past_a_kernel_that_raises_and_exits_with_an_error(capsys, monkeypatch):
    plant(monkeypatch, "norm_forward", lambda *_: 1 / 0)
    code, lines, err = command(capsys, monkeypatch)
    assert code == 1
    assert [line.split()[0] for line in lines] == ["FAILED" if "norm" in x else "ok" for x in lines]
    assert len(lines) == len(selfcheck.CHECKS)
    assert sum("ZeroDivisionError" in line for line in lines) == 2
    assert f"2 of {len(lines)} checks failed" in err


# Every primitive that computes something, and a word of the checks that must notice a fault in it.
COMPUTING = {
    "activate": "SiLU",
    "activate_backward": "GELU",
    "attention_backward": "attention",
    "attention_forward": "attention",
    "column_means": "CFE",
    "exp_product": "CFE",
    "norm_backward": "norm",
    "norm_forward": "norm",
    "product": "CFE",
    "scaled": "CFE",
    "softmax_rows": "logits",
    "target_logits": "CFE",
}


def test_no_primitive_is_left_out():
    settings = {"chunk_rows", "has_exp_product", "has_static_layout", "logits_workspace", "on_host"}
    assert set(portable.__all__) == {*COMPUTING, *settings, "attention_layout"}


@pytest.mark.parametrize("name", COMPUTING)
def test_a_fault_in_any_primitive_is_caught(monkeypatch, name):
    def fault(sound, *arguments, **options):
        result = sound(*arguments, **options)
        first = arguments[2] if result is None else result if torch.is_tensor(result) else result[0]
        first += 0.5 if name == "column_means" else 0.1 * first  # those means are close to 0
        return result

    plant(monkeypatch, name, fault)
    caught = failures(COMPUTING[name])
    assert caught
    assert not any(result.problem for result in caught)


@pytest.mark.parametrize(
    ("name", "word", "fault"),
    [
        (
            "attention_backward",
            "attention with",
            lambda f, call, *x: f(call._replace(seed=call.seed + 1), *x),
        ),
        ("attention_forward", "attention with", lambda f, call: f(call._replace(seed=None))),
        ("activate_backward", "GELU", lambda f, *x: f(*x[:-1], x[-1] + 1)),
        ("activate", "dropout", lambda f, x, kind, p, seed: f(x, kind, p / 2, seed)),
        ("norm_backward", "norm with", lambda f, *x: f(*x[:6], x[6].flip(0), *x[7:])),
        ("attention_layout", "offsets", lambda f, offsets, *x: f((offsets[0].clamp(max=5),) * 2, *x)),
        ("softmax_rows", "bad target", lambda f, *x, **options: f(*x, **options).nan_to_num()),
        (
            "norm_forward",
            "norm",
            lambda f, x, *others: f(x.index_fill(0, torch.tensor(0), torch.nan), *others),
        ),
    ],
)
def test_wrong_masks_and_plausible_results_for_bad_values_are_caught(monkeypatch, name, word, fault):
    monkeypatch.setattr("cfe_core.ops.loss.kernel_targets", lambda target, *_: target.clamp(min=-1))
    assert not failures(word)
    plant(monkeypatch, name, fault)
    assert failures(word)


def in_the_interpreter():
    from tests.kernels.interpreter import mend_bfloat16

    mend_bfloat16()
    print(*selfcheck.run(CPU, SHORT), sep="\n")


def test_the_triton_kernels_pass_in_the_interpreter():
    lines = python("in_the_interpreter()", interpret="1").splitlines()
    assert [line for line in lines if line.startswith("ok")] == lines
    assert len(lines) == len(SHORT)


def count_kernels():
    """As the compiler would tell them apart, without compiling any."""
    import triton
    from triton.runtime.jit import JITFunction

    from tests.kernels.compile_for import Driver

    kernels = set()
    triton.runtime.driver.set_active(Driver(80))
    JITFunction._do_compile = lambda self, key, *_: kernels.add((self.__name__, key))
    selfcheck._noise = lambda probe, *_: probe.double()  # nothing has run, so the masks are garbage
    assert not any(result.problem for result in selfcheck.run(CPU))
    print(len(kernels))


def test_few_kernels_are_compiled():
    assert 0 < int(python("count_kernels()", interpret="0")) <= MOST_KERNELS


def test_the_long_checks_reach_flash_attention_on_every_card(monkeypatch):
    pytest.importorskip("triton")
    from cfe_kernels.triton import flash, tiles

    def reached(*_):
        raise RuntimeError("FlashAttention")

    monkeypatch.setattr(flash, "is_available", lambda _: True)
    monkeypatch.setattr(flash, "forward", reached)
    for row in tiles.TILES.values():
        monkeypatch.setattr(tiles, "for_card", lambda _, row=row: row)
        with counting_triton(monkeypatch, Launches()):
            assert [result.problem for result in selfcheck.run(CPU, LONG)] == [
                "RuntimeError: FlashAttention"
            ] * 3
