"""What the form for a new run starts from: nothing, a preset, an earlier run's settings, or its weights too."""

import filecmp
import re
from pathlib import Path
from typing import Any

from ltune.config.files import load_yaml
from ltune.config.merge import merge
from ltune.config.presets import BUNDLED, FOLDER, find_preset
from ltune.config.schema import flatten
from ltune.errors import require
from ltune.run.stamp import is_current
from ltune.web.ui.forms.configs import texts_of
from ltune.web.ui.run_view import RunView, all_inputs
from ltune.web.ui.workspace import Workspace, with_paths

BLANK = {"model.name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.val_size": "0.05"}
_WEIGHTS = "adapter_model.safetensors"
_OF_THE_BASE = ("model.revision", "model.config_name_or_path", "model.from_scratch", "model.adapter.")


def from_preset(name: str, workspace: Workspace) -> dict[str, str]:
    """Like `ltune init`, it copies the bundled files that the preset names."""

    def copy(match: re.Match[str]) -> str:
        return workspace.add(FOLDER / match[1], workspace.place_for(match[1], all_inputs(workspace)))

    return texts_of(load_yaml(BUNDLED.sub(copy, find_preset(name).text)))


def _as_given(run: RunView) -> dict[str, Any]:
    """A run writes down what `auto` came to, which would not follow a change of the model or the objective."""
    flat = flatten(values := run.read_values())
    chosen = run.record.chosen if run.record else {}
    if run.record and run.record.format_version < 4:  # which kept no note of it
        chosen = {"model.quantization.experts": flat.get("model.quantization.type") != "int8"}
    kept = (key for key, value in chosen.items() if flat.get(key) == value)
    return merge(values, {key: None if key == "tokenizer.template_date" else "auto" for key in kept})


def _first_adapter(run: RunView, path: str) -> str:
    """The run's copy, if the original has since been moved or trained on."""
    copy, original = (folder / _WEIGHTS for folder in (run.folder.parent, Path(path)))
    is_lost = copy.is_file() and not (original.is_file() and filecmp.cmp(copy, original, shallow=False))
    return str(run.folder.parent) if original.is_absolute() and is_lost else path


def _settings(run: RunView, workspace: Workspace) -> dict[str, str]:
    def from_here(key: str, path: str) -> str:
        """Unless it would then mean something else, such as a dataset on the Hub."""
        path = _first_adapter(run, path) if key == "model.adapter.name_or_path" else path
        name = path.removeprefix(f"{workspace.path}/")
        return name if (workspace.has(name) or re.search(r"[*?[]", name)) and not name.startswith("~") else path

    require(not run.damage, str(run.damage))
    return texts_of(with_paths(_as_given(run), from_here)) | {"output_dir": ""}


def from_run(run: RunView, workspace: Workspace) -> dict[str, str]:
    """A run that failed before its first update keeps its folder. A sweep that kept no config goes by a trial."""
    source = next(iter(run.trials), run) if not (run.folder.config.exists() or run.shell_config) else run
    grid = run.sweep.grid_in(workspace.path) if run.sweep else run.grid
    texts = _settings(source, workspace) | (grid.texts if grid else {})
    keeps_its_folder = run.is_free and not run.trial_of
    return texts | {"output_dir": run.name if keeps_its_folder else ""}


def from_weights(run: RunView, workspace: Workspace) -> dict[str, str]:
    """An adapter goes on training. One that was trained over a merged adapter fits no base, so it is merged too."""
    texts, weights = _settings(run, workspace), run.open()
    model = weights.written.model
    export = run.folder.merged if model.lora and model.adapter and model.adapter.merge else weights.result
    what = "a merged model" if export == run.folder.merged else "its weights, in the format “Adapter”,"
    require(
        export.is_dir() and is_current(weights, export),
        f"A next stage starts from exported weights. Export {what} under Export in {run.name} first.",
    )
    is_adapter, name = export == run.folder.adapter, workspace.name_of(export)
    texts = {
        key: text for key, text in texts.items() if not key.startswith(_OF_THE_BASE[-1] if is_adapter else _OF_THE_BASE)
    }
    return texts | texts_of({"model": {"adapter": {"name_or_path": name}} if is_adapter else {"name_or_path": name}})
