"""Runs as the pages start, queue, stop and show them. The jobs are real processes."""

import io
import json
import os
import re
import shutil
import zipfile
from dataclasses import replace

import pytest

from ltune.run.folder import RunFolder
from ltune.run.status import Process, Status, write_status
from ltune.web.ui.outputs import downloads, zipped
from ltune.web.ui.run_view import RunView
from ltune.web.ui.workspace import Workspace
from tests.support.pages import Pages, filled_in, text_of, typed, until
from tests.support.release import RELEASES
from tests.support.runs import FULL, assert_same_run, chat, column, pairs, sums

pytestmark = pytest.mark.xdist_group("ui")
ENDLESS = {"trainer.max_steps": "100000"}


def start(pages, name, changes=None):
    assert pages.submit("/new/start", typed({"output_dir": name} | (changes or {}))).json() == {
        "go": f"/run?path={name}"
    }


@pytest.fixture
def released(work):
    """A finished and evaluated run, from the first release."""
    shutil.copytree(RELEASES / "0.1.0" / "run", work.path / "run")
    return work.path / "run"


def test_runs_wait_for_their_turn_and_train_as_their_commands_do(pages, work, jobs):
    start(pages, "first", ENDLESS)
    start(pages, "cancelled")
    start(pages, "last")
    pages.wait_for("first", "Training")
    assert [pages.state(name) for name in ("cancelled", "last")] == ["Queued", "Queued"]
    assert "Before it: first" in pages.read("/run", path="cancelled")
    assert "is busy" in pages.errors("/run/resume", path="last")[""]
    assert "is taken" in pages.errors("/new/start", typed({"output_dir": "last"}))["output_dir"]
    until(lambda: "Time left" in pages.read("/run", path="first") and "left" in pages.read("/"))

    pages.submit("/run/stop", path="cancelled")
    pages.wait_for("cancelled", "Stopped")
    pages.submit("/run/stop", path="first")
    pages.wait_for("last", "Finished")
    assert not (work.path / "cancelled/run.json").exists()
    assert f"Resume from step {column(work.path / 'first', 'step')[-1]:,.0f} " in pages.read("/run", path="first")

    assert "ltune fit --config last/config.yaml" in pages.read("/run", path="last")
    work.write("taken.yaml", pages.submit("/new/yaml", typed()).text)
    work.ltune("fit", "--config", "taken.yaml", "--output_dir", "shell")
    assert_same_run(work.path / "last", work.path / "shell")


def test_a_run_from_a_shell_appears_and_can_be_stopped_and_resumed(pages, work, jobs):
    process = work.start(*work.arguments({"trainer.max_steps": 100000, "trainer.enable_progress_bar": False}))
    try:
        until(lambda: (work.path / "run/metrics.csv").exists() and column(work.path / "run", "step"))
        assert "Training" in pages.read("/")
        assert re.search(r"Log \$ ltune fit .*10 read = .*started from a shell", pages.read("/run", path="run"))
        pages.submit("/run/stop", path="run")
        process.communicate(timeout=120)
    finally:
        process.kill()
    assert (process.returncode, pages.state("run")) == (143, "Stopped")
    saved = len(column(work.path / "run", "step"))
    assert "ltune fit --config run/config.yaml --output_dir run --ckpt_path last" in pages.read("/run", path="run")
    pages.submit("/run/resume", path="run")
    until(lambda: len(column(work.path / "run", "step")) > saved)
    pages.submit("/run/stop", path="run")
    pages.wait_for("run", "Stopped")
    steps = column(work.path / "run", "step")
    assert steps == list(range(1, len(steps) + 1))
    assert f"Resuming after step {saved}" in (work.path / "run/job.log").read_text()


def test_a_failed_run_shows_its_cause_and_keeps_its_settings(pages, work, jobs):
    start(pages, "run", {"data.train": "absent.csv", "model.lora.r": "3"})
    pages.wait_for("run", "Failed")
    assert "absent.csv" in pages.read("/run", path="run").partition("Training failed")[2][:200]
    form = pages.get("/new", params={"path": "run"}).text
    assert all(f'value="{text}"' in form for text in ("absent.csv", "3", "run"))


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        (
            "os.kill(os.getpid(), 9)",
            "It was killed, or the machine was restarted. The system kills a process when memory",
        ),
        ("{}['a']", "failed KeyError: 'a'"),
        ("raise ltune.UserError('The disk is full.')", "failed The disk is full."),
    ],
)
def test_each_way_of_failing_has_a_cause(work, jobs, monkeypatch, statement, cause):
    work.plug(f"import os\nclass Mine(ltune.Module):\n    def on_train_start(self): {statement}")
    start(pages := Pages(work.path, monkeypatch, trust_code=True), "run", {"module": "mine.Mine"})
    pages.wait_for("run", "Failed")
    assert cause in pages.read("/run", path="run")


def test_a_command_that_is_refused_as_it_is_read_has_a_cause(pages, work, jobs):
    start(pages, "run", {"trainer.max_epochs": "two"})
    pages.wait_for("run", "Failed")
    assert "max_epochs" in pages.read("/run", path="run").partition("Training failed")[2][:200]


@pytest.mark.parametrize(
    ("code", "state", "shown"),
    [(None, "Failed", "It was killed"), (2, "Failed", "It ended with code 2"), (143, "Stopped", "ltune fit")],
)
def test_a_run_that_the_last_release_queued_opens(pages, work, code, state, shown):
    work.write("run/job.json", json.dumps({"arguments": ["fit"], "queued": 1, "started": 1, "exit_code": code}))
    work.write("run/job.log", "$ ltune fit\n1/3\r2/3\r\x1b[AError: The disk is full.\n")
    assert pages.state("run") == state
    assert shown in (page := pages.read("/run", path="run"))
    assert "$ ltune fit Error: The disk is full." in page


def test_a_run_on_another_machine_is_training_while_it_holds_its_lock(pages, released):
    write_status(folder := RunFolder(released), Status("fit", "running", Process("other", os.getpid(), 1), step=3))
    with folder.locked():
        assert pages.state("run") == "Training"
        assert "another machine" in pages.errors("/run/stop", path="run")[""]
    assert "It was killed" in pages.read("/run", path="run")


def test_a_run_that_has_broken_down_says_why_and_does_not_offer_to_repeat_it(pages, released):
    folder = RunFolder(released)
    folder.write_record(replace(folder.read_record(), exported_step=None, breakdown="The loss rose. Lower the rate."))
    assert "Broken" in pages.read("/")
    page = pages.read("/run", path="run")
    assert "Training broke down The loss rose. Lower the rate." in page
    assert ("New run from this" in page, "Resume from" in page) == (True, False)
    assert "No weights to use" in pages.read("/run/results", path="run")
    assert "The loss rose" in pages.errors("/run/export", {"format": "merged"}, path="run")[""]


def test_a_download_is_of_one_export_though_another_replaces_it(pages, work, released):
    download = downloads(Workspace(work.path), RunView(Workspace(work.path), released))["adapter"]
    expected, parts = {f"adapter/{path.name}": path.read_bytes() for path in download.files}, zipped(download)
    first = next(parts)
    shutil.rmtree(download.path)
    with zipfile.ZipFile(io.BytesIO(b"".join([first, *parts]))) as archive:
        assert {name: archive.read(name) for name in archive.namelist()} == expected


def test_a_file_is_evaluated_under_any_name_and_encoding_and_what_is_left_out_is_shown(pages, work, jobs):
    work.fit({"trainer.max_steps": 1})
    rows = [*sums(2), {"prompt": "Привет", "response": "Да"}]
    text = "prompt,response\n" + "".join(f"{row['prompt']},{row['response']}\n" for row in rows)
    name = pages.put("/files", params={"name": "Q3: tickets.csv"}, content=text.encode("cp1251")).json()["name"]
    pages.submit("/run/evaluate", {"data": name, "data.encoding": "cp1251"}, path="run")
    pages.wait_for("run", "Finished")
    page = pages.read("/run/results", path="run", which="all")
    assert "Привет" in page
    assert re.search(r"Left out.{0,40}trained on.{0,20} 2 ", page), page
    assert "Name a file" in pages.errors("/run/evaluate", {"data": "{path: /other.csv}"}, path="run")["data"]


def test_a_run_of_the_first_release_opens(pages, released):
    assert "Finished 6 of 6" in pages.read("/")
    assert pages.get("/run", params={"path": "run"}).text.count("<polyline") >= 4
    page = pages.read("/run/results", path="run", which="all")
    for row in map(json.loads, (released / "predictions.jsonl").read_text().splitlines()):
        assert row["reference"] in page
    assert "Earlier weights" not in pages.read("/run/export", path="run")


@pytest.mark.parametrize("name", ["run.json", "metrics.csv", "config.yaml", "evaluation.json", "predictions.jsonl"])
def test_a_damaged_file_leaves_the_list_and_the_pages_standing(pages, released, name):
    (released / name).write_text("step,a\n[,x\n")
    assert "Runs 1" in pages.read("/")
    for route in ("/run", "/run/results", "/run/chat", "/run/export", "/new"):
        response = pages.get(route, params={"path": "run"})
        assert response.status_code == 200 or name in response.json()["errors"][""], route


def test_the_worst_rows_come_first_and_can_be_filtered(pages, released):
    rows = [
        {"source": "t", "line": n, "prompt": f"Q{n}.", "reference": "a", "tuned": "ab"[n % 2], "base": "ab"[n > 3]}
        | {"tuned_loss": n}
        for n in range(60)
    ]
    (released / "predictions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    scores = json.loads((released / "evaluation.json").read_text())
    (released / "evaluation.json").write_text(json.dumps(scores | {"answered": len(rows)}))

    def shown(**query):
        words = pages.read("/run/results", path="run", **query).split()
        return list(dict.fromkeys(int(word[1:-1]) for word in words if word[0] == "Q"))

    assert shown() + shown(page=1) == list(range(59, 0, -2))
    assert shown(which="worse") == [3, 1]
    assert shown(which="right", words=" q4") == [48, 46, 44, 42, 40, 4]
    assert "No row matches" in pages.read("/run/results", path="run", words="nothing")


def test_a_folder_is_downloaded_as_a_zip_file_of_the_same_bytes(pages, released):
    response = pages.get("/run/download", params={"path": "run", "file": "adapter"})
    assert response.headers["content-disposition"].endswith("run-adapter.zip")
    with zipfile.ZipFile(io.BytesIO(response.content)) as archive:
        ours = {name: archive.read(name) for name in archive.namelist()}
    assert ours == {f"adapter/{path.name}": path.read_bytes() for path in (released / "adapter").iterdir()}


@pytest.mark.slow
def test_exports_can_be_downloaded_and_are_marked_once_the_run_has_gone_on(pages, work, jobs):
    run = work.fit({"trainer.max_steps": 1})
    for kind in ("gguf", "gguf_adapter"):
        pages.submit("/run/export", {"format": kind, "gguf_type": "q8_0"}, path="run")
        pages.wait_for("run", "Finished")
        assert "The export is done" in pages.read("/run/export", path="run")
    files = [path.relative_to(run).as_posix() for path in run.rglob("*.gguf")]
    assert len(files) == 2
    for file in files:
        assert pages.get("/run/download", params={"path": "run", "file": file}).content == (run / file).read_bytes()
    (run / "metrics.csv").touch()  # as copying the folder might
    assert "Earlier weights" not in pages.read("/run/export", path="run")
    work.fit({"trainer.max_steps": 2}, "--ckpt_path", "last")
    page = pages.read("/run/export", path="run")
    assert all(f"{file} Earlier weights" in page for file in files)
    assert "adapter.zip The LoRA adapter" in page


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (pairs(8), {"objective": "dpo"}),
        ([{"text": f"Hello {n} there"} for n in range(8)], FULL),
        ([chat("Hello", "there", f"What is {n}?", "It is") for n in range(8)], {"export.weights": "best"}),
        (sums(8), {"optimizer.lr": "auto", "data.val_score": "auto"}),
    ],
)
def test_each_kind_of_run_has_its_pages_and_can_start_another(pages, work, rows, options):
    work.write("train.jsonl", rows)
    work.fit(options | {"data.val_size": 2})
    work.ltune("evaluate", "run")
    assert "Finished 2 of 2" in pages.read("/")
    assert "The weights of step" in pages.read("/run/results", path="run", which="all")
    assert "Earlier weights" not in pages.read("/run/export", path="run")
    assert "Validation loss" in pages.read("/run", path="run")
    fields = filled_in(pages.get("/new", params={"path": "run"}).text)
    assert "Rows 6 + 2 to validate" in pages.panel("preview", fields)


def test_a_comparison_is_that_of_the_command(pages, work):
    work.write("train.jsonl", sums(8))
    for name, rate in (("slow", 0.001), ("fast", 0.01)):
        work.fit({"optimizer.lr": rate, "data.val_size": 2, "trainer.max_steps": 1}, name=name)
        work.ltune("evaluate", name, "--max_new_tokens", 2)
    shown = text_of(pages.get("/compare/tables", params={"path": ["slow", "fast"]}).json()["html"])
    assert "optimizer.lr 0.001 0.01" in shown
    printed = work.ltune("compare", "slow", "fast").partition("Curves")[0]
    assert " ".join(printed.replace(f"{work.path}/", "").split()) == shown
    assert "Tick from 2 to 6" in pages.get("/compare", params={"path": "slow"}).text
