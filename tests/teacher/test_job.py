"""Scoring that is stopped, shared, repeated, or asked of another teacher."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest
import torch

from cfe_core.cli import main
from cfe_core.data.scores import Scores
from cfe_core.data.store import Store
from cfe_core.teacher import Teacher, is_scored_by, job, score
from cfe_core.teacher.scoring import assist
from tests.killing import Victim, seeded
from tests.pretrained import store_of
from tests.teacher.teachers import saved, teacher_of
from tests.tokenizers import ENGLISH, vocabulary

TEXTS = sorted(set(ENGLISH))[:20] * 2
PIECES = 4


@pytest.fixture
def teacher(tmp_path):
    return teacher_of("gpt2", tmp_path)


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(job, "PIECE", 20 // PIECES)
    return store_of(tmp_path / "data", vocabulary("learnt", tmp_path), TEXTS, TEXTS)


@pytest.fixture
def expected(store, teacher, tmp_path):
    """The files of a store that was scored in one go."""
    copy = Store.open(shutil.copytree(store.path, tmp_path / "copy"))
    Victim(lambda: score(copy, teacher) and None, copy.path).run()
    return contents(copy)


def contents(store):
    return {x.relative_to(store.path): x.is_file() and x.read_bytes() for x in store.path.rglob("*")}


def forget(store):
    (store.path / ".scores.lock").unlink(missing_ok=True)
    for folder in store.path.glob("*scores*"):
        shutil.rmtree(folder)


def watched(monkeypatch, before=lambda count: None):
    """A list that gets each piece's teacher, as the piece is begun."""
    calls, nll = [], Teacher.nll

    def counted(self, rows):
        calls.append(self)
        before(len(calls))
        return nll(self, rows)

    monkeypatch.setattr(Teacher, "nll", counted)
    return calls


def stop_after(pieces, store, teacher):
    def stop(count):
        if count > pieces:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        watched(patch, stop)
        score(store, teacher)


def changed(teacher):
    """Under the same name, with one other weight."""
    with torch.no_grad():
        teacher.model.model.norm.weight[0] += 1
    return teacher


def test_killed_at_any_moment_it_ends_with_the_same_bits(store, teacher, expected):
    victim = Victim(lambda: score(store, teacher) and None, store.path, calls=[(Teacher, "nll")])
    moments = victim.run().moments
    chosen = seeded(moments, 20)
    assert any(".scores.partial" in moments[moment] for moment in chosen)  # during the save
    for moment in chosen:
        forget(store)
        killed = victim.kill(moment)
        assert killed.killed
        if (scores := Store.open(store.path).scores) is not None:
            assert scores.nll.tobytes() == expected[Path("scores/nll.bin")]
        assert (killed.moments + victim.run().moments).count("nll") <= PIECES + 1
        assert contents(store) == expected


@pytest.mark.parametrize("mishap", ["fill_disk", "tear"])
def test_a_full_disk_or_a_torn_write_spoils_nothing(mishap, store, teacher, expected):
    victim = Victim(lambda: score(store, teacher) and None, store.path)
    moments = victim.run().moments
    writes = [n for n, name in enumerate(moments) if name.startswith("open") and not name.endswith("lock")]
    for ending in (".partial", "/nll.bin", "new/nll.bin", "scores.json"):
        forget(store)
        outcome = getattr(victim, mishap)(next(n for n in writes if moments[n].endswith(ending)), room=100)
        assert outcome.killed if mishap == "tear" else "free some room" in outcome.error.strerror
        assert Store.open(store.path).scores is None
        victim.run()
        assert contents(store) == expected


def test_old_scores_stay_until_the_new_ones_are_whole(store, teacher, expected):
    old = Scores("old", np.ones(len(store.target.tokens), np.float32))
    victim = Victim(lambda: score(store, teacher, overwrite=True) and None, store.path)
    store.add_scores(old)
    moments = victim.run().moments
    for moment in [n for n, name in enumerate(moments) if ".scores.partial" in name][::3]:
        store.add_scores(old)
        assert victim.kill(moment).killed
        assert Store.open(store.path).scores.teacher in ("old", teacher.name)
        victim.run()
        assert contents(store) == expected


def test_a_damaged_piece_is_made_again(store, teacher, expected):
    stop_after(2, store, teacher)
    file = next(store.path.rglob("1.npz"))
    content = bytearray(file.read_bytes())
    content[content.index(b"nll.npy") + 300] ^= 1
    file.write_bytes(content)
    with pytest.raises(ValueError, match=r"1\.npz was damaged"):
        score(store, teacher)
    assert contents(score(store, teacher)) == expected


def test_unfinished_work_waits_for_its_own_teacher(store, teacher, tmp_path, monkeypatch, capsys):
    stop_after(3, store, teacher)
    other, calls = changed(teacher_of("gpt2", tmp_path)), watched(monkeypatch)
    score(store, other)
    assert "unfinished work of another teacher" in capsys.readouterr().err
    score(store, teacher, overwrite=True)
    assert calls == [other] * PIECES + [teacher]


def test_a_claimed_piece_is_waited_for_and_taken_over_if_its_maker_fails(
    store, teacher, expected, monkeypatch
):
    claimed, rest_done = Event(), Event()

    def before(count):
        if count == 1:
            claimed.set()
            assert rest_done.wait(60)
            raise MemoryError
        if count == PIECES:
            rest_done.set()

    calls = watched(monkeypatch, before)
    with ThreadPoolExecutor() as pool:
        assistant = pool.submit(assist, store, teacher)
        assert claimed.wait(60)
        assert contents(score(store, teacher)) == expected
    assert isinstance(assistant.exception(), MemoryError)
    assert len(calls) == PIECES + 1


def test_an_assistant_does_the_pieces_and_a_late_one_leaves_nothing(store, teacher, expected, monkeypatch):
    calls, check = watched(monkeypatch), job.Job.check_lengths
    assist(store, teacher)
    assert (len(calls), Store.open(store.path).scores) == (PIECES, None)

    def finish_meanwhile(*_):
        monkeypatch.setattr(job.Job, "check_lengths", check)
        score(store, teacher)

    monkeypatch.setattr(job.Job, "check_lengths", finish_meanwhile)
    assist(store, teacher)
    assert (len(calls), contents(store)) == (PIECES, expected)


def test_a_killed_assistant_leaves_no_claim(store, teacher, expected):
    victim = Victim(lambda: assist(store, teacher), store.path, calls=[(Teacher, "nll")])
    second = [n for n, name in enumerate(victim.run().moments) if name == "nll"][1]
    forget(store)
    assert victim.kill(second).killed
    rest = Victim(lambda: score(store, teacher) and None, store.path, calls=[(Teacher, "nll")]).run()
    assert (rest.moments.count("nll"), contents(store)) == (PIECES - 1, expected)


def test_two_ranks_finish_what_one_began(teacher, tmp_path):
    texts = [f"the {number}" for number in range(3 * job.PIECE + 1)]
    store = store_of(tmp_path / "data", vocabulary("learnt", tmp_path), texts, texts)
    folder, copy = saved(teacher, tmp_path / "lm"), Store.open(shutil.copytree(store.path, tmp_path / "copy"))
    teacher = Teacher.load(folder, dtype=torch.float32, device_map="cpu")
    Victim(lambda: score(copy, teacher) and None, copy.path).run()
    Victim(lambda: stop_after(1, store, teacher), store.path).run()
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["-m", "cfe_core.cli", "score", store.path, "--teacher", folder, "--dtype", "float32"]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=on_cpu)
    assert (result.returncode, result.stdout.count("scored by")) == (0, 1), result.stderr[-4000:]
    assert contents(store) == contents(copy)


def test_a_second_process_is_refused(store, teacher, monkeypatch):
    watched(monkeypatch, lambda _: score(store, teacher))
    with pytest.raises(ValueError, match="another process is working"):
        score(store, teacher)


def test_it_writes_only_inside_the_store_and_not_at_all_in_a_scored_one_that_is_read_only(
    store, teacher, monkeypatch
):
    for folder in (store.path.parent, store.path):
        os.utime(folder, (0, 0))  # any entry that comes or goes would change it
        assert score(store, teacher).scores is not None
        assert folder.stat().st_mtime == 0
        monkeypatch.setattr(os, "access", lambda path, _: path != store.path)  # modes do not bind root


def test_running_out_of_memory_says_what_to_change(store, teacher):
    teacher.model.register_forward_pre_hook(lambda *_: torch.empty(1 << 60))
    with pytest.raises(OSError, match=r"out of memory: split .* --device-map auto"):
        score(store, teacher)


def test_a_teacher_is_known_by_its_content_without_being_loaded(store, teacher, tmp_path, monkeypatch):
    folder = saved(teacher, tmp_path / "lm")
    assert not is_scored_by(store, folder)
    before = contents(score(store, folder, dtype=torch.float32))
    assert is_scored_by(store, Teacher.load(folder, dtype=torch.float32))
    monkeypatch.delattr(Teacher, "load")
    moved = folder.rename(tmp_path / "moved")
    assert contents(score(store, moved)) == contents(score(store, moved, overwrite=True)) == before
    assert is_scored_by(store, folder)  # it is not here, so its name counts
    assert not is_scored_by(store, tmp_path / "absent")
    assert not is_scored_by(store, moved, dtype=torch.bfloat16)
    assert not is_scored_by(store, saved(changed(teacher), folder))
    teacher.splitter.tokenizer.add_tokens("the cook")
    teacher.splitter.tokenizer.save_pretrained(moved)
    assert not is_scored_by(store, moved)


def test_another_teacher_s_scores_go_only_when_asked(store, teacher, tmp_path, capsys):
    def cfe(*options):
        with pytest.raises(SystemExit) as stop:
            main(["score", str(store.path), "--teacher", str(tmp_path / "lm"), *options])
        return stop.value.code, capsys.readouterr().err

    before = contents(score(store, teacher))
    with pytest.raises(ValueError, match="--overwrite"):
        score(store, changed(teacher))
    saved(teacher, tmp_path / "lm")
    status, message = cfe()
    assert (status, "--overwrite" in message, contents(store)) == (1, True, before)
    assert cfe("--overwrite")[0] == 0
    assert is_scored_by(store, tmp_path / "lm")


def test_damaged_scores_are_made_again(store, teacher, expected):
    file = score(store, teacher).path / "scores/nll.bin"
    file.write_bytes(bytes(file.stat().st_size))
    assert contents(score(store, teacher)) == expected
