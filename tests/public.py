"""Public corpora, which are not part of the project: a folder each in $CFE_TEST_DATA."""

import os
from pathlib import Path

import pytest

_ROOT = Path(os.environ.get("CFE_TEST_DATA", Path(__file__).parents[2] / "shared/data"))
NTREX, WMT21 = _ROOT / "ntrex", _ROOT / "wmt21"


def needs(corpus):
    return pytest.mark.skipif(not corpus.is_dir(), reason=f"needs $CFE_TEST_DATA/{corpus.name}")
