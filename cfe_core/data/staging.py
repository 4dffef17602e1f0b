"""Writing a folder so that it appears whole or not at all, and stays so after a crash or a power cut."""

import ctypes
import errno
import glob
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2  # Linux's


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `folder` if the block ends well, and vanishes if it does not.

    A symbolic link stays, and what it points to is replaced.
    """
    folder = folder.resolve()
    if os.path.ismount(folder) or folder == Path.cwd():
        kind = "a mount point" if os.path.ismount(folder) else "the current folder"
        raise ValueError(f"{folder} is {kind}, which cannot be replaced: name a folder inside it")
    with _beside(folder):
        # A rename is atomic only within one file system.
        scratch = Path(tempfile.mkdtemp(prefix=f".{folder.name}.partial-", dir=folder.parent))
    new = scratch / "new"
    try:
        with writing(folder):
            new.mkdir()
            yield new
            for entry in (*(x for x in new.rglob("*") if not x.is_symlink()), new):
                if entry.suffix == ".safetensors":  # which that library lets nobody else read
                    with suppress(OSError):  # some file systems have no modes
                        entry.chmod(new.stat().st_mode & 0o666)
                sync(entry)
            if not folder.exists():
                new.rename(folder)
            elif not _exchange(new, folder):
                folder.rename(scratch / "old")
                new.rename(folder)
            sync(folder.parent)  # before the former contents go
    finally:
        _clear(scratch, folder)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Keeps other processes from working on `folder`, and first recovers it from any that was killed.

    The lock is a hidden file beside the folder. It ends with its process, however that ends and whatever
    children that has forked, so a file that a kill leaves behind stops nobody.
    """
    folder = folder.resolve()
    file, made = _lock_file(folder), [x for x in folder.parents if not x.exists()]
    with _beside(folder):
        lock = _acquire(folder)
    try:
        # Whoever may write here may take it after a kill, whatever our umask, or put a link in its place.
        with suppress(OSError, NotImplementedError):
            file.chmod(folder.parent.stat().st_mode & 0o666, follow_symlinks=False)
        check_unlocked(folder.parent)  # which may be about to be replaced
        recover(folder)
        yield
    finally:
        with suppress(OSError):
            file.unlink()  # while it is held: later it could be another process's lock
        lock.release()
        with suppress(OSError):  # they are empty only if the work was refused
            for parent in made:
                parent.rmdir()


def check_unlocked(folder: Path) -> None:
    """Refuses a folder that is being worked on."""
    if _lock_file(folder).exists():
        with suppress(OSError):  # a kill may have left the file where we cannot write
            _acquire(folder).release()


def recover(folder: Path) -> None:
    """Clear up after a `staged` block whose process was killed. No other may be at work on `folder`."""
    folder = folder.resolve()
    for scratch in folder.parent.glob(f".{glob.escape(folder.name)}.partial-*"):
        try:
            _clear(scratch, folder)
        except PermissionError as error:
            advice = "a killed job left this, and only its owner can clear it: have them run it again"
            raise PermissionError(error.errno, advice, str(scratch)) from error


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Makes a full disk an `OSError` that names `path`, whichever library met it."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers raise classes of their own, in Rust's words; numpy gives no number.
        rust = re.search(r"\(os error (\d+)\)", str(error))
        number = int(rust[1]) if rust else getattr(error, "errno", None)
        if isinstance(error, OSError) and re.search(r"\d+ requested and \d+ written", str(error)):
            number = errno.ENOSPC
        if number not in _FULL:
            raise
        advice = "free some room, and run the same command again"
        raise OSError(number, f"{os.strerror(number)}: {advice}", str(path)) from error


def sync(path: Path) -> None:
    """Waits until the disk has a file's contents, or a folder's list of names."""
    if path.is_file():
        with path.open("r+b") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot sync a folder
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _lock_file(folder: Path) -> Path:
    return folder.parent / f".{folder.name}.lock"


def _acquire(folder: Path) -> BaseFileLock:
    lock = FileLock(_lock_file(folder))
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise ValueError(f"another process is working on {folder}: wait for it, or end it") from None
    return lock


@contextmanager
def _beside(folder: Path) -> Iterator[None]:
    """For making a hidden entry in the folder's parent, whose name would mean nothing in an error."""
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        cause = "not a folder" if isinstance(error, FileExistsError) else error.strerror
        reason = f"{cause}: writing {folder.name} needs a writable folder around it"
        raise OSError(error.errno, reason, str(folder.parent)) from error


def _exchange(one: Path, other: Path) -> bool:
    """Swaps two folders in one step, so that no reader finds neither. Only Linux can, and not on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return rename is not None and not rename(_AT_FDCWD, bytes(one), _AT_FDCWD, bytes(other), _RENAME_EXCHANGE)


def _clear(scratch: Path, folder: Path) -> None:
    """Puts back a folder that was moved and not replaced. Half of one must never be taken for that."""
    if (old := scratch / "old").exists():
        old.rename(scratch / "replaced" if folder.exists() else folder)
    # NFS keeps a file that a reader has open. The next `recover` removes it.
    shutil.rmtree(scratch, ignore_errors=True)
