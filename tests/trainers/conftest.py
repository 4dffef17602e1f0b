import os
from unittest import mock

import pytest

from tests.hf.calls import kernel_calls
from tests.hf.conftest import _tables_as_if_large  # noqa: F401


@pytest.fixture(autouse=True)
def _fresh_accelerator():
    """Accelerate keeps its precision and its devices in the process and in the environment."""
    state = pytest.importorskip("accelerate.state")
    with mock.patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


@pytest.fixture
def calls():
    with kernel_calls() as counted:
        yield counted
