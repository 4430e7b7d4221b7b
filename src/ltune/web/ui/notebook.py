"""A config as a notebook for Colab, which installs ltune, trains, evaluates, merges and pushes."""

import base64
import re
import zlib
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from ltune.config import Config
from ltune.config.files import dump_yaml
from ltune.web.ui import wheel
from ltune.web.ui.home import Home
from ltune.web.ui.permissions import files_in

CARRIED_BYTES = 2 * 2**20
_CELL = re.compile(r"(?m)^# %% ?(\w*)\n")
_CONFIG = "CONFIG GOES HERE"
"""It is put in after the cells are split, since its text is the user's."""


def _inputs(config: Config, home: Home) -> tuple[dict[str, bytes], list[str]]:
    """The files that travel in the notebook, and the local paths that the user has to bring."""
    model, carried, missing = config.model, dict[str, bytes](), []
    adapter = model.adapter.name_or_path if model.adapter else None
    parts = (model.name_or_path, model.config_name_or_path, adapter, config.tokenizer.name_or_path)
    for name in [*(name for _, name in files_in(config, home)), *filter(home.has, filter(None, parts))]:
        files = [path for path in home.matches(name) if path.is_file()]
        fits = sum(file.stat().st_size for file in files) + sum(map(len, carried.values())) <= CARRIED_BYTES
        is_relative = not name.startswith(("/", "~")) and ".." not in Path(name).parts
        if fits and is_relative and all(map(home.holds, files)):
            carried |= {home.name_of(file): file.read_bytes() for file in files}
        elif files:
            missing.append(name)
    return carried, missing


def _cell(number: int, kind: str, text: str) -> dict[str, Any]:
    cell: dict[str, Any] = {"id": f"cell-{number}", "cell_type": "markdown", "metadata": {}, "source": text.strip()}
    if kind == "markdown":
        return cell
    folded = {"cellView": "form", "jupyter": {"source_hidden": True}} if kind == "folded" else {}
    return cell | {"cell_type": "code", "metadata": folded, "execution_count": None, "outputs": []}


def notebook(values: dict[str, Any], config: Config, home: Home) -> dict[str, Any]:
    """The run folder is always `run`, and pushing is a step of its own."""
    carried, missing = _inputs(config, home)
    export = {key: value for key, value in values.get("export", {}).items() if key not in ("repo_id", "merge")}
    values = {key: value for key, value in (values | {"output_dir": "run", "export": export}).items() if value != {}}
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
    parts = _CELL.split(text)[1:]
    cells = [_cell(n, kind, body) for n, (kind, body) in enumerate(zip(parts[::2], parts[1::2], strict=True))]
    next(cell for cell in cells if cell["source"] == _CONFIG)["source"] = (
        f"%%writefile config.yaml\n{dump_yaml(values)}"
    )
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    metadata = {"kernelspec": kernel, "accelerator": "GPU", "colab": {"gpuType": "T4"}}
    return {"nbformat": 4, "nbformat_minor": 5, "metadata": metadata, "cells": cells}
