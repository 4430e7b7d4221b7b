import logging

import pytest

from tests.support.pages import Pages, end_jobs
from tests.support.warm import warm_variables


@pytest.fixture
def pages(work, monkeypatch):
    yield Pages(work.path, monkeypatch)
    logging.getLogger("ltune").handlers, logging.getLogger("ltune").propagate = [], True


@pytest.fixture
def jobs(work, monkeypatch):
    """For a test whose pages start commands."""
    for name, value in warm_variables().items():
        monkeypatch.setenv(name, value)
    yield
    end_jobs(work.path)
