"""The harness itself: a test that it failed to harm would pass for no reason."""

import errno
import math
import signal

import pytest

from tests.killing import Victim, seeded


@pytest.fixture
def victim(tmp_path):
    def work():
        try:
            (tmp_path / "draft").write_bytes(b"x" * math.isqrt(10_000))
            (tmp_path / "draft").rename(tmp_path / "final")
        finally:
            (tmp_path / "tidied").mkdir()
        print("done")
        return 7

    return Victim(work, tmp_path, [(math, "isqrt")])


def left(victim):
    return {file.name: file.is_file() and file.stat().st_size for file in victim.folder.iterdir()}


def test_unbroken_work_lists_its_moments(victim):
    outcome = victim.run()
    assert outcome.moments == ["isqrt", "open draft", "os.rename draft", "os.mkdir tidied"]
    assert (outcome.killed, outcome.value, outcome.output) == (False, 7, "done\n")


def test_a_kill_runs_no_clean_up(victim):
    assert (victim.kill(2).killed, left(victim)) == (True, {"draft": 100})


def test_another_signal_may_be_handled(victim):
    assert isinstance(victim.kill(2, signal.SIGINT).error, KeyboardInterrupt)


def test_a_write_is_torn(victim):
    assert (victim.tear(room=30).killed, left(victim)) == (True, {"draft": 30})


def test_a_full_disk_is_an_error(victim):
    assert (victim.fill_disk(room=30).error.errno, left(victim)) == (errno.EFBIG, {"draft": 30, "tidied": 0})


def test_seeded_moments_include_the_rare_kinds():
    moments = ["step"] * 500 + ["os.rename a", "open a"]
    assert seeded(moments, 5)[3:] == [500, 501]
    assert seeded(moments, 5) == seeded(moments, 5) != seeded(moments, 5, seed=1)
