"""Driving the pages in Chromium."""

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
    page.wait_for_load_state()  # Playwright also types into a page that is not shown yet


def field(page, name):
    return page.locator(f"[name='{name}']")


def error(page, name=""):
    return page.locator(f"[data-error='{name}']")


def fill(page, texts):
    for name, text in texts.items():
        field(page, name).fill(str(text))


def upload(page, name, file):
    page.locator(f"[data-source='{name}'] [type=file]").set_input_files(file)
