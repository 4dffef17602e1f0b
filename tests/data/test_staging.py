"""Folders that appear whole or not at all, and the lock around them."""

import errno
import os
import shutil
import signal
import sys
import tempfile
from multiprocessing import Pipe

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

from cfe_core.data import staging
from cfe_core.data.staging import locked, recover, staged
from tests.killing import Victim


def write(folder, text):
    with staged(folder) as new:
        (new / "inner").mkdir()
        for name in ("a", "inner/b"):
            (new / name).write_text(text)


def names_in(folder):
    return [x.name for x in folder.iterdir()]


def contents(folder):
    return [(folder / name).read_text() for name in ("a", "inner/b")]


@pytest.mark.parametrize("swaps", [True, False])
def test_a_kill_at_any_moment_leaves_the_old_folder_or_the_new(tmp_path, monkeypatch, swaps):
    if not swaps:  # as on NFS
        monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    folder, found, gaps = tmp_path / "x", set(), 0
    victim = Victim(lambda: write(folder, "new"), tmp_path)
    write(folder, "old")
    for moment in range(len(victim.run().moments)):
        write(folder, "old")
        assert victim.kill(moment).killed
        gaps += not folder.exists()
        with locked(folder):
            found.add(tuple(contents(folder)))
        assert names_in(tmp_path) == ["x"]
    assert found == {("old", "old"), ("new", "new")}
    assert gaps == (0 if swaps and sys.platform == "linux" else 1)


def test_a_folder_that_was_half_removed_never_comes_back(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "_exchange", lambda *_: False)
    folder = tmp_path / "x"
    victim = Victim(lambda: write(folder, "new"), tmp_path)
    write(folder, "old")
    removals = [n for n, name in enumerate(victim.run().moments) if name.startswith("os.remove")]
    victim.kill(removals[1])
    shutil.rmtree(folder)
    recover(folder)
    assert names_in(tmp_path) == []


def test_all_is_on_the_disk_before_it_is_named_and_named_before_the_old_goes(tmp_path, monkeypatch):
    folder, synced = tmp_path / "x", {}
    write(folder, "old")

    def fsync(descriptor):
        synced[os.fstat(descriptor).st_ino] = contents(folder)[0], len(list(tmp_path.rglob("a")))

    monkeypatch.setattr(os, "fsync", fsync)
    write(folder, "new")
    inside = {x.stat().st_ino: ("old", 2) for x in (folder, *folder.rglob("*"))}
    assert synced == inside | {tmp_path.stat().st_ino: ("new", 2)}


@pytest.mark.parametrize(
    "writer",
    [
        lambda file: file.write_bytes(bytes(99)),
        lambda file: np.zeros(1 << 16).tofile(file),
        lambda file: save_file({"x": torch.zeros(99)}, file),
        lambda file: Tokenizer(models.BPE()).save(str(file)),
    ],
    ids=["python", "numpy", "safetensors", "tokenizers"],
)
def test_a_full_disk_names_the_folder_and_spares_it(tmp_path, writer):
    def work():
        with staged(tmp_path / "x") as new:
            writer(new / "a")

    write(tmp_path / "x", "old")
    error = Victim(work, tmp_path).fill_disk(room=8).error
    assert (type(error), error.filename) == (OSError, str(tmp_path / "x"))
    assert "free some room" in error.strerror
    assert (names_in(tmp_path), contents(tmp_path / "x")) == (["x"], ["old", "old"])


def test_whoever_may_read_a_new_file_may_read_the_weights(tmp_path):
    with staged(tmp_path / "x") as new:
        (new / "config.json").touch()
        save_file({"x": torch.zeros(1)}, new / "model.safetensors")
    assert len({file.stat().st_mode for file in (tmp_path / "x").iterdir()}) == 1


def test_a_link_stays_a_link_and_shares_its_targets_lock(tmp_path):
    write(tmp_path / "disk/x", "old")
    (tmp_path / "link").symlink_to(tmp_path / "disk/x")
    with locked(tmp_path / "link"):
        write(tmp_path / "link", "new")
        with pytest.raises(ValueError, match="another process is working on"), locked(tmp_path / "disk/x"):
            pass
    assert (tmp_path / "link").is_symlink()
    assert contents(tmp_path / "disk/x") == ["new", "new"]


def test_a_folder_that_cannot_be_replaced_is_refused_before_the_work(tmp_path, monkeypatch):
    def read_only(**_):
        raise OSError(errno.EROFS, "Read-only file system", "a hidden name")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os.path, "ismount", lambda x: x.name == "mounted")
    monkeypatch.setattr(tempfile, "mkdtemp", read_only)
    for name, message in [
        ("mounted", "is a mount point"),
        (".", "is the current folder"),
        ("x", f"writing x needs a writable folder around it: '{tmp_path}'"),
    ]:
        with pytest.raises((ValueError, OSError), match=message), staged(tmp_path / name):
            pytest.fail("the work began")


@pytest.mark.parametrize(("folder", "lock"), [(0o2775, 0o664), (0o700, 0o600)], ids=["shared", "private"])
def test_whoever_may_write_in_the_folder_may_open_its_lock(tmp_path, folder, lock):
    tmp_path.chmod(folder)
    with locked(tmp_path / "x"):
        assert (tmp_path / ".x.lock").stat().st_mode & 0o7777 == lock


def test_a_link_in_the_locks_place_does_not_open_up_what_it_points_to(tmp_path, monkeypatch):
    def acquire_and_swap(folder, acquire=staging._acquire):
        lock = acquire(folder)
        (tmp_path / ".x.lock").unlink()
        (tmp_path / ".x.lock").symlink_to(private)
        return lock

    (private := tmp_path / "private").touch(0o600)
    tmp_path.chmod(0o777)
    monkeypatch.setattr(staging, "_acquire", acquire_and_swap)
    with locked(tmp_path / "x"):
        assert private.stat().st_mode & 0o777 == 0o600


def test_what_another_users_killed_job_left_is_named(tmp_path, monkeypatch):
    def forbidden(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    (tmp_path / ".x.partial-1/old").mkdir(parents=True)
    monkeypatch.setattr(type(tmp_path), "rename", forbidden)
    with pytest.raises(PermissionError, match=r"only its owner can clear it.*\.x\.partial-1'"):
        recover(tmp_path / "x")


def test_a_lock_ends_with_its_process_though_a_child_lives_on(tmp_path):
    ours, theirs = Pipe()
    if (holder := os.fork()) == 0:
        try:
            ours.close()
            with locked(tmp_path / "a/b"):
                if os.fork() == 0:
                    theirs.send("held")
                theirs.poll(None)  # both wait until the test ends
                os._exit(0)
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        assert ours.recv() == "held"
        with pytest.raises(ValueError, match="another process is working on"), locked(tmp_path / "a/b"):
            pass
        os.kill(holder, signal.SIGKILL)
        os.waitpid(holder, 0)
        with locked(tmp_path / "a/b"), locked(tmp_path / "c/d/e"):
            pass
    assert [x.name for x in tmp_path.rglob("*")] == ["a"]
