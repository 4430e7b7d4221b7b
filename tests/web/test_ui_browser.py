"""The main journeys, in Chromium, against the real `ltune ui`."""

import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from contextlib import contextmanager

import psutil
import pytest
import yaml
from playwright.sync_api import expect

from ltune.run.folder import RunFolder
from ltune.run.status import Process, Status, write_status
from tests.support.browser import IN_CHROMIUM, MARKUP, click, field, start, upload
from tests.support.models import tiny
from tests.support.pages import until
from tests.support.release import RELEASES
from tests.support.runs import column

pytestmark = IN_CHROMIUM


@contextmanager
def served(work, page):
    command = [sys.executable, "-m", "ltune", "ui", "--port", "0"]
    with subprocess.Popen(command, cwd=work.path, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            address = server.stdout.readline().strip()
            assert re.fullmatch(r"http://127\.0\.0\.1:\d+/\?token=\w{48}", address)
            page.goto(address)
            yield
            assert not any("libtorch" in part.path for part in psutil.Process(server.pid).memory_maps())
        finally:
            os.killpg(server.pid, signal.SIGINT)  # as Ctrl-C does


def test_from_a_file_to_a_tuned_model(work, hub, jobs, page):
    hub.add_folder("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())
    rows = "".join(f"Hello {MARKUP} {n},a\nWhat is {n}?,b\n" for n in range(15))
    file = work.write(f".downloads/{MARKUP}.csv", f"text,team\n{rows}")
    (sheet := work.path / ".downloads/Q3: tickets.csv").write_bytes(b"text,team\n" + "Привет,a\n".encode("cp1251"))
    preview = page.locator("#preview")
    with served(work, page):
        expect(page.get_by_role("heading", name="No runs yet")).to_be_visible()
        click(page, "New run", "link")
        expect(page.locator("#model")).to_contain_text(" free ")
        upload(page, "data.train", sheet)
        expect(field(page, "data.train.encoding")).to_have_accessible_description(re.compile("is not UTF-8"))
        field(page, "data.train.encoding").select_option("cp1251")
        expect(page.locator("#rows")).to_contain_text("Привет")
        upload(page, "data.train", file)
        expect(field(page, "data.train.encoding")).to_have_value("")
        expect(page.locator("#rows")).to_contain_text(f"Hello {MARKUP}")
        expect(preview).to_contain_text("Choose the columns")
        page.get_by_label("Prompt", exact=True).select_option("text")
        page.get_by_label("Response", exact=True).select_option("team")
        expect(preview.locator("mark").nth(1)).to_have_text(re.compile(r"^[ab]<\|im_end\|>$"))

        page.get_by_label("Batch size").fill("four")
        page.get_by_label("Held out").fill("2")
        page.get_by_label(re.compile("^Name")).fill("base")
        expect(page.get_by_label("Batch size")).to_have_accessible_description(re.compile("must be an integer"))
        page.reload()
        expect(page.get_by_label("Batch size")).to_have_value("four")
        page.get_by_label("Batch size").fill("14")
        expect(preview).to_contain_text(re.compile(r"Rows\s*28.*Steps\s*2(?!\d)", re.DOTALL))
        with page.expect_download() as download:
            click(page, "Download YAML")
        data = yaml.safe_load(download.value.path().read_text())["data"]
        assert (data["train"], data["columns"]) == (f"data/{MARKUP}.csv", {"prompt": "text", "response": "team"})

        start(page, "Start training")

    with served(work, page):
        page.get_by_role("link", name="base", exact=True).click()
        expect(page.locator("#state")).to_have_text("Finished")
        expect(page.get_by_role("img", name="Loss by step")).to_be_visible()
        click(page, "Results", "link")
        page.get_by_label("At most").fill("1")
        upload(page, "data", work.write(".downloads/a b.csv", "text,team\nHello,a\nWhat,b\n"))
        command = "ltune evaluate base --data 'data/a b.csv' --max_examples 1"
        expect(page.locator("#evaluate code")).to_have_text(command)
        click(page, "Evaluate")
        expect(page.locator("#rows tbody")).to_have_count(1)
        expect(page.locator("#evaluation")).to_contain_text("Exact match")
        assert command in (work.path / "base/job.log").read_text()

        click(page, "Chat", "link")
        page.get_by_label("Max tokens").fill("4")
        page.get_by_label("Your message").fill(MARKUP)
        page.keyboard.press("Enter")
        expect(page.locator(".asked")).to_have_text(MARKUP)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        for model, flags in (("base", ["--base"]), ("tuned", [])):
            answer = work.ltune("generate", "base", "--prompt", MARKUP, "--max_new_tokens", 4, *flags)
            assert page.locator(f".{model} span").last.text_content().strip() == answer.strip()

        click(page, "Export", "link")
        click(page, "Export")
        with page.expect_download() as download:
            click(page, "merged.zip", "link")
        assert "merged/model.safetensors" in zipfile.ZipFile(download.value.path()).namelist()


DEAF = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, signals := {signal.SIGTERM, signal.SIGINT})
print()
while True:
    print(signal.sigwait(signals).name)
"""


@pytest.fixture
def deaf():
    with subprocess.Popen([sys.executable, "-uc", DEAF], stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        yield process
        process.kill()


@pytest.mark.parametrize("clicks", [2, 1], ids=["double click", "two clicks"])
def test_a_second_click_on_stop_and_save_does_not_press_what_comes_next(work, page, deaf, clicks):
    """A process that only takes note of signals stands for a run that takes its time to save."""
    shutil.copytree(RELEASES / "0.1.0" / "run", work.path / "run")
    write_status(RunFolder(work.path / "run"), Status("fit", "running", Process.of(deaf.pid), step=1))
    with served(work, page):
        page.goto(f"{page.url}run?path=run")
        page.get_by_role("button", name="Stop and save").hover()
        page.mouse.down()
        page.mouse.up()
        end = page.get_by_role("button", name="Stop now, unsaved")
        expect(end).to_be_visible()
        if clicks == 2:
            end.hover()  # wherever it has appeared
        page.evaluate("document.addEventListener('submit', () => (window.submitted = true))")
        page.mouse.down(click_count=clicks)
        page.mouse.up(click_count=clicks)
        assert (page.evaluate("window.submitted"), deaf.stdout.readline()) == (None, "SIGTERM\n")
        end.click()
        assert deaf.stdout.readline() == "SIGINT\n"


@pytest.mark.slow
def test_a_run_outlives_the_server_and_stops_and_resumes_with_a_click(work, jobs, page):
    work.config({"trainer.max_steps": 100000}, name="run/config")
    work.write("run/job.json", '{"arguments": ["fit"], "queued": 1, "exit_code": 143}')
    with served(work, page):
        page.get_by_role("link", name="run", exact=True).click()
        click(page, "Start again")
        expect(page.locator("#state")).to_have_text("Training")
    expect(page.locator("#offline")).to_contain_text("Runs go on without it")
    reached = len(column(work.path / "run", "step"))
    until(lambda: len(column(work.path / "run", "step")) > reached)

    with served(work, page):
        page.get_by_role("link", name="run", exact=True).click()
        expect(page.locator("#figures")).to_contain_text("Time left")
        click(page, "Stop and save")
        expect(page.locator("#state")).to_have_text("Stopped")
        saved = len(column(work.path / "run", "step"))
        click(page, f"Resume from step {saved:,}")
        expect(page.get_by_role("log")).to_contain_text(f"Resuming after step {saved}")


@pytest.mark.slow
def test_the_keyboard_is_enough_and_a_narrow_window_holds_each_page(work, page):
    for name in ("first", MARKUP + "long" * 20):
        shutil.copytree(RELEASES / "0.1.0" / "run", work.path / name)
    page.set_viewport_size({"width": 360, "height": 700})
    with served(work, page):
        home = page.url
        for route in ("", "run", "run/results", "run/chat", "run/export", "run/resume", "run/rename", "run/delete"):
            page.goto(f"{home}{route}?path={name}")
            expect(page.locator("main")).to_contain_text(MARKUP)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, route

        page.goto(home)
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")  # skips to the content
        for key in (*["Tab"] * 6, "Space", "Tab", "Tab", "Space", "Enter"):
            page.keyboard.press(key)
        expect(page.get_by_role("heading", name="Compare 2 runs")).to_be_visible()
        expect(page.get_by_role("img", name="train/loss by step").locator("polyline")).to_have_count(2)
        for route in (page.url, f"{home}new"):
            page.goto(route)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, route
