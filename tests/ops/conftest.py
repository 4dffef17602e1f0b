import sys

import pytest


@pytest.fixture
def as_on_a_device(monkeypatch):
    """Call it, and the portable back end takes the paths that it takes on a GPU, which read no value."""

    def pretend():
        for name, module in list(sys.modules.items()):
            if name.startswith("cfe_kernels.portable") and hasattr(module, "on_host"):
                monkeypatch.setattr(module, "on_host", lambda _: False)

    return pretend
