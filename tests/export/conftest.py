import pytest


@pytest.fixture
def short_check(monkeypatch):
    """An export waits for its model to stop, which one with random weights does not."""
    monkeypatch.setattr("ltune.export.merge._STOP_TOKENS", 2)
