"""In Chromium: going on from a run, sweeps, and states that are true."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
from playwright.sync_api import expect

from ltune.errors import Stopped
from ltune.run.config_file import read_config
from ltune.run.folder import RunFolder
from ltune.run.stamp import stamped_modelfile
from ltune.run.status import Process, Status, write_status
from ltune.sweep.halving import Halving
from tests.support.browser import IN_CHROMIUM, click, error, field, fill, start
from tests.support.pages import filled_in, typed
from tests.support.runs import FULL, PLAIN, SGD, assert_same_run, column, saved_config, sums

pytestmark = IN_CHROMIUM


def run_it(work, page, submitted, button):
    """Presses the button, and then does what the queue would."""
    start(page, button)
    work.ltune(*submitted.pop())


def listed(page):
    return page.locator("tbody tr:visible td > a")


def test_a_finished_run_trains_longer_and_its_old_results_say_so(work, stored, visit, page, submitted):
    visit("/run", path="run")
    click(page, "Train longer", "link")
    click(page, "Train on")
    expect(error(page, "trainer.max_epochs")).to_contain_text("That ends at step 6")
    fill(page, {"trainer.max_epochs": 3, "optimizer.lr": "1e-3"})
    expect(page.locator("#changes code").last).to_contain_text("last --trainer.max_epochs=3 --optimizer.lr=0.001")
    run_it(work, page, submitted, "Train on")
    assert (column(stored, "step")[-1], saved_config(stored)["optimizer.lr"]) == (9, 1e-3)
    visit("/run/export", path="run")
    stale = page.locator("#downloads li", has_text="Earlier weights").locator("a")
    expect(stale).to_have_text(["evaluation.json", "predictions.jsonl"])

    click(page, "Results", "link")
    expect(page.locator("#evaluation")).to_contain_text("The last evaluation was of other weights")
    page.locator("#kept a").click()
    expect(page.locator("#evaluation")).to_contain_text(re.compile("Earlier weights.*step 6", re.S))
    expect(page.locator("#rows tbody").first).to_be_visible()


@pytest.mark.slow
def test_a_run_goes_on_from_an_earlier_step(work, visit, page, submitted):
    options = PLAIN | {"model.quantization": None, "checkpoint.every": 1, "checkpoint.keep": 3}
    run = work.fit(options)
    whole = shutil.copytree(run, work.path / "whole")
    visit("/run/resume", path="run")
    page.get_by_label("From step").select_option("1")
    expect(page.locator("#would-run")).to_contain_text("--ckpt_path run/checkpoints/step-000001.ckpt")
    run_it(work, page, submitted, "Train on")
    assert "Resuming after step 1" in work.stderr
    assert_same_run(run, whole)


def test_after_a_nan_from_a_shell_the_main_button_lowers_the_rate(work, visit, page, submitted):
    work.write("run/job.log", "$ ltune fit\nAn older command wrote this.\n")
    options = PLAIN | SGD | {"optimizer.lr": 1e30, "trainer.gradient_clip_val": 0, "model.quantization": None}
    assert "the run stops before that update" in work.fit_error(options | {"checkpoint.every": "never"})
    visit("/run", path="run")
    expect(page.get_by_role("log")).to_contain_text(re.compile("An older.*10 read.*Error: .*the run stops", re.S))
    write_status(RunFolder("run"), Status("evaluate", "finished", Process.of()))  # no later command hides it
    visit("/run", path="run")
    expect(page.locator("#state")).to_have_text("Diverged")
    expect(page.locator("#output")).to_contain_text("kept no log")
    expect(page.get_by_text("An older command")).to_be_hidden()
    expect(page.locator("main .primary")).to_have_text("Resume with a lower rate")
    page.locator("main .primary").click()
    expect(field(page, "optimizer.lr")).to_have_value("3.3e+29")
    fill(page, {"optimizer.lr": 0.01})
    run_it(work, page, submitted, "Resume")
    visit("/run", path="run")
    expect(page.locator("#state")).to_have_text("Finished")


@pytest.mark.slow
def test_a_run_that_its_time_limit_has_ended_says_so_and_goes_on_with_more(work, visit, page, submitted):
    run = work.fit(PLAIN | {"trainer.max_time": {"microseconds": 1}, "model.quantization": None})
    visit("/run", path="run")
    expect(page.locator("#state")).to_have_text("Ended early")
    expect(page.locator("#ended")).to_contain_text(re.compile(r"at step \d of 3\. trainer.max_time is up"))
    click(page, "train on", "link")
    click(page, "Train on")
    expect(error(page)).to_contain_text("It would end at once")
    fill(page, {"trainer.max_time": ""})
    run_it(work, page, submitted, "Train on")
    assert (column(run, "step"), RunFolder(run).read_record().early_end) == ([1, 2, 3], None)


@pytest.mark.slow
def test_a_next_stage_starts_from_the_weights(work, stored, visit, page, submitted):
    visit("/run", path="dpo")
    click(page, "Next stage", "link")
    expect(page.get_by_label("Preferences")).to_be_checked()
    page.get_by_label("Answers").first.check()
    fill(page, {"data.train": "train.jsonl", "trainer.max_steps": 1, "output_dir": "third"})
    run_it(work, page, submitted, "Start training")
    assert read_config("third/config.yaml").objective == "next_token"
    copy, original = (work.path / folder / "adapter_model.safetensors" for folder in ("third/parent", "dpo/adapter"))
    assert copy.read_bytes() == original.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("export", ["model", "merged"])
def test_a_next_stage_of_a_whole_model_takes_it_as_its_base(work, stored, visit, page, submitted, export):
    over_another = {"model.name_or_path": "base", "model.adapter": {"name_or_path": "run/adapter", "merge": True}}
    work.fit(PLAIN | {"trainer.max_steps": 1} | (FULL if export == "model" else over_another), name="first")
    visit("/run", path="first")
    click(page, "Next stage", "link")
    if export == "merged":
        expect(page.locator("main")).to_contain_text("Export a merged model")
        work.ltune("export", "first", "--format", "merged")
        page.reload()
    expect(field(page, "model.name_or_path")).to_have_value(f"first/{export}")
    fill(page, {"output_dir": "second"})
    run_it(work, page, submitted, "Start training")
    model = read_config("second/config.yaml").model
    assert (model.name_or_path, model.adapter) == (str(work.path / "first" / export), None)
    assert column(work.path / "second", "train/loss") < column(work.path / "first", "train/loss")


def test_a_run_is_renamed_and_then_deleted_without_the_users_files(work, stored, visit, page):
    mine = ["notes.txt", "adapter/rows.jsonl", "checkpoints/mine.ckpt", "evaluations/mine/rows.csv"]
    mine += ["adapter/backup.safetensors", "adapter/my_config.json", "adapter/mine.jinja", "gguf/model-pruned.gguf"]
    for name in mine:
        work.write(f"run/{name}", "mine")
    (stored / "merged").symlink_to(work.path / "base")
    visit("/run", path="run")
    click(page, "Rename", "link")
    for name, words in (("dpo", "is taken"), ("../out", "is outside"), ("dpo/in", "inside another run")):
        fill(page, {"name": name})
        click(page, "Rename")
        expect(error(page, "name")).to_contain_text(words)
    fill(page, {"name": "run"})
    start(page, "Rename")
    click(page, "Rename", "link")
    fill(page, {"name": "old/first"})
    click(page, "Rename")
    expect(page.locator("h1")).to_contain_text(re.compile(r"old/first\s+Finished"))

    click(page, "Delete", "link")
    expect(page.locator("#delete")).to_contain_text("old/first/adapter/rows.jsonl")
    folder = work.path / "old/first"
    assert (folder / "run.json").exists()
    click(page, "Delete for good")
    expect(listed(page)).to_have_text(["dpo"])
    left = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file() or path.is_symlink()}
    assert left == {*mine, "merged"}
    assert all((work.path / name).exists() for name in ("base/model.safetensors", "train.jsonl"))


def test_a_run_that_is_busy_or_that_another_reads_stays(work, stored, pages):
    config = work.path / "dpo/config.yaml"
    config.write_text(config.read_text().replace(f"{work.path}/pairs.jsonl", f"{stored}/predictions.jsonl"))
    write_status(RunFolder("dpo"), Status("evaluate", "running", Process.of()))
    for name, words in (("run", "dpo reads files in run"), ("dpo", "is busy")):
        assert words in pages.errors("/run/delete", path=name)[""]
        assert words in pages.errors("/run/rename", {"name": "other"}, path=name)["name"]
        assert (work.path / name / "run.json").exists()


def test_a_run_stays_that_a_waiting_sweep_will_try(work, stored, pages):
    arguments = ["sweep", "--config", "grid/config.yaml", "--over", "model.name_or_path=base,run/merged"]
    write_status(RunFolder("grid"), Status("sweep", "queued", Process.of(), arguments=arguments))
    assert "grid reads files in run" in pages.errors("/run/delete", path="run")[""]


@pytest.mark.parametrize("edit", ["", "PARAMETER temperature 0\n"])
def test_a_modelfile_is_deleted_unless_it_was_edited(work, stored, pages, edit):
    work.write("run/gguf/Modelfile", stamped_modelfile("FROM ./model-f16.gguf\n") + edit)
    pages.post("/run/delete", params={"path": "run"})
    assert ((stored / "run.json").exists(), (stored / "gguf/Modelfile").exists()) == (False, bool(edit))


def test_a_run_inside_another_folder_of_ltunes_holds_it_in_place(work, pages):
    write_status(RunFolder("outer"), Status("fit", "failed", Process.of()))
    write_status(RunFolder("outer/inner"), Status("fit", "running", Process.of()))
    assert "outer/inner is busy" in pages.errors("/run/rename", {"name": "other"}, path="outer")["name"]


def test_the_users_config_in_the_folder_of_a_failed_start_is_neither_run_nor_replaced(work, pages, submitted):
    config = Path(work.config(name="mine/config"))
    text = config.read_text()
    write_status(RunFolder("mine"), Status("fit", "failed", Process.of(), error="It was killed."))
    assert "Start again" not in pages.read("/run", path="mine")
    assert not filled_in(pages.get("/new", params={"path": "mine"}).text)["output_dir"]
    assert "is taken" in pages.errors("/new/start", typed({"output_dir": "mine"}))["output_dir"]
    assert config.read_text() == text


@pytest.mark.slow
def test_a_new_run_starts_from_the_same_adapter_though_the_original_has_changed(work, stored, pages):
    def form():
        return filled_in(pages.get("/new", params={"path": "dpo"}).text)

    assert form()["model.adapter.name_or_path"] == "run/adapter"
    shutil.copy("dpo/adapter/adapter_model.safetensors", "run/adapter")
    assert form()["model.adapter.name_or_path"] == "dpo/parent"
    pages.submit("/run/rename", {"name": "moved"}, path="run")
    assert "learns to prefer" in pages.submit("/new/preview", form()).text


@pytest.mark.parametrize(
    "key, value",
    [("data.train", "train.jsonl"), ("data.train.0.path", "*.jsonl"), ("data.val", "{path: train.jsonl, fraction: 1}")],
)
def test_a_sweep_over_another_folders_files_does_not_take_their_namesakes(work, pages, submitted, key, value):
    def write(origin):
        identity, given = {"--over": [[key, [value]]]}, [str(origin), json.dumps(work.values({"data.val_size": 2}))]
        state = {"format_version": 2, "identity": identity, "date": None, "marks": {}, "given": given}
        work.write(f"{origin}/sweep/sweep.json", json.dumps(state))

    work.write("exp/train.jsonl", sums(4))
    write(work.path / "exp")
    assert "where the same command goes on" in pages.read("/run", path="exp/sweep")
    assert "cannot be resumed" in pages.errors("/run/resume", path="exp/sweep")[""]
    assert f"{work.path}/exp/" in filled_in(pages.get("/new", params={"path": "exp/sweep"}).text)["over.0.values"]
    write(work.path)
    assert "Resume the sweep" in pages.read("/run", path="sweep")


@pytest.mark.slow
def test_a_sweep_starts_from_the_form_and_is_one_entry_with_a_winner(work, stored, visit, page, submitted):
    visit("/new", path="run")
    page.get_by_text("Try several values").click()
    fill(page, {"trainer.max_steps": 2, "output_dir": "sweep", "over.0": "optimizer.lr", "over.0.values": "1e-4, 1e2"})
    expect(error(page, "over.0.values")).to_contain_text("Did you mean 1e-2?")
    fill(page, {"over.0.values": "1e-4, 1e-3, 1e-2"})
    run_it(work, page, submitted, "Start 3 trials")
    visit("/")
    expect(listed(page)).to_have_count(3)
    expect(page.locator("#run-sweep")).to_contain_text("A sweep of 3 trials, won by 3-lr=1e-2")
    click(page, "sweep", "link")
    expect(page.locator("#trials .badge")).to_have_text(["Dropped", "Finished", "Winner"])
    expect(page.locator("#winner")).to_contain_text("1e-2 is the highest optimizer.lr")
    click(page, "New sweep from this", "link")
    expect(field(page, "over.0.values")).to_have_value("1e-4,1e-3,1e-2")
    visit("/run/delete", path="sweep")
    click(page, "Delete for good")
    expect(listed(page)).to_have_count(2)
    assert not (work.path / "sweep").exists()


def test_each_trial_has_its_own_state_and_only_the_sweep_stops_or_resumes(work, stored, visit, page, pages, submitted):
    """The first round of five is over. Of the three that go on, one trains."""
    marks, values = {}, ["0.1", "0.2", "0.3", "0.4", "0.5"]
    for number, value in enumerate(values, 1):
        name, fault = f"{number}-lr={value}", ["The loss is nan.", True] if number == 5 else None
        folder = RunFolder(shutil.copytree(stored, work.path / "sweep" / name))
        folder.write_record(replace(folder.read_record(), exported_step=None))
        marks[name] = {0: {"step": 2, "scores": None if fault else {"val/loss": number}, "fault": fault}}
    identity = {"--over": [["optimizer.lr", values]], "--factor": 2}
    work.write(
        "sweep/sweep.json", json.dumps({"format_version": 2, "identity": identity, "date": None, "marks": marks})
    )
    shutil.copy(work.path / "config.yaml", "sweep")
    busy = {"sweep": "sweep", "sweep/1-lr=0.1": "fit"}
    for name, command in busy.items():
        write_status(RunFolder(name), Status(command, "running", Process.of(), step=2))
    visit("/run", path="sweep")
    expect(page.locator("#trials .badge")).to_have_text(["Training", "Waiting", "Waiting", "Dropped", "Diverged"])
    expect(page.get_by_role("button", name="Stop the sweep")).to_be_visible()
    for name in ("1-lr=0.1", "2-lr=0.2", "4-lr=0.4"):
        visit("/run", path=f"sweep/{name}")
        expect(page.locator("#deeds > *")).to_have_text(["Go to the sweep", "New run from this"])
    assert "only with its whole sweep" in pages.errors("/run/stop", path="sweep/2-lr=0.2")[""]

    for name, command in busy.items():
        write_status(RunFolder(name), Status(command, "stopped", Process.of(), step=2))
    for name in ("sweep/2-lr=0.2", "sweep"):  # without a page's log, that config.yaml is the user's
        assert "cannot be resumed by itself" in pages.errors("/run/resume", path=name)[""]
    work.write("sweep/job.log", "")
    visit("/run", path="sweep")
    with page.expect_response("**/run/resume*"):
        click(page, "Resume the sweep")
    over = f"optimizer.lr={','.join(values)}"
    assert submitted == [["sweep", "--config", "sweep/config.yaml", "--output_dir", "sweep", "--over", over]]


def test_a_sweep_from_a_shell_in_another_folder_has_a_log_and_resumes(work, visit, page, pages, submitted, monkeypatch):
    options = {"model.quantization": None, "data.train": "rows.jsonl", "data.val_size": 2, "output_dir": "."}
    work.write("sweep/rows.jsonl", sums(10))
    config = work.config(PLAIN | options, "sweep/config")
    with monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.chdir("sweep")
        patch.setattr(Halving, "run", Mock(side_effect=Stopped(2)))
        work.ltune("sweep", "--config", config, "--trainer.max_steps", 1, "--over", "optimizer.lr=1e-4,1e-2")
    visit("/run", path="sweep")
    expect(page.get_by_role("log")).to_contain_text(re.compile("ltune sweep.*10 read.*The sweep has stopped", re.S))
    with page.expect_response("**/run/resume*"):
        click(page, "Resume the sweep")
    work.ltune(*submitted.pop())
    expect(page.locator("#winner")).to_contain_text("2-lr=1e-2 has won")
    assert column(work.path / "sweep/2-lr=1e-2", "step") == [1]
    assert filled_in(pages.get("/new", params={"path": "sweep"}).text)["data.train"] == "sweep/rows.jsonl"

    page.close()
    state = work.path / "sweep/sweep.json"
    stored = json.loads(state.read_text())
    stored["given"][1] += "module: mine.Module\n"
    state.write_text(json.dumps(stored | {"marks": {}}))
    assert "--trust_code" in pages.errors("/run/resume", path="sweep")["module"]
    pages.submit("/run/delete", path="sweep")
    assert {"config.yaml", "rows.jsonl"} == {path.name for path in (work.path / "sweep").iterdir()}


@pytest.mark.slow
def test_a_sweep_from_the_page_stops_and_resumes_as_a_process(work, stored, pages, jobs):
    sweep = {"over.0": "optimizer.lr", "over.0.values": "1e-3,auto", "trainer.max_steps": "40", "data.val_size": "2"}
    texts = {"model.name_or_path": "base", "data.train": "train.jsonl", "trainer.logger": "false", "output_dir": "s"}
    pages.submit("/new/start", texts | sweep)
    pages.wait_for("s", "Sweeping")
    pages.submit("/run/stop", path="s")
    pages.wait_for("s", "Stopped")
    pages.submit("/run/rename", {"name": "moved"}, path="s")
    pages.submit("/run/resume", path="moved")
    pages.wait_for("moved", "Finished")
    assert "has won" in pages.read("/run", path="moved")
    assert column(work.path / "moved/1-lr=1e-3", "step") == list(range(1, 41))


def test_the_list_keeps_the_validation_loss_and_the_queues_order_and_sorts_and_filters(work, stored, visit, page):
    rows = "".join(f"{step},0.125,{0.5 if step == 9 else ''},{'1' * 80}\n" for step in range(1, 900))
    work.write("run/metrics.csv", f"step,train/loss,val/loss,tokens\n{rows}")
    for name in ("run 10", "run 9"):
        write_status(RunFolder(name), Status("fit", "queued", Process.of()))
    visit("/")
    expect(page.locator("#run-run td").nth(5)).to_have_text("0.5000")
    assert listed(page).all_text_contents()[:2] == ["run 10", "run 9"]
    expect(page.locator("[id='run-run 9']")).to_contain_text("2 of 2 in line")
    page.get_by_label("Compare dpo").check()
    for title, order in (("Run", ["dpo", "run", "run 9", "run 10"]), ("Train loss", ["run", "dpo", "run 10", "run 9"])):
        page.locator("thead").get_by_role("link", name=title).click()
        expect(listed(page)).to_have_text(order)
    click(page, "Train loss", "link")
    expect(listed(page)).to_have_text(["dpo", "run", "run 10", "run 9"])
    expect(page.get_by_label("Compare dpo")).to_be_checked()
    page.get_by_label("Filter the runs").fill("queued  9")
    expect(listed(page)).to_have_text(["run 9"])
