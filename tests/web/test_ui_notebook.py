"""The notebook for Colab, run cell by cell in a folder that has nothing but it."""

import base64
import io
import json
import os
import re
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path

import datasets
import nbformat
import pytest
from nbclient import NotebookClient

from tests.support.hub import TOKEN
from tests.support.models import tiny
from tests.support.pages import typed
from tests.support.runs import sums

pytestmark = pytest.mark.xdist_group("ui")


def downloaded(pages, changes):
    notebook = nbformat.reads(pages.submit("/new/notebook", typed(changes)).text, as_version=4)
    nbformat.validate(notebook)
    return notebook


def carried(notebook):
    """The user's files, and the wheel."""
    packed = re.findall(r"(?m)^    '(.*)': \"(.*)\",$", notebook.cells[1].source)
    (_, wheel), *files = [(name, zlib.decompress(base64.b64decode(content))) for name, content in packed]
    return dict(files), zipfile.ZipFile(io.BytesIO(wheel))


@pytest.fixture
def kernel(request, work, monkeypatch):
    """Its interpreter. `tox -e colab` gives one with Colab's versions, in which pip does all that it would there."""
    if not (python := os.environ.get("LTUNE_KERNEL_PYTHON")):
        request.getfixturevalue("jobs")
        # pip leaves this environment alone, which has the dependencies already.
        for name, value in {"PIP_TARGET": work.path / "installed", "PIP_NO_DEPS": 1, "PIP_NO_INDEX": 1}.items():
            monkeypatch.setenv(name, str(value))
        return sys.executable
    command = [python, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    work.write("jupyter/kernels/python3/kernel.json", json.dumps({"argv": command, "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(work.path / "jupyter"))
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return python


@pytest.mark.slow
def test_it_installs_trains_evaluates_pushes_and_merges(pages, work, hub, kernel, monkeypatch):
    hub.add_folder("team/base", tiny())
    prompt = '# %% markdown\n{{ x }} """ $HOME'
    changes = {"model.name_or_path": "team/base", "data.val_size": "2", "data.system_prompt": prompt}
    notebook = downloaded(pages, changes | {"export.repo_id": "me/tuned", "export.merge": "true"})
    (colab := work.path / "colab").mkdir()
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    notebook.cells.append(nbformat.v4.new_code_cell("print(sys.executable)"))
    NotebookClient(notebook, resources={"metadata": {"path": colab}}).execute()

    assert Path(notebook.cells[-1].outputs[0].text.strip()).parent.samefile(Path(kernel).parent)
    assert (colab / "train.jsonl").read_bytes() == (work.path / "train.jsonl").read_bytes()
    assert json.loads((colab / "run/evaluation.json").read_text())["answered"] == 2
    assert prompt in json.loads((colab / "run/run.json").read_text())["sample"][0][1]
    assert [name for name, _ in hub.repos] == ["team/base", "me/tuned-adapter", "me/tuned"]
    for name, path in (("me/tuned-adapter", "adapter/adapter_model"), ("me/tuned", "merged/model")):
        pushed, weights = hub.find(name, "main"), colab / f"run/{path}.safetensors"
        assert pushed.private
        assert pushed.files[weights.name] == weights.read_bytes()
    assert TOKEN not in nbformat.writes(notebook)

    variables = os.environ | {"PYTHONPATH": str(work.path / "installed")}
    check = [kernel, "-c", "import ltune; print(ltune.__file__)"]
    assert re.search("/(installed|site-packages)/ltune/", subprocess.check_output(check, env=variables, text=True))


def test_it_carries_only_the_files_that_training_reads(pages, work):
    for name in ("train.jsonl", "validation.jsonl", "test.jsonl"):
        work.write(f"rows/{name}", sums(4))
    for name in ("rows/passwords.md", "rows/README.txt", "earlier/predictions.jsonl", "earlier/adapter_config.json"):
        work.write(name, "{}")
    datasets.Dataset.from_list(sums(4)).save_to_disk("saved")
    changes = {"data.train": "[rows, saved]", "data.val": "rows", "model.adapter.name_or_path": "earlier"}
    work.write("own.jinja", "{{ messages }}")
    changes |= {"tokenizer.chat_template": "own.jinja", "data.cache_dir": "/home/ann"}
    notebook = downloaded(pages, changes)
    files, wheel = carried(notebook)
    assert files.keys() == {"rows/train.jsonl", "rows/validation.jsonl", "own.jinja"}
    assert f"for name in ['{tiny()}', 'earlier', 'saved']" in (text := "".join(cell.source for cell in notebook.cells))
    assert "/home/ann" not in text
    assert not [name for name in wheel.namelist() if "presets/" in name or "__pycache__" in name]


def test_it_asks_for_what_it_cannot_carry_and_leaves_out_what_does_not_apply(pages, work):
    work.write("train.jsonl", " " * 3 * 2**20)
    changes = {"model.lora": "none", "model.quantization": "none"}
    cells = downloaded(pages, changes).cells
    text = "\n".join(cell.source for cell in cells)
    assert f"for name in ['{tiny()}', 'train.jsonl']" in text
    assert "TEST_FILE" in text
    assert "run/model" in text
    assert '"merged"' not in text
    for cell in cells:
        if cell.cell_type == "code" and not cell.source.startswith("%"):
            compile(cell.source, cell.id, "exec")
