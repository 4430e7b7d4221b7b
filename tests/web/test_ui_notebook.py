"""The notebook for Colab, run cell by cell in a folder that has nothing but it."""

import json
import os
import subprocess
import sys

import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.hub import TOKEN
from tests.support.models import tiny
from tests.support.pages import typed

pytestmark = pytest.mark.xdist_group("ui")


def downloaded(pages, changes):
    notebook = nbformat.reads(pages.submit("/new/notebook", typed(changes)).text, as_version=4)
    nbformat.validate(notebook)
    return notebook


def test_it_installs_trains_evaluates_merges_and_pushes(pages, work, hub, jobs, monkeypatch):
    hub.add_folder("team/base", tiny())
    prompt = '# %% markdown\n{{ x }} """ $HOME'
    changes = {"model.name_or_path": "team/base", "data.val_size": "2", "data.system_prompt": prompt}
    notebook = downloaded(pages, changes | {"export.repo_id": "me/tuned"})
    (colab := work.path / "colab").mkdir()
    installed = work.path / "installed"
    # pip leaves this environment alone, which has the dependencies already.
    for name, value in {"PIP_TARGET": installed, "PIP_NO_DEPS": 1, "PIP_NO_INDEX": 1, "HF_TOKEN": TOKEN}.items():
        monkeypatch.setenv(name, str(value))
    NotebookClient(notebook, resources={"metadata": {"path": colab}}).execute()

    assert (colab / "train.jsonl").read_bytes() == (work.path / "train.jsonl").read_bytes()
    assert json.loads((colab / "run/evaluation.json").read_text())["answered"] == 2
    assert prompt in json.loads((colab / "run/run.json").read_text())["sample"][0][1]
    pushed = hub.find("me/tuned", "main")
    assert pushed.private
    assert pushed.files["model.safetensors"] == (colab / "run/merged/model.safetensors").read_bytes()
    assert TOKEN not in nbformat.writes(notebook)

    check = "import ltune.config.presets as p; print(p.FOLDER, 'quickstart' in p.presets())"
    variables = os.environ | {"PYTHONPATH": str(installed)}
    assert subprocess.check_output([sys.executable, "-c", check], env=variables, text=True).split() == [
        str(installed / "ltune/presets"),
        "True",
    ]


def test_it_asks_for_what_it_cannot_carry_and_leaves_out_what_does_not_apply(pages, work):
    work.write("train.jsonl", " " * 3 * 2**20)
    cells = downloaded(pages, {"model.lora": "none", "model.quantization": "none"}).cells
    text = "\n".join(cell.source for cell in cells)
    assert f"for name in ['train.jsonl', '{tiny()}']" in text
    assert "TEST_FILE" in text
    assert '"run/model"' in text
    assert '"merged"' not in text
    for cell in cells:
        if cell.cell_type == "code" and not cell.source.startswith("%"):
            compile(cell.source, cell.id, "exec")
