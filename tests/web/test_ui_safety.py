"""What makes `ltune ui` safe on a shared machine."""

import shutil
from unittest.mock import Mock

import pytest
import yaml

from ltune.errors import UserError
from ltune.run.folder import RunFolder
from ltune.run.status import Process, Status, write_status
from ltune.supervisor import Child
from ltune.web.ui import commands
from ltune.web.ui.site import MAX_UPLOAD_BYTES
from tests.support.pages import HUB_TOKEN, TOKEN, Pages, typed
from tests.support.release import RELEASES
from tests.support.runs import sums

ACTIONS = ("/new/preview", "/new/start", "/new/yaml", "/new/notebook")


@pytest.fixture
def home(work):
    """Beside it lies train.jsonl, which is outside."""
    work.write("home/train.jsonl", sums(4))
    return work.path / "home"


@pytest.fixture
def pages(home, monkeypatch):
    return Pages(home, monkeypatch)


def test_nothing_but_styles_and_scripts_is_served_without_the_token(pages):
    pages.cookies.clear()
    for method, route in [("GET", "/"), ("GET", "/new"), ("GET", "/?token=wrong"), ("POST", "/new/start")]:
        assert pages.request(method, route).status_code == 403
    assert "Open the address that" in pages.get("/", headers={"accept": "text/html"}).text
    assert pages.get("/static/style.css").status_code == 200
    assert pages.get("/static/%2e%2e/app.py").status_code == 404


def test_the_token_moves_from_the_address_to_a_cookie_that_no_script_reads(pages):
    response = pages.get(f"/run?token={TOKEN}&path=a", follow_redirects=False)
    assert response.headers["location"] == "/run?path=a"
    assert "HttpOnly" in response.headers["set-cookie"]
    assert "default-src 'self'" in pages.get("/").headers["content-security-policy"]


def test_other_hosts_other_sites_and_large_uploads_are_refused(pages, home):
    assert pages.get("/", headers={"host": "site.example:8642"}).status_code == 403
    assert pages.post("/new/start", data=typed(), headers={"origin": "http://localhost:9"}).status_code == 403
    assert "up to 512.0 MiB" in pages.read("/new")
    response = pages.put("/files?name=a.csv", content="a", headers={"content-length": f"{MAX_UPLOAD_BYTES + 1}"})
    assert (response.status_code, "512 MiB" in response.text) == (413, True)
    assert [path.name for path in home.iterdir()] == ["train.jsonl"]


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("data.train", "../train.jsonl"),
        ("data.train", "OUTSIDE/train.jsonl"),
        ("data.train", "../*.jsonl"),
        ("data.train", "link.jsonl"),
        ("data.train", "l*.jsonl"),
        ("data.train", "."),
        ("data.train", ".hidden/a.jsonl"),
        ("data.train", "[train.jsonl, {path: ../train.jsonl}]"),
        ("data.val", "../train.jsonl"),
        ("tokenizer.chat_template", "../a.jinja"),
        ("export.readme", "../train.jsonl"),
    ],
)
def test_no_file_outside_the_folder_is_read(pages, work, home, field, text):
    (home / "link.jsonl").symlink_to(work.path / "train.jsonl")
    fields = typed({field: text.replace("OUTSIDE", str(work.path))})
    for route in (*ACTIONS, "/new/rows") if text == "link.jsonl" else ["/new/start"]:
        assert "is outside" in pages.errors(route, fields)[field]
    assert "link.jsonl" not in pages.get("/new").text


def test_no_run_outside_the_folder_is_shown_or_written(pages, work, home):
    work.write("other/run.json", "{}")
    (home / "linked").symlink_to(work.path / "other")
    for name in ("../other", str(work.path / "other"), "linked", "a\0b"):
        assert "There is no run" in pages.get("/run", params={"path": name}).text
    assert "No runs yet" in pages.read("/")
    assert "is outside" in pages.errors("/new/start", typed({"output_dir": "../new"}))["output_dir"]


def test_a_runs_links_are_not_followed_out_of_the_folder(pages, work, home):
    work.write("home/run/run.json", "{}")
    work.write("home/run/notes.txt", "mine")
    for name in ("job.log", "config.yaml", "report.html"):
        (home / "run" / name).symlink_to(work.path / "train.jsonl")
    for file in ("job.log", "config.yaml", "report.html", "notes.txt", "../../train.jsonl"):
        assert pages.get("/run/download", params={"path": "run", "file": file}).status_code == 400
    for route in ("/run", "/run/results", "/run/chat", "/run/export"):
        page = pages.read(route, path="run")
        assert "leads outside" in page
        assert "What is" not in page


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("model.trust_remote_code", "true"),
        ("objective", "mine.Loss"),
        ("objective", "{class_path: mine.Loss}"),
        ("module", "mine.Module"),
        ("datamodule", "{class_path: mine.Data}"),
        ("data.transform", "mine.clean"),
        ("data.val_score", "mine.score"),
        ("optimizer.name", "mine.Optimizer"),
        ("optimizer.schedule", "mine.schedule"),
        ("trainer.callbacks", "[{class_path: mine.Callback}]"),
        ("trainer.strategy", "mine.Strategy"),
    ],
)
def test_code_needs_the_flag(pages, home, monkeypatch, field, text):
    fields = typed({field: text, "data.val_size": "1"})
    for route in ACTIONS if field == "module" else ["/new/start"]:
        assert "--trust_code" in pages.errors(route, fields)[field]
    trusting = Pages(home, monkeypatch, trust_code=True)
    assert f"{field.rpartition('.')[2]}:" in trusting.submit("/new/yaml", fields).text


@pytest.mark.parametrize("route", ["evaluate", "export", "chat", "resume"])
def test_a_downloaded_run_runs_no_code_without_the_flag(pages, home, monkeypatch, route):
    config = shutil.copytree(RELEASES / "0.1.0" / "run", home / "theirs") / "config.yaml"
    config.write_text(config.read_text().replace("trust_remote_code: false", "trust_remote_code: true"))
    fields = {"format": "merged", "trainer.max_epochs": "3"}
    request = {"json": {"model": "tuned", "messages": []}} if route == "chat" else {"data": fields}
    monkeypatch.setattr(commands, "submit", start := Mock(side_effect=UserError("Not started.")))
    monkeypatch.setattr(Child, "call", start)
    assert "start `ltune ui` with --trust_code" in pages.post(f"/run/{route}?path=theirs", **request).text
    assert not start.called
    Pages(home, monkeypatch, trust_code=True).post(f"/run/{route}?path=theirs", **request)
    given = start.call_args.args[2]  # the chat's trust_code, or a command's arguments
    assert (given if route == "chat" else "--trust_code" in given) == (route != "resume")


def test_a_downloaded_config_cannot_hang_the_list(pages, home):
    aliases = "".join(f"k{n}: &k{n} {{a: *k{n - 1}, b: *k{n - 1}}}\n" for n in range(1, 40))
    for name, text in (("wide", f"k0: &k0 1\n{aliases}"), ("deep", "a: " + "{a: " * 5000 + "}" * 5000)):
        (shutil.copytree(RELEASES / "0.1.0" / "run", home / name) / "config.yaml").write_text(text)
    assert "Runs 2" in pages.read("/")


@pytest.mark.parametrize("name", ["Q3: tickets.csv", "[2024] tickets.csv", "{a: b}.csv"])
def test_a_path_is_one_from_the_served_folder_wherever_the_server_was_started(pages, home, name):
    (home / name).write_text("prompt,response\nHello,there\n")
    assert yaml.safe_load(pages.submit("/new/yaml", typed({"data.train": name})).text)["data"]["train"] == name


def test_the_hub_token_is_neither_stored_nor_shown(pages, work, home, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", HUB_TOKEN)
    for route in ACTIONS:
        assert list(pages.errors(route, typed({"export.repo_id": HUB_TOKEN}))) == ["export.repo_id"]
    assert HUB_TOKEN not in pages.submit("/new/notebook", typed()).text + pages.get("/new").text
    write_status(RunFolder(home / "run"), Status("fit", "failed", Process.of(), error=f"it raised {HUB_TOKEN}"))
    work.write("home/run/job.log", f"$ ltune fit\nError: a library printed {HUB_TOKEN}\n")
    assert all(f"{words} hf_..." in pages.read("/run", path="run") for words in ("a library printed", "it raised"))
    for route in ("/run?path=run", "/run/download?path=run&file=job.log"):
        assert HUB_TOKEN not in pages.get(route).raise_for_status().text


@pytest.mark.parametrize(
    ("key", "values", "words"),
    [("data.train", "train.jsonl,../train.jsonl", "is outside"), ("module", "null,mine.Module", "--trust_code")],
)
def test_every_trial_of_a_sweep_is_held_to_the_same_rules(pages, key, values, words):
    fields = typed({"data.val_size": "1", "over.0": key, "over.0.values": values})
    assert words in pages.errors("/new/start", fields)["over.0.values"]
