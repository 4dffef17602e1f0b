"""The wheel, with and without a CUDA compiler, and the machine code in it."""

import fcntl
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.kernels.toolchain import needs

ROOT = Path(__file__).parents[2]
NVCC_12 = os.environ.get("CUDACXX", str(ROOT / ".cuda/bin/nvcc"))  # `make cuda-12` puts it there
SHARED_MEMORY, REGISTERS = 96 << 10, 65_536  # of a multiprocessor of the 1080 Ti
# The kernels that a 1080 Ti trains with, their threads, and how many blocks each is meant to run at once.
FLOAT32 = {
    "target_logits<true>": (128, 8),
    "softmax_rows<true, 16>": (512, 1),
    "norm_forward<true>": (256, 4),
    "norm_backward<true>": (256, 2),
    "activate<true>": (256, 4),
    "attend<64>": (128, 3),
    "attend_backward<64>": (128, 2),
}
ASK = """
import torch, cfe_kernels
torch.cuda.get_device_capability = lambda _: (6, 1)
print(cfe_kernels.__file__, cfe_kernels.choose(torch.device("cuda")).name)
"""


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


def unpacked_wheel(folder, **environment):
    pytest.importorskip("scikit_build_core")
    plain = {
        k: v for k, v in os.environ.items() if k not in ("CUDACXX", "CUDAARCHS", "CUDA_PATH", "CFE_CUDA")
    }
    command = "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, ROOT
    run(sys.executable, *command, env=plain | environment)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder)
    return folder


def back_end_of_a_1080_ti(folder):
    """By the package in this folder. Without `site`, an editable install cannot stand in for it."""
    path = os.pathsep.join([str(folder), *(x for x in sys.path if x.endswith("site-packages"))])
    file, name = run(sys.executable, "-S", "-c", ASK, cwd=folder, env={"PYTHONPATH": path}).split()
    assert Path(file).is_relative_to(folder)
    return name


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The wheel from CUDA 12. It takes most of a minute, so pytest's workers share one."""
    nvcc, folder = needs(NVCC_12), tmp_path_factory.getbasetemp()
    folder = (folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder) / "wheel"
    if "release 12" not in run(nvcc, "--version") and not os.environ.get("CFE_CI"):
        pytest.skip("needs CUDA 12")
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return folder if folder.exists() else unpacked_wheel(folder, CUDACXX=nvcc)


def dump(built, architecture, option):
    """cuobjdump's text for each kernel, by its name."""
    tools, (module,) = Path(needs(NVCC_12)).parent, built.glob("cfe_kernels/_native*")
    path = f"{tools}{os.pathsep}{os.environ['PATH']}"
    text = run("cuobjdump", option, f"-arch=sm_{architecture}", module, env={"PATH": path})
    parts = re.split(r"Function.*namespace\)::([^(]+)\(.*", run("c++filt", input=text))
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def usage(built, architecture):
    return {
        name: {key: int(x) for key, x in re.findall(r"(REG|STACK|SHARED|LOCAL):(\d+)", text)}
        for name, text in dump(built, architecture, "--dump-resource-usage").items()
    }


@pytest.mark.parametrize("architecture", [61, 80, 90])
def test_every_kernel_compiles_and_none_spills(built, architecture):
    kernels = usage(built, architecture)
    assert len(kernels) == 17 and FLOAT32.keys() <= kernels.keys()
    assert {name: x for name, x in kernels.items() if x["STACK"] or x["LOCAL"]} == {}


def test_as_many_blocks_as_the_launchers_count_on_fit_a_1080_ti(built):
    kernels = usage(built, 61)
    for name, (threads, blocks) in FLOAT32.items():
        assert blocks * kernels[name]["SHARED"] <= SHARED_MEMORY, name
        assert blocks * threads * kernels[name]["REG"] <= REGISTERS, name


def test_on_pascal_rows_move_16_bytes_at_a_time_without_atomics_or_slow_types(built):
    code = dump(built, 61, "--dump-sass")
    for name in FLOAT32:
        assert "LDG.E.128" in code[name], name
        assert "STG.E.128" in code[name] or name.startswith("target_logits"), name
        assert "LDS.U.128" in code[name] or not name.startswith("attend"), name
    for name, text in code.items():
        assert not re.search(r"\b(ATOMS?|RED|DFMA|DMUL|DADD|HFMA2|HMUL2)\b", text), name


def test_with_cuda_12_the_wheel_gives_a_1080_ti_the_cuda_back_end(built):
    assert back_end_of_a_1080_ti(built) == "cuda"


def test_without_a_cuda_compiler_the_wheel_builds_and_works(tmp_path):
    # One that is found first and always fails is as good as none.
    (nvcc := tmp_path / "nvcc").write_text("#!/bin/sh\nexit 1\n")
    nvcc.chmod(0o755)
    folder = unpacked_wheel(tmp_path / "wheel", PATH=f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    assert not list(folder.glob("cfe_kernels/_native*"))
    assert back_end_of_a_1080_ti(folder) == "portable"
