import time

from cfe_core.progress import progress


def test_a_log_gets_a_plain_line_now_and_then(capsys, monkeypatch):
    monkeypatch.delenv("FORCE_COLOR", raising=False)
    now = 0
    monkeypatch.setattr(time, "monotonic", lambda: now)
    with progress("train", total=1000, done=400) as bar:
        for step in range(1, 41):
            now = step
            bar.advance(2, tokens=1500, note="[loss] 3.2")
    assert capsys.readouterr() == ("", "train  460/1,000  1,500 tokens/s  0:04:30 left  [loss] 3.2\n")


def test_a_terminal_gets_a_bar_below_what_is_printed(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    with progress("train", total=4) as bar:
        bar.advance(3, tokens=10)
        bar.print("validated")
    out, err = capsys.readouterr()
    assert out == ""
    assert err.index("validated") < err.rindex("━") < err.rindex("3/4")
