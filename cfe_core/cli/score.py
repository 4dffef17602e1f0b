import os
from typing import Annotated

from typer import Option

from cfe_core.cli.options import Data, DeviceMap, Precision


def score(
    data: Data,
    teacher: Annotated[str, Option(help="A causal language model: a hub name or a folder.")],
    dtype: Annotated[Precision | None, Option(show_default="the fastest that is safe on the device")] = None,
    device_map: DeviceMap = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace another teacher's scores.")] = False,
) -> None:
    """Add a language model's NLL for each target token, which CFE trains against.

    Run again, it goes on where it was stopped. Under torchrun, the ranks share the work.
    """
    from cfe_core.data.store import Store
    from cfe_core.teacher.scoring import assist, score

    store, precision = Store.open(data, with_scores=False), dtype.dtype if dtype else None
    # A scheduler may set RANK for a process that is on its own.
    if int(os.environ.get("WORLD_SIZE", "1")) > 1 and int(os.environ.get("RANK", "0")) > 0:
        assist(store, teacher, dtype=precision, device_map=device_map, overwrite=overwrite)
    else:
        print(score(store, teacher, dtype=precision, device_map=device_map, overwrite=overwrite))
