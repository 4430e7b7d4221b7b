"""Driving the pages in Chromium."""

import re
import shutil

import pytest

IN_CHROMIUM = [
    pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH"),
    pytest.mark.xdist_group("ui"),
]
MARKUP = "<img src=x>"
"""If a page took this for an element, it would ask for x, and the browser would report that."""
PATIENCE_MS = 120_000


def click(page, name, role="button"):
    page.get_by_role(role, name=name).first.click()
    page.wait_for_load_state()  # a locator waits until the page is shown, but the keyboard and `evaluate` do not


def field(page, name):
    return page.locator(f"[name='{name}']")


def error(page, name=""):
    return page.locator(f"[data-error='{name}']")


def fill(page, texts):
    for name, text in texts.items():
        field(page, name).fill(str(text))


def choose(button, files):
    with button.page.expect_file_chooser() as chooser:
        button.click()
    chooser.value.set_files(files)


def upload(page, name, file):
    choose(page.locator(f"[data-source='{name}']").get_by_role("button", name="Upload a file"), file)


def start(page, button):
    """Waits for the run's page, to which the script goes once the server has answered."""
    click(page, button)
    page.wait_for_url(re.compile(r"/run\?path="))
