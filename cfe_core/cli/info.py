"""`cfe info`."""

from importlib import metadata

import cfe_kernels
from cfe_core.devices import default_device, describe, fastest_dtype


def info() -> None:
    """Show the device, the back end that runs on it and why, and the versions in use."""
    device = default_device()
    choice = cfe_kernels.choose(device)
    rows = {
        "device": f"{device} ({describe(device)})",
        "back end": f"{choice.name}, since {choice.reason}",
        "precision": str(fastest_dtype(device)).removeprefix("torch."),
    }
    for package in ("cfe-core", "torch", "triton", "transformers"):
        rows[package] = next(
            (found.version for found in metadata.distributions(name=package)), "not installed"
        )
    for name, value in rows.items():
        print(f"{name:<14}{value}")
