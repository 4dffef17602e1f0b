"""Results that outlive the process, and hold for as long as what they were made from is the same."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cfe_core.data.manifest import read_json, write_json
from cfe_core.data.staging import recover, staged

_FILE = "result.json"


def remembered(folder: Path, inputs: Callable[[], Any], make: Callable[[], Any]) -> Any:
    """What `make` gives, as it comes back from JSON. It is called only if the `inputs` are not last time's.

    They are asked for again afterwards, since `make` may have fetched a model that they describe.
    """

    def digest() -> str:
        return hashlib.sha256(json.dumps(inputs(), default=str).encode()).hexdigest()

    recover(folder)
    with suppress(FileNotFoundError, ValueError):  # a damaged result is made again
        before, result = read_json(folder / _FILE, "inputs", "result")
        if before == digest():
            return result
    result = make()
    with staged(folder) as new:
        write_json(new / _FILE, inputs=digest(), result=result)
    return read_json(folder / _FILE, "result")[0]
