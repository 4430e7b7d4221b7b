import logging
import shlex
import shutil
import threading
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect, sync_playwright

from ltune.cli.ui import parse_config_file
from ltune.run.log import LOG, heading
from ltune.web.guards import address_of, listen, server_of
from ltune.web.ui import commands
from ltune.web.ui.app import build_app
from tests.support.browser import PATIENCE_MS
from tests.support.pages import TOKEN, Pages, answer_here, end_jobs
from tests.support.release import RELEASES, WRITTEN_IN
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


@pytest.fixture
def submitted(monkeypatch):
    """The commands that the pages would have queued. A test may run them in this process, which is quicker."""

    def submit(_workspace, folder, arguments, _gpus):
        with (folder.path / LOG).open("a") as log:
            print(heading(shlex.join(arguments)), file=log)
        found.append(arguments)

    found = []
    monkeypatch.setattr(commands, "submit", submit)
    return found


@pytest.fixture
def stored(work):
    """A finished and evaluated `run` that can train on, its `base`, and a run `dpo` that started from it."""
    shutil.copytree(RELEASES / "0.2.0", work.path, dirs_exist_ok=True)
    for config in work.path.glob("*/config.yaml"):
        config.write_text(config.read_text().replace(str(WRITTEN_IN), str(work.path)))
    return work.path / "run"


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser):
    """A test fails if a script does, or if a page asks for anything that is not the server's."""
    context, faults = browser.new_context(reduced_motion="reduce"), []
    context.set_default_timeout(PATIENCE_MS)
    context.on("weberror", lambda error: faults.append(error.error))
    context.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    context.on("response", lambda response: response.status in (404, 500) and faults.append(response.url))
    yield context.new_page()
    context.close()
    assert not faults


@pytest.fixture
def visit(work, page, submitted, monkeypatch):
    """Opens a route of a server in this process, which spares each test the start of three others."""
    answer_here(monkeypatch)
    server, listener = server_of(build_app(work.path, TOKEN, parse_config_file)), listen("127.0.0.1", 0)
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    yield lambda route, **query: page.goto(f"{address_of(listener)}{route}?{urlencode(query | {'token': TOKEN}, True)}")
    page.close()
    server.should_exit = True
    thread.join()
