from typing import Annotated

import typer


def info(
    check: Annotated[
        bool, typer.Option("--check", help="Also test every kernel on this device against float64.")
    ] = False,
) -> None:
    """Show the device, the back end that runs on it and why, and the versions in use."""
    from importlib import metadata

    import cfe_kernels
    from cfe_core import selfcheck
    from cfe_core.devices import default_device, describe, dtype_name, fastest_dtype, largest_batch
    from cfe_kernels import cards, compiled

    device = default_device()
    choice = cfe_kernels.choose(device)
    rows = {
        "device": f"{device} ({describe(device)})",
        "back end": f"{choice.name}, since {choice.reason}",
        "precision": dtype_name(fastest_dtype(device)),
    }
    if device.type == "cuda":
        card = cards.profile(device)
        rows["profile"] = (
            f"the {card.name}'s: {card.workspace >> 20:,} MiB for logits, "
            f"and room for base-cfe batches of about {largest_batch(card):,} tokens"
        )
    rows["CUDA kernels"] = compiled.describe()
    for package in ("cfe-core", "torch", "triton", "transformers"):
        rows[package] = next(
            (found.version for found in metadata.distributions(name=package)), "not installed"
        )
    for name, value in rows.items():
        print(f"{name:<14}{value}")
    if check:
        print()
        failures = 0
        for result in selfcheck.run(device):
            print(result, flush=True)
            failures += not result.passed
        if failures:
            raise ValueError(
                f"{failures} of {len(selfcheck.CHECKS)} checks failed on the {choice.name} back end"
            )
