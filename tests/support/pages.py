"""`ltune ui` in this process, read as a person reads it."""

import html
import re
import time

from fastapi.testclient import TestClient

from ltune.cli.ui import parse_config_file
from ltune.run.status import request_stop
from ltune.web.ui.app import build_app
from ltune.web.ui.run_view import all_runs
from ltune.web.ui.worker import Worker, answer
from ltune.web.ui.workspace import Workspace
from tests.support.models import tiny

TOKEN = "token-of-the-test"
HUB_TOKEN = "hf_" + "aB3" * 12


def text_of(markup):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", markup)).split())


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def end_jobs(folder):
    """They are detached, and would outlive a test that fails."""
    for run in all_runs(Workspace(folder)):
        request_stop(run.folder, at_once=True)
    until(lambda: not any(run.is_busy for run in all_runs(Workspace(folder))))


def typed(changes=None):
    """The fields of a form that trains the tiny model."""
    usual = {"model.name_or_path": str(tiny()), "data.train": "train.jsonl", "data.global_batch_size": "4"}
    return usual | {"trainer.accelerator": "cpu", "trainer.logger": "false"} | (changes or {})


def filled_in(page):
    """What a browser would send of the form as it stands."""
    inputs = re.findall(r'<input id="[^"]*" name="([^"]+)"[^>]* value="([^"]*)"', page)
    areas = re.findall(r'<textarea id="[^"]*" name="([^"]+)"[^>]*>\n(.*?)</textarea>', page, re.DOTALL)
    selects = re.findall(r'<select id="[^"]*" name="([^"]+)"(.*?)</select>', page, re.DOTALL)
    chosen = [(name, re.search(r'<option (?=[^>]*selected)[^>]*value="([^"]*)"|$', body)[1]) for name, body in selects]
    return {name: html.unescape(value or "") for name, value in inputs + areas + chosen}


def answer_here(monkeypatch):
    """The worker's questions are answered in this process, which has torch already."""

    async def ask(_worker, _request, question, *arguments):
        return answer(question, *arguments)

    monkeypatch.setattr(Worker, "ask", ask)
    monkeypatch.setattr(Worker, "warm_up", lambda _: None)


class Pages(TestClient):
    """Signed in."""

    def __init__(self, folder, monkeypatch, **options):
        answer_here(monkeypatch)
        super().__init__(build_app(folder, TOKEN, parse_config_file, **options), "http://localhost:8642")
        self.get("/", params={"token": TOKEN}).raise_for_status()

    def read(self, route, **query):
        return text_of(self.get(route, params=query).raise_for_status().text)

    def submit(self, route, fields=None, **query):
        response = self.post(route, data=fields, params=query)
        assert response.status_code == 200, response.text
        return response

    def panel(self, name, changes=None):
        return text_of(self.submit(f"/new/{name}", typed(changes)).json()["html"])

    def errors(self, route, fields=None, **query):
        response = self.post(route, data=fields, params=query)
        assert response.status_code == 400, response.text
        return response.json()["errors"]

    def state(self, name):
        return re.search(r'id="state"[^>]*>\s*<span[^>]*>(\w+)', self.get("/run", params={"path": name}).text)[1]

    def wait_for(self, name, state):
        def has_come():
            now = self.state(name)
            assert now in (
                state,
                "Queued",
                "Starting",
                "Training",
                "Sweeping",
                "Stopping",
                "Evaluating",
                "Exporting",
            ), self.read("/run", path=name)
            return now == state

        until(has_come)
