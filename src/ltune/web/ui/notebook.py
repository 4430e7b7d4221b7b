"""A config as a notebook for Colab, which installs ltune, trains, evaluates, pushes and merges."""

import base64
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader
from nbformat import v4, writes

from ltune.config import Config
from ltune.config.files import dump_yaml
from ltune.web.ui import wheel
from ltune.web.ui.forms.permissions import CARRIED_BYTES, files_in
from ltune.web.ui.workspace import Workspace

_CELL = re.compile(r"(?m)^# %% ?(\w*)\n")
_CONFIG = "CONFIG GOES HERE"
"""It is put in after the cells are split, since its text is the user's."""
_LEFT_BEHIND = {"export": ("repo_id", "merge"), "model": ("cache_dir",), "data": ("cache_dir",)}
"""Pushing and merging are steps of their own, and a cache is a place on this machine."""


def _inputs(config: Config, workspace: Workspace, data: Mapping[str, list[Path]]) -> tuple[dict[str, bytes], list[str]]:
    """The files that travel in the notebook, and the local paths that the user has to bring.

    Notebooks get shared, so no folder travels whole: one with a model or a run may hold anything.
    """
    model, carried, missing = config.model, dict[str, bytes](), []
    adapter = model.adapter.name_or_path if model.adapter else None
    teacher = config.objective_part.arguments.get("teacher")
    parts = (model.name_or_path, model.config_name_or_path, adapter, config.tokenizer.name_or_path, teacher)
    others = [*(name for key, name in files_in(config, workspace) if not key.startswith("data.")), *filter(None, parts)]
    for name, paths in ({name: [Path(name)] for name in filter(workspace.has, others)} | dict(data)).items():
        files = [workspace.path / path.expanduser() for path in paths]
        is_relative = not name.startswith(("/", "~")) and ".." not in Path(name).parts
        can_travel = is_relative and all(file.is_file() and workspace.holds(file) for file in files)
        if can_travel and sum(file.stat().st_size for file in files) + sum(map(len, carried.values())) <= CARRIED_BYTES:
            carried |= {workspace.name_of(file): file.read_bytes() for file in files}
        else:
            missing.append(name)
    return carried, missing


def _settings(values: dict[str, Any]) -> dict[str, Any]:
    """The run folder is always `run`."""
    sections = {
        section: {key: value for key, value in values.get(section, {}).items() if key not in keys}
        for section, keys in _LEFT_BEHIND.items()
    }
    return {key: value for key, value in (values | {"output_dir": "run"} | sections).items() if value != {}}


def _cell(kind: str, text: str) -> Any:
    if kind == "markdown":
        return v4.new_markdown_cell(text)
    folded = {"cellView": "form", "jupyter": {"source_hidden": True}}
    return v4.new_code_cell(text, metadata=folded if kind == "folded" else {})


def notebook(values: dict[str, Any], config: Config, workspace: Workspace, data: Mapping[str, list[Path]]) -> str:
    """`data` has what training reads of each local source."""
    carried, missing = _inputs(config, workspace, data)
    templates = Environment(loader=PackageLoader("ltune.web.ui"), trim_blocks=True, lstrip_blocks=True)
    templates.filters["literal"] = repr
    text = templates.get_template("notebook.py.jinja").render(
        config=config,
        code=config.without_own_code()[1],
        wheel=wheel.NAME,
        carried={
            name: base64.b64encode(zlib.compress(content)).decode()
            for name, content in ({wheel.NAME: wheel.wheel()} | carried).items()
        },
        missing=missing,
        settings=_CONFIG,
    )
    parts = _CELL.split(text)
    settings = f"%%writefile config.yaml\n{dump_yaml(_settings(values))}"
    bodies = (settings if body.strip() == _CONFIG else body.strip() for body in parts[2::2])
    cells = list(map(_cell, parts[1::2], bodies))
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "accelerator": "GPU", "colab": {"gpuType": "T4"}}
    return writes(v4.new_notebook(cells=cells, metadata=metadata))
