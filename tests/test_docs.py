import re

import pytest

import ltune
from tests.support.reference import DOCS, current, tables


@pytest.mark.parametrize("name", tables())
def test_generated_tables_are_in_step_with_the_code(name):
    assert (DOCS / name).read_text() == current(name), "run `python -m tests.support.reference`"


def test_every_public_name_exists_and_is_documented():
    page = (DOCS / "python.md").read_text()
    assert all(getattr(ltune, name) and f"`{name}" in page for name in ltune.__all__)


def test_links_lead_somewhere():
    for page in [DOCS.parent / "README.md", *DOCS.glob("*.md")]:
        for target in re.findall(r"\]\((?!https:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
