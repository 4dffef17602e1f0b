"""The rules of a race, on a made-up clock: a contender's work returns its result and its seconds."""

import itertools
from collections import Counter

import pytest
import torch

from bench import race
from bench.peers import absent
from bench.race import DISAGREES, Race


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(race, "seconds_of", lambda work: work()[1])
    return Counter()


@pytest.fixture
def entered(calls):
    def work_of(name, answers):
        answers = itertools.repeat(("right", answers)) if isinstance(answers, float) else iter(answers)

        def work():
            calls[name] += 1
            if isinstance(answer := next(answers), Exception):
                raise answer
            return answer

        return lambda: work

    def enter(contenders, device="cpu"):
        held = Race(torch.device(device), lambda name, theirs, ours: theirs[0] == ours[0])
        for name, x in contenders.items():
            held.enter(name, x if callable(x) else work_of(name, x))
        return held

    return enter


def test_drift_cancels_within_a_round(entered):
    # The machine slows down between ours and the peer in the second round.
    seconds = {"ours": (9, 1, 1, 4), "peer": (9, 2, 8, 8)}
    held = entered({name: [("right", x) for x in xs] for name, xs in seconds.items()})
    held.run(3)
    assert held.milliseconds() == {"ours": 1000, "peer": 2000}


def test_rounds_go_to_close_peers_and_not_to_worse_settings(entered, calls):
    times = {"ours": 1.0, "close": 1.03, "compiled": 2.0, "compiled, worse": 4.1, "far": 9.0, "floor": 0.95}
    held = entered(times)
    calls.clear()
    held.run(3, close_rounds=7)
    assert calls == {"ours": 7, "close": 7, "compiled": 3, "compiled, worse": 1, "far": 3, "floor": 3}
    assert held.milliseconds() == pytest.approx({name: 1e3 * x for name, x in times.items()})


def test_a_short_race_is_lengthened(entered, calls):
    held = entered({"ours": 0.125, "peer": 0.25})
    calls.clear()
    held.run(3, lengthen=True)
    assert calls == {"ours": 6, "peer": 6}


def test_a_gpu_keeps_a_peer_s_two_best_settings(entered, calls):
    held = entered({"ours": 1.0, "Liger, a": 2.1, "Liger, b": 2.2, "Liger, c": 2.0}, "cuda")
    calls.clear()
    held.run(1)
    assert calls.keys() == {"ours", "Liger, a", "Liger, c"}
    assert held.milliseconds()["Liger, b"] == pytest.approx(2200)


def test_a_failing_peer_is_listed_without_its_message_and_spoils_nothing(entered, tmp_path):
    peers = {
        "missing": [ModuleNotFoundError(str(tmp_path), name="peer")],
        "broken": [FileNotFoundError(str(tmp_path))],
        "wrong": [("wrong", 1.0)],
        "elsewhere": absent("needs a GPU"),
        "stock, large": [("right", 1.0), ("right", 1.0), torch.OutOfMemoryError()],
    }
    held = entered({"ours": 1.0, **peers, "stock": 2.0})
    held.run(3)
    assert held.milliseconds() == {"ours": 1000, "stock": 2000}
    reasons = (
        "peer is not installed",
        "it raised FileNotFoundError",
        DISAGREES,
        "needs a GPU",
        "out of memory",
    )
    assert held.skipped == dict(zip(peers, reasons, strict=True))
    assert not held.faults()


@pytest.mark.parametrize(
    "peers",
    [
        {"stock": [("wrong", 1.0)], "peer": 1.0},
        {"eager": [RuntimeError("no")], "peer": 1.0},
        {"the only peer": [("wrong", 1.0)], "floor": 1.0},
    ],
)
def test_what_puts_our_result_in_doubt_is_a_fault(entered, peers):
    assert list(entered({"ours": 1.0, **peers}).faults()) == list(peers)[:1]
