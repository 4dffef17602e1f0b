"""The CUDA kernels' logic without a GPU: the real launchers, bindings and .cu files, built for the CPU."""

import subprocess
import sys

import pytest

from tests.kernels.toolchain import needs

pytest.importorskip("nanobind")

from tests.kernels.emulated_build import COMPILER, CSRC, ROOT, build, environment

# These start processes or torch's compiler, and launch nothing that the others do not.
NO_NEW_LAUNCHES = "not compile and not importing and not opcheck"
# The sanitizer is slow to set up gigabytes, and the order of warps has no bearing on an offset.
NO_FAR_OFFSETS = "not billion and not 32_bit"


def run(order, *arguments, replaced=()):
    needs(COMPILER)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--capture=sys", *arguments],
        cwd=ROOT,
        env=environment(build(replaced), order),
        capture_output=True,
        text=True,
        check=False,
    )
    return result.returncode, result.stdout[-5000:] + result.stderr[:5000]


@pytest.mark.parametrize(
    ("order", "chosen"),
    [("ascending", "not importing"), ("descending", f"{NO_NEW_LAUNCHES} and {NO_FAR_OFFSETS}")],
)
def test_the_op_tests_pass_under_the_sanitizers(order, chosen):
    own = "tests/kernels/test_cuda_paths.py", "tests/kernels/test_efficient.py"
    failed, output = run(order, "tests/ops", *own, "-k", chosen)
    assert not failed, output


def test_patched_models_equal_stock_and_train_with_its_losses():
    models = "(equal_stock and groups) or same_dropout or fused_kernels or (autocast and marian)"
    files = "tests/hf/test_patch.py", "tests/train/test_step.py", "tests/train/test_graphs.py"
    files += ("tests/kernels/test_cuda_step.py",)
    failed, output = run(
        "ascending", *files, "-k", f"{models} or merged_batch or replayed_steps or cuda_step"
    )
    assert not failed, output


@pytest.mark.parametrize(
    ("file", "right", "wrong", "order", "symptom"),
    [
        # A warp that runs ahead overwrites the queries that a slower one has yet to read.
        (
            "attention.cu",
            "T::kSize));\n        }\n        __syncthreads();",
            "T::kSize));\n        }",
            "descending",
            "AssertionError",
        ),
        ("loss.cu", "if (row >= job.rows) return;", "", "ascending", "heap-buffer-overflow"),
        ("loss.cu", "are_packed(job.logits, job.bias, job.out) ?", "true ?", "ascending", "misaligned"),
    ],
    ids=["missing barrier", "overrun", "misaligned access"],
)
def test_the_emulator_catches_a_planted_fault(tmp_path, file, right, wrong, order, symptom):
    source = (CSRC / file).read_text(encoding="utf-8")
    assert source.count(right) == 1
    (tmp_path / file).write_text(source.replace(right, wrong), encoding="utf-8")
    chosen = "vocabulary" if file == "loss.cu" else "dropout"
    failed, output = run(
        order, "-x", "tests/kernels/test_cuda_paths.py", "-k", chosen, replaced=[tmp_path / file]
    )
    assert failed and symptom in output, output
