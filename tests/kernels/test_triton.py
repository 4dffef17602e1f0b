"""The Triton kernels without a GPU: their logic in the interpreter, and their code from the real compiler."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.interpreter import narrow, widen

ROOT = Path(__file__).parents[2]
SHARED_MEMORY = {80: 101_376, 90: 232_448}  # sm_80's tiles also serve sm_86 and sm_89, which have the least
each_card = pytest.mark.parametrize("architecture", SHARED_MEMORY)


def python(*arguments, **environment):
    """Triton decides between interpreter and compiler at import, so each needs a process."""
    environment |= {"CFE_BACKEND": "triton", "CFE_TEST_DEVICE": "cpu", "PYTHONPATH": str(ROOT / "kernels")}
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stdout[-5000:] + result.stderr[-5000:]
    return result.stdout


def test_the_mended_bfloat16_rounds_as_torch_does():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 3.4e38, 1e-40, 0.0, torch.inf, torch.nan])
    values = torch.cat([torch.randn(10_000) * 10 ** torch.randn(10_000), ties])
    ours = torch.from_numpy(widen(narrow(values.numpy())).data)
    torch.testing.assert_close(ours, values.bfloat16().float(), rtol=0, atol=0, equal_nan=True)


def test_the_op_tests_pass_in_the_interpreter():
    python("-m", "pytest", "-q", "tests/ops", "tests/kernels/test_flash.py", TRITON_INTERPRET="1")


def test_patched_models_equal_stock_in_the_interpreter():
    chosen = "(equal_stock and groups) or same_dropout or fused_kernels or (autocast and marian)"
    python("-m", "pytest", "-q", "tests/hf", "-k", chosen, TRITON_INTERPRET="1")


def test_the_trainers_step_is_right_in_the_interpreter():
    chosen = "(replayed_steps or merged_batch) and marian"
    python("-m", "pytest", "-q", "tests/train", "-k", chosen, TRITON_INTERPRET="1")


@functools.cache
def compiled(architecture):
    lines = python("-m", "tests.kernels.compile_for", str(architecture), TRITON_INTERPRET="0").splitlines()
    return [json.loads(line) for line in lines]


def uses(kernel, start):
    return any(instruction.startswith(start) for instruction in kernel["instructions"])


@each_card
def test_every_kernel_fits_and_none_spills(architecture):
    kernels = compiled(architecture)
    names = {"_target_logits", "_product", "_finish", "_softmax_rows", "_forward", "_backward", "_activate"}
    names |= {"_layout", "_attend", "_attend_backward", "_fill"}
    assert {kernel["kernel"] for kernel in kernels} == names
    for kernel in kernels:
        assert kernel["shared"] <= SHARED_MEMORY[architecture], kernel
        assert kernel["spilled"] == 0, kernel


@each_card
def test_products_are_pipelined_on_tensor_cores_two_tiles_to_a_multiprocessor(architecture):
    for kernel in filter(lambda kernel: kernel["kernel"] == "_product", compiled(architecture)):
        assert uses(kernel, "wgmma.mma_async" if architecture == 90 else "mma.sync"), kernel
        assert uses(kernel, "cp.async.cg"), kernel
        assert 2 * kernel["threads"] * kernel["registers"] <= 65_536, kernel
        assert 2 * kernel["shared"] <= SHARED_MEMORY[architecture], kernel


@each_card
def test_attention_multiplies_16_bit_types_on_tensor_cores_and_float32_exactly(architecture):
    for kernel in filter(lambda kernel: kernel["kernel"].startswith("_attend"), compiled(architecture)):
        assert uses(kernel, ("mma.sync", "wgmma.mma_async")) != ("float32" in kernel["case"]), kernel
        if kernel["case"] == "base attention":
            assert 3 * kernel["threads"] * kernel["registers"] <= 65_536, kernel


@each_card
def test_rows_move_16_bytes_at_a_time_whatever_the_vocabulary_and_without_atomics(architecture):
    for kernel in compiled(architecture):
        assert not uses(kernel, ("atom.", "red.")), kernel
        if kernel["kernel"] in ("_layout", "_fill"):
            continue  # they move next to nothing
        assert uses(kernel, "ld.global.v4") or uses(kernel, "cp.async.cg"), kernel
        only_reads = kernel["kernel"] == "_target_logits" or kernel["case"] == "logits"
        assert only_reads or uses(kernel, "st.global.v4"), kernel


@each_card
def test_other_token_counts_compile_nothing_new(architecture):
    assert not any(kernel["recompiled"] for kernel in compiled(architecture))


def test_every_launch_is_made_on_the_device_of_its_tensors():
    assert all(kernel["guarded"] for kernel in compiled(80))
