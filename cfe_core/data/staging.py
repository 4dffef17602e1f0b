"""Writing a folder so that it appears whole or not at all."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `folder` if the block ends well, and vanishes if it does not."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    # Beside its destination, since a rename is atomic only within one file system.
    scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        for file in filter(Path.is_file, new.rglob("*")):
            with file.open("r+b") as handle:
                os.fsync(handle.fileno())
        if folder.exists():
            folder.rename(old)
        new.rename(folder)
    finally:
        if old.exists() and not folder.exists():  # interrupted between the two renames
            old.rename(folder)
        shutil.rmtree(scratch)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes from working on `folder`. The lock ends with its process, however that ends."""
    folder = folder.resolve()
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another process is working on {folder}: wait for it, or end it") from None
    try:
        yield
    finally:
        lock.release()


def recover(folder: Path) -> None:
    """Clear up after a `staged` block whose process was killed, putting back a folder that it had moved."""
    folder = folder.resolve()
    for scratch in folder.parent.glob(f".{glob.escape(folder.name)}.partial-*"):
        if (scratch / "old").exists() and not folder.exists():
            (scratch / "old").rename(folder)
        shutil.rmtree(scratch)
