import pytest


@pytest.fixture(autouse=True)
def _tables_as_if_large(monkeypatch):
    monkeypatch.setattr("cfe_core.hf.tables._SMALLEST", 0)
