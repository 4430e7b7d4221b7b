import io
import re
import shlex
import shutil
from contextlib import nullcontext, suppress

import pytest

import ltune
from tests.exporting.programs import needs
from tests.support.models import tiny
from tests.support.reference import DOCS, current, tables
from tests.support.runs import slow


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


@pytest.mark.parametrize(
    "page",
    [
        *("../README.md", "config.md", "data.md", "evaluate-and-export.md", "export.md", "other-trainers.md"),
        *slow("sweep.md"),
    ],
)
def test_the_commands_on_a_page_run(work, hub, monkeypatch, page):
    """With a tiny model behind the real one's name, and small files behind theirs."""
    hub.add_folder("HuggingFaceTB/SmolLM2-135M-Instruct", tiny())
    (work.path / "configs").symlink_to(DOCS.parent / "configs")
    for name in ("tickets.csv", "test.csv", "questions.csv"):
        work.write(name, "text,team\n" + "".join(f"Hello {n},{'ab'[n % 2]}\n" for n in range(6)))
    work.write("mine.yaml", "optimizer: {schedule: linear}")
    work.write("recipe.yaml", f"{{model_name_or_path: {tiny()}, use_peft: true, dataset_mixer: {{team/chat: 1}}}}")
    options = {"data.train": "tickets.csv", "data.columns": {"prompt": "text", "response": "team"}, "data.val_size": 2}
    work.config(options, name="base")
    if page == "export.md":
        needs("llama-quantize")
    if page.endswith("export.md"):
        shutil.copytree(work.fit(options, name="runs/mine"), "runs/other")
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n"))
    blocks = "".join(re.findall(r"```sh\n(.*?)```", (DOCS / page).read_text(), re.DOTALL))
    commands = [
        shlex.split(line.partition(" > ")[0], comments=True) for line in blocks.replace("\\\n", "").splitlines()
    ]
    commands = [words[1:] for words in commands if words[:1] == ["ltune"]]
    assert commands
    for command in commands:
        with suppress(SystemExit) if "--print_config" in command else nullcontext():
            work.ltune(*command)
        result = (
            (work.path / command[command.index("--output") + 1]).read_text() if "--output" in command else work.stdout
        )
        assert result, command
