import json
import re

import numpy as np
import pytest
from matplotlib import rc_context
from PIL import Image

from cfe_core.evaluate.logs import MAX_POINTS, read_groups
from cfe_core.evaluate.plots import PANELS, figure, plot
from cfe_core.evaluate.report import report
from cfe_core.evaluate.results import Row, Score
from tests.pretrained import write_lines


def run(folder, lines=({"step": 1, "loss": 1.0},), identity=None, **recipe):
    (folder / "last/trainer").mkdir(parents=True)
    write_lines(folder / "log.jsonl", [json.dumps(line) for line in lines])
    (folder / "recipe.json").write_text(json.dumps({"objective": "mle", "seed": 1} | recipe))
    if identity:
        (folder / "last/trainer/state.json").write_text(json.dumps({"identity": identity}))
    return folder


def test_runs_that_differ_only_in_their_seed_are_one_group(tmp_path):
    runs = [
        run(tmp_path / "no-cl-1", objective="no-cl"),
        run(tmp_path / "mle/seed1", identity={"data": "de"}),
        run(tmp_path / "no-cl-12", objective="no-cl", seed=12),
        run(tmp_path / "mle/seed2", seed=2),
        run(tmp_path / "other-data", seed=3, identity={"data": "ru"}),
        run(tmp_path / "no-cl-again", objective="no-cl"),
        run(tmp_path / "left", margin=1),
        run(tmp_path / "right", margin=1, seed=2),
    ]
    groups = [(group.name, len(group.logs)) for group in read_groups([*runs, runs[0]])]
    assert groups == [("no-cl", 2), ("mle", 2), ("other-data", 1), ("no-cl-again", 1), ("left, right", 2)]


def test_another_teacher_or_initial_model_is_another_experiment(tmp_path):
    def names(key, *runs):
        folders = [run(tmp_path / key / x, identity={key: n}, seed=n) for n, x in enumerate(runs)]
        return [group.name for group in read_groups(folders)]

    assert names("teacher's scores", "cfe-1", "cfe-2") == ["cfe-1", "cfe-2"]
    # Seeds may each have been pre-trained anew, and only their names can say so.
    assert names("initial model", "big-1", "small-2", "small-3") == ["big-1", "small"]


def test_a_long_log_is_averaged_and_its_best_line_is_exact(tmp_path):
    lines = [{"step": step, "loss": step % 2, "valid_loss": abs(step - 1234)} for step in range(1, 4001)]
    (log,) = read_groups([run(tmp_path / "run", lines)])[0].logs
    assert np.array_equal(log.curves["loss"], [np.arange(MAX_POINTS) * 20 + 10.5, [0.5] * MAX_POINTS])
    assert (log.steps, log.best["step"]) == (4000, 1234)


def test_a_half_written_last_line_is_left_and_any_other_is_named(tmp_path):
    folder = run(
        tmp_path / "run", [{"step": 1, "loss": 2.0, "stage": "text"}, {"step": 2, "loss": float("nan")}]
    )
    with (folder / "log.jsonl").open("a") as log:
        print('{"step": 3, "lo', end="", file=log, flush=True)
        assert read_groups([folder])[0].logs[0].curves["loss"].tolist() == [[1], [2]]
        print(file=log, flush=True)
    with pytest.raises(ValueError, match="line 3: damaged"):
        read_groups([folder])


def test_seeds_share_a_curve_and_panels_without_data_are_left_out(tmp_path):
    def lines(*losses):
        return [{"step": n, "loss": x, "mle": x, "tokens_per_second": 9} for n, x in enumerate(losses, 1)]

    runs = [run(tmp_path / "a-1", lines(4, 2)), run(tmp_path / "a-2", lines(6, 3, 1), seed=2)]
    runs += [run(tmp_path / "a-3", [], seed=3), run(tmp_path / "b", lines(7), margin=1)]
    drawn = figure(read_groups(runs))
    assert [axes.get_title("left") for axes in drawn.axes] == [PANELS["loss"], PANELS["tokens_per_second"]]
    mean, longer, other = drawn.axes[0].lines
    assert mean.get_xydata().tolist() == [[1, 5], [2, 2.5]]
    assert longer.get_xydata().tolist() == [[2, 3], [3, 1]]
    assert mean.get_color() == longer.get_color() != other.get_color()
    assert [text.get_text() for text in drawn.legends[0].get_texts()] == ["a (3 seeds)", "b"]


def test_a_name_stays_text_whatever_the_users_settings(tmp_path):
    name = r"_a$\nothing$|<b>"
    groups = read_groups([run(tmp_path / name)])
    with rc_context({"text.usetex": True}):
        plot(groups, tmp_path / "plot.svg")
    assert r"<!-- _a$\nothing$|&lt;b&gt; -->" in (tmp_path / "plot.svg").read_text()


def test_a_report_has_every_panel_and_both_tables(tmp_path):
    def lines(best):
        first = dict.fromkeys(PANELS, 0.5) | {"step": 100, "valid_loss": best, "valid_bleu": 10 * best}
        return [first, dict.fromkeys(PANELS, 9.5) | {"step": 200, "mle": 1}]

    runs = [run(tmp_path / "a|b-1", lines(2.0)), run(tmp_path / "a|b-2", lines(3.0), seed=2)]
    text = report(runs, tmp_path / "out", [Row("cfe", {"bleu": Score((31.5,), "tok:13a")})])
    row = ["a|b", "2", "200", "100", "2.500 ± 0.500", "50.00 ± 0.00", "25.00 ± 5.00", "5"]
    assert re.split("  +", text.splitlines()[1]) == row
    page = (tmp_path / "out/report.md").read_text(encoding="utf-8")
    assert r"| a\|b | 2 | 200 |" in page
    assert "| cfe | 31.50 |" in page
    with Image.open(tmp_path / "out/report.png") as image:
        assert image.height > 1000  # three rows of panels
    assert (tmp_path / "out/report.png").stat().st_size < 200_000


def test_what_is_no_run_or_has_no_step_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match=r"has no log\.jsonl"):
        report([tmp_path], tmp_path / "out")
    with pytest.raises(ValueError, match="no run has logged"):
        report([run(tmp_path / "new", [])], tmp_path / "out")
    assert not (tmp_path / "out").exists()
