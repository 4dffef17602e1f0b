"""Builds the real bindings and the unchanged .cu files for the CPU, against the stand-ins in emulator/."""

import fcntl
import hashlib
import os
import subprocess
import sysconfig
from pathlib import Path

import nanobind

ROOT = Path(__file__).parents[2]
CSRC, EMULATOR, BUILD = ROOT / "kernels/csrc", Path(__file__).with_name("emulator"), ROOT / "build/emulator"
NANOBIND = Path(nanobind.include_dir()).parent
COMPILER = "g++"
INCLUDES = EMULATOR, NANOBIND / "include", NANOBIND / "ext/robin_map/include", sysconfig.get_path("include")
COMMON = ["-std=c++17", "-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing", *(f"-I{x}" for x in INCLUDES)]
# Fused multiply-adds, as on a GPU. A misaligned 16-byte access, which a GPU refuses, ends the process.
KERNEL = ["-O2", "-g1", "-march=native", "-ffp-contract=fast", "-Wall", "-Werror", "-Wno-unknown-pragmas"]
KERNEL += ["-fsanitize=address,alignment,bounds", "-fno-sanitize-recover=all", "--param=asan-stack=0"]


def made(name, arguments, inputs):
    """The compiler's output, kept under the hash of all that goes into it. Workers wait for each other."""
    key = repr((arguments, nanobind.__version__)).encode() + b"".join(x.read_bytes() for x in inputs)
    output = BUILD / f"{hashlib.sha256(key).hexdigest()[:16]}-{name}"
    BUILD.mkdir(parents=True, exist_ok=True)
    with output.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not output.exists():
            subprocess.run([COMPILER, *arguments, "-o", output.with_suffix(".part")], check=True)
            output.with_suffix(".part").rename(output)
    return output


def build(replaced=()):
    """The module's file. `replaced` are .cu files to take in place of those with their names."""
    headers = sorted([*CSRC.glob("*.h"), *CSRC.glob("*.cuh"), *EMULATOR.glob("*.h")])
    kernels = {x.name: x for x in [*sorted(CSRC.glob("*.cu")), *replaced]}
    sources = {
        NANOBIND / "src/nb_combined.cpp": ["-O0"],
        ROOT / "bindings/module.cpp": ["-O0"],
        EMULATOR / "scheduler.cpp": ["-O2", "-fcf-protection=none"],
    } | dict.fromkeys(kernels.values(), KERNEL)
    objects = [
        made(
            f"{x.stem}.o",
            [*COMMON, f"-I{CSRC}", *flags, "-x", "c++", "-c", x],
            [x] if x.is_relative_to(NANOBIND) else [x, *headers],
        )
        for x, flags in sources.items()
    ]
    return made("native.so", ["-shared", "-fsanitize=address,undefined", *objects], [])


def environment(module, order="ascending"):
    """For a Python process that runs the CUDA back end on this module. New memory is full of NaN."""
    # Loaded first, the sanitizer also guards torch's allocations. It looks for C++'s exceptions at once.
    libraries = [
        subprocess.check_output([COMPILER, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "CFE_BACKEND": "cuda",
        "CFE_CUDA_MODULE": str(module),
        "CFE_TEST_DEVICE": "cpu",
        "CFE_WARP_ORDER": order,
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0:quarantine_size_mb=16"
        ":malloc_fill_byte=255:max_malloc_fill_size=16777216",
        "PYTHONPATH": str(ROOT / "kernels"),
    }
