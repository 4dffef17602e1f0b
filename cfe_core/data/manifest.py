"""A folder's arrays, and the JSON that vouches for them."""

import hashlib
import json
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np


class OtherVersion(ValueError):
    """Not damage: another release can read it."""


def check_version(path: Path, found: object, known: int) -> None:
    if found != known:
        raise OtherVersion(f"{path} has format version {found}, and this cfe-core reads {known}: upgrade it")


def map_array(file: Path, dtype: str, count: int) -> np.ndarray:
    if (size := file.stat().st_size) != (expected := count * np.dtype(dtype).itemsize):
        raise ValueError(f"{file} has {size:,} bytes where {expected:,} are expected: was it copied whole?")
    return np.asarray(np.memmap(file, dtype, mode="r"))  # a plain view: the subclass is slow to slice


def digests(folder: Path) -> dict[str, str]:
    return _digests(folder, [file.name for file in sorted(folder.iterdir()) if file.is_file()])


def check_digests(folder: Path, files: dict[str, str], advice: str) -> None:
    for name, digest in _digests(folder, files).items():
        if digest != files[name]:
            raise ValueError(f"the contents of {folder / name} are not those that were written: {advice}")


def write_json(file: Path, **fields: object) -> None:
    file.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")


def read_json(file: Path, *keys: str) -> list[Any]:
    try:
        fields = json.loads(file.read_bytes())
        return [fields[key] for key in keys]
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is damaged: expected JSON with {', '.join(keys)}") from error


def _digests(folder: Path, names: Collection[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(_digest, (folder / name for name in names)), strict=True))


def _digest(file: Path) -> str:
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, "sha256").hexdigest()
