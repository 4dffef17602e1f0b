"""What a result file says of the machine and the code: nothing that names the machine or its user."""

import datetime
import platform
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import torch

from cfe_core.devices import dtype_name, fastest_dtype

PACKAGES = (
    *("transformers", "triton", "numpy", "tokenizers", "sentencepiece", "sacrebleu", "accelerate", "trl"),
    *("liger-kernel", "cut-cross-entropy", "quack-kernels", "flash-attn", "seqpacker"),
)


def hardware(device: torch.device) -> dict:
    gpu = device.type == "cuda"
    # A virtual machine may name no more than the processor's family.
    processor = f"{torch.cpu.get_capabilities()['cpu_name']} with {torch.backends.cpu.get_cpu_capability()}"
    return {
        "kind": "gpu" if gpu else "cpu",
        "name": torch.cuda.get_device_name(device) if gpu else processor,
        "threads": torch.get_num_threads(),
        "precision": dtype_name(fastest_dtype(device)),
    }


def code() -> dict:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: x.version for name in PACKAGES for x in list(metadata.distributions(name=name))[:1]}
    # Adding one run's results, and writing the docs from them, must not taint the next run.
    changes = _git("status", "--porcelain", "--", ".", ":!bench/results", ":!docs")
    return {
        "date": datetime.date.today().isoformat(),
        "commit": _git("rev-parse", "--short=10", "HEAD"),
        "dirty": None if changes is None else bool(changes),
        "versions": versions,
    }


def _git(*arguments: str) -> str | None:
    """None in a copy of the files without their history."""
    root = Path(__file__).parents[1]
    if not (shutil.which("git") and (root / ".git").exists()):
        return None
    command = ["git", "--no-optional-locks", *arguments]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    return None if done.returncode else done.stdout.strip()
