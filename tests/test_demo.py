import re

from cfe_core.demo.tour import tour


def test_the_demo_learns_to_translate_and_its_hinge_falls(tmp_path):
    report = "\n".join(tour(tmp_path, steps=400))
    first, last = map(float, re.search(r"hinge went from ([\d.]+) to ([\d.]+)", report).groups())
    assert last < first / 2
    assert all(float(bleu) > 50 for bleu in re.search(r"BLEU ([\d.]+) before CFE, ([\d.]+)", report).groups())
    assert "the stock step's speed" in report
