"""Tests the kernels on this machine's GPU, then runs the headline benchmarks, in under eight minutes.

It needs no network and no install, goes on past a failure, and prints one table last.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
# The tests mostly wait for the compiler, so they run side by side.
TESTS = {
    "loss": ["tests/ops/test_loss.py", "-k", "not any_shape"],
    "shapes": ["tests/ops/test_loss.py", "-k", "any_shape"],
    "faults": ["tests/ops/test_loss_faults.py"],
    "norm": ["tests/ops/test_norm.py", "tests/ops/test_ones.py", "tests/ops/test_activation.py"],
    "attention": ["tests/ops/test_attention.py", "-k", "not head_size and not segments"],
    "segments": ["tests/ops/test_attention.py", "-k", "segments"],
    "heads": ["tests/ops/test_attention.py", "-k", "head_size"],
    "compiler": ["tests/ops/test_registration.py"],
    "graphs": ["tests/train/test_graphs.py"],
    "models": ["tests/hf/test_patch.py"],
    "causal": ["tests/hf/test_causal.py", "tests/train/test_causal_runs.py"],
    "self-check": ["tests/test_selfcheck.py", "-k", "each_check"],
    "trainer": ["tests/train/test_step.py", "tests/train/test_train.py"],
}
# On the CUDA back end, whatever the card would choose. Nothing compiles, so three processes are enough.
CUDA_TESTS = {
    "cuda-ops": ["tests/ops"],
    "cuda-paths": ["tests/kernels/test_cuda_paths.py", "tests/kernels/test_efficient.py"],
    "cuda-models": ["tests/hf/test_patch.py", "tests/train/test_step.py", "tests/train/test_graphs.py"],
}
TESTS |= CUDA_TESTS
ATTENTION = "(3584 and graph) or causal-3584 or (causal-16384-8x8x64 and graph)"
# The assembly is last because it is one long case, of which an interruption leaves nothing.
BENCHMARKS = {
    "step-speed": ["bench/test_step.py", "--no-compile"],
    "attention-speed": ["bench/test_attention.py", "-k", ATTENTION, "--without=autotuned"],
    "loss-speed": ["bench/test_loss.py", "-k", "cfe_loss or workspace"],
    "head-speed": ["bench/test_loss.py", "-k", "4096x512x or 4096x4096x", "--no-compile"],
    "assembly": ["bench/test_step.py", "-k", "random", "--without=whole"],
}
# These take minutes, so they run only when they are asked for.
ON_REQUEST = {
    "roofline": ["bench/test_roofline.py", "-k", "measurement"],
    "e3-speed": ["bench/test_e3.py"],
    "train-speed": ["bench/test_train.py"],
    "attention-all": ["bench/test_attention.py", "--without=autotuned"],
    "attention-flex": ["bench/test_attention.py", "-k", "3584"],
    "assembly-unpadded": ["bench/test_step.py", "-k", "padding", "--without=whole"],
    "assembly-whole": ["bench/test_step.py", "-k", "random"],
}
ALL_SECONDS, GRACE_SECONDS = 465, 5
# Seconds, in a whole run. Any other part, and one that is asked for, may take all that are left.
SHARES = {"step-speed": 90, "attention-speed": 100, "loss-speed": 120, "head-speed": 60}
SHARES |= dict.fromkeys(TESTS, 160)
SIDE_BY_SIDE_BYTES = 32 << 30  # a few tests take gigabytes, so on a smaller card they take turns
TABLE_MARK = "Medians, and each over ours."


class Job:
    def __init__(self, arguments: list[str], seconds: float, device: str, **variables: str) -> None:
        path = os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", ".peers"))
        # A script's background job ignores SIGINT, and so would its children.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        self._output = tempfile.TemporaryFile("w+", encoding="utf-8")  # noqa: SIM115
        self._deadline = time.monotonic() + seconds
        self._process = subprocess.Popen(
            [sys.executable, "-m", "pytest", "-q", "--tb=short", "--disable-warnings", *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path, "CFE_TEST_DEVICE": device, "PYTHONUTF8": "1"} | variables,
            stdout=self._output,
            stderr=subprocess.STDOUT,
        )

    def finish(self) -> tuple[str, str]:
        """The verdict and the output. Interrupted at its deadline, pytest still reports what it has."""
        late = False
        left = max(self._deadline - time.monotonic(), 0)
        for stop, patience in ((signal.SIGINT, left), (signal.SIGKILL, GRACE_SECONDS)):
            try:
                self._process.wait(patience)
            except subprocess.TimeoutExpired:
                late = True
                self._process.send_signal(stop)
        verdict = "FAILED" if self._process.wait() else "ok"
        with self._output as output:
            output.seek(0)
            return "OUT OF TIME" if late else verdict, output.read()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True, help="the folder for the full results")
    parser.add_argument(
        "--part", action="append", choices=[*TESTS, *BENCHMARKS, *ON_REQUEST], help="only this; may repeat"
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="at tiny sizes, on the CPU if there is no GPU"
    )
    options = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and not options.rehearse:
        parser.error("torch sees no GPU")
    parts, out = options.part or [*TESTS, *BENCHMARKS], options.out.resolve()
    results: dict[str, tuple[str, str]] = {}
    if not options.part:
        # Where the card chooses the CUDA back end, the other parts test it already.
        repeats = (
            ["cuda-ops", "cuda-models"]
            if device == "cuda" and torch.cuda.get_device_capability() < (8, 0)
            else []
        )
        if not (device == "cuda" and os.environ.get("CFE_CUDA_MODULE")):
            results["cuda-paths"], repeats = ("NOT BUILT", ""), list(CUDA_TESTS)
        parts = [name for name in parts if name not in repeats]
    out.mkdir(parents=True, exist_ok=True)

    deadline, shares = time.monotonic() + ALL_SECONDS, {} if options.part else SHARES
    crowded = device == "cuda" and torch.cuda.get_device_properties().total_memory < SIDE_BY_SIDE_BYTES

    def seconds_for(name: str, kept_back: float = 0) -> float:
        return min(shares.get(name, ALL_SECONDS), deadline - kept_back - time.monotonic())

    def start(name: str) -> Job:
        backend = {"CFE_BACKEND": "cuda"} if name in CUDA_TESTS else {}
        seconds = seconds_for(name, kept_back=shares.get("step-speed", 0))
        return Job(TESTS[name], seconds, device, OMP_NUM_THREADS="1", **backend)

    jobs = ((name, start(name)) for name in parts if name in TESTS)
    results |= {name: job.finish() for name, job in (jobs if crowded else list(jobs))}
    for name in (name for name in parts if name not in TESTS):
        arguments = (BENCHMARKS | ON_REQUEST)[name]
        arguments = [*arguments, "--full", "--benchmark-quiet", f"--results={out / name}.json"]
        arguments += ["--tiny", "--no-compile"] * options.rehearse
        if (seconds := seconds_for(name)) > 0:
            results[name] = Job(arguments, seconds, device).finish()
        else:
            results[name] = "OUT OF TIME", ""

    log = "".join(f"==== {name}: {verdict}\n{output}\n" for name, (verdict, output) in results.items())
    (out / "gpu-check.log").write_text(log, encoding="utf-8")
    print(torch.cuda.get_device_name() if device == "cuda" else "no GPU: a rehearsal", end="")
    for _, output in results.values():
        print(output.partition(TABLE_MARK)[2], end="")
    print()
    for name, (verdict, output) in results.items():
        lines = output.partition(TABLE_MARK)[0].splitlines()
        failures = [line[:160] for line in lines if line.startswith(("FAILED", "ERROR"))]
        counts = next((line for line in reversed(lines) if " in " in line and line[:1].isdigit()), "")
        print(f"{name:<19}{verdict:<13}{counts}", *failures[:3], sep="\n    ")
    return int(any(verdict != "ok" for verdict, _ in results.values()))


if __name__ == "__main__":
    sys.exit(main())
