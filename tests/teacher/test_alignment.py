from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cfe_core.teacher.alignment import align

CUTS = st.sets(st.integers(1, 19))


@settings(max_examples=200)
@given(CUTS, CUTS)
def test_groups_are_the_shortest_spans_on_whose_ends_both_agree(student_cuts, teacher_cuts):
    student, teacher, groups = (
        list(pairwise([0, *sorted(cuts), 20]))
        for cuts in (student_cuts, teacher_cuts, student_cuts & teacher_cuts)
    )
    cost = np.sqrt(np.arange(20))  # of each character
    nll, starts = align("x" * 20, student, teacher, np.array([cost[a:b].sum() for a, b in teacher]))
    assert [start for (start, _), opens in zip(student, starts, strict=True) if opens] == [
        a for a, _ in groups
    ]
    assert np.add.reduceat(nll, np.flatnonzero(starts)) == pytest.approx([cost[a:b].sum() for a, b in groups])


@pytest.mark.parametrize(
    ("text", "student", "teacher", "nll", "starts"),
    [
        pytest.param(
            "1 a", [(0, 0), (0, 1), (1, 3)], [(0, 1), (1, 3)], [0.5, 0.5, 2], [1, 0, 1], id="bare ▁"
        ),
        pytest.param("a b", [(0, 1), (2, 3)], [(0, 1), (1, 3)], [1, 2], [1, 1], id="spaces trimmed"),
        pytest.param(
            "你a", [(0, 1), (0, 1), (1, 2)], [(0, 1)] * 3 + [(1, 2)], [3.5, 3.5, 8], [1, 0, 1], id="bytes"
        ),
        pytest.param(
            "a你", [(0, 1), (1, 1), (1, 2)], [(0, 1), (1, 2)], [1, 1, 1], [1, 1, 0], id="empty bytes"
        ),
        pytest.param("ﬁn", [(0, 1), (0, 2)], [(0, 1), (1, 2)], [1.5, 1.5], [1, 0], id="ligature"),
        pytest.param("e\u0301a", [(0, 1), (2, 3)], [(0, 1), (1, 2), (2, 3)], [3, 4], [1, 1], id="accent"),
    ],
)
def test_odd_spans(text, student, teacher, nll, starts):
    shares, opens = align(text, student, teacher, 2.0 ** np.arange(len(teacher)))
    assert (list(shares), list(opens)) == (nll, starts)
