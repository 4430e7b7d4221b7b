"""What a push sends: the files that ltune wrote for an export, with no path of this machine in them."""

import json
import re
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from transformers.dynamic_module_utils import get_relative_import_files

from ltune.errors import require
from ltune.export.gguf_header import WEIGHTS_KEY, header_text
from ltune.images.processor import OPTIONS_FILE
from ltune.run.run import Run
from ltune.run.stamp import is_current, is_export

PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
"""Servers need these to load a model that has a tower."""
MODEL_FILE = re.compile(
    r"(adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|(adapter_)?config\.json|chat_template\.jinja"
    r"|image_options\.json|modules\.json|(router|sentence_bert)_config\.json|config_sentence_transformers\.json"
)
"""What one export has and the next may lack. Left beside the next, such a file would be loaded instead."""
_INDEX = "model.safetensors.index.json"
_NAMES = (
    *("adapter_config.json", "adapter_model.safetensors", "config.json", "model.safetensors", _INDEX),
    *("generation_config.json", "README.md", "ltune.json", OPTIONS_FILE, *PROCESSOR_FILES),
)
_PATH_KEY = re.compile(r".*_(path|file|dir)")


def _has_modelfile(path: Path) -> bool:
    beside = path.with_name("Modelfile")
    return beside.is_file() and beside.read_bytes().startswith(f'FROM ./{path.name}\nTEMPLATE """'.encode())


def is_own_gguf(run: Run, path: Path) -> bool:
    """llama.cpp's converter writes no digest, so its files go by the run's name, or a Modelfile that names them."""
    return path.is_file() and (
        bool(header_text(path, WEIGHTS_KEY))
        or header_text(path, "general.name") == run.folder.path.name
        or _has_modelfile(path)
    )


def _read(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _model_files(run: Run, folder: Path) -> list[Path]:
    tokenizer = [path.relative_to(run.folder.tokenizer) for path in run.folder.tokenizer.rglob("*")]
    names: list[str | Path] = [*_NAMES, *tokenizer, *_read(folder / _INDEX).get("weight_map", {}).values()]
    for reference in _read(folder / "config.json").get("auto_map", {}).values():  # the model's own code
        if (module := folder / f"{str(reference).rpartition('.')[0]}.py").is_file():
            names += [module.name, *(Path(name).relative_to(folder) for name in get_relative_import_files(module))]
    if (modules := folder / "modules.json").is_file():  # that of sentence-transformers, whose modules have folders
        names += [modules.name, "router_config.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
        names += [Path(module["path"], "config.json") for module in json.loads(modules.read_bytes())]
        for route in _read(folder / "router_config.json").get("types", ()):
            names += [Path(route, "sentence_bert_config.json"), *_model_files(run, folder / route)]
    return sorted({path for name in names if (path := folder / name).is_file()})


def exported_files(run: Run, path: Path) -> dict[str, Path]:
    """Those of the export at `path`, by their names in a repository. It must hold the run's present weights."""
    require(path.exists(), f"There is nothing at {path} to push. Add --format.")
    path = path.resolve()
    folder = path if path.is_dir() else path.parent
    stale = "holds other weights than the run now has. Export it again, with --format and --overwrite."
    _ = run.snapshot  # it refuses a run that has broken down
    if path == run.result or (path.is_dir() and is_export(path)):
        require(is_current(run, path), f"{path} {stale}")
        files = _model_files(run, path)
    else:
        files = [file for file in (sorted(path.glob("*.gguf")) if path.is_dir() else [path]) if is_own_gguf(run, file)]
        require(
            files,
            f"{path} is not an export, so it is not pushed. Leave out --output to push the run's result, or give what "
            "`ltune export --format` wrote.",
        )
        for file in files:
            require(header_text(file, WEIGHTS_KEY) in (None, run.digest), f"{file} {stale}")
        if path.is_dir() and any(map(_has_modelfile, files)):
            files.append(folder / "Modelfile")
    return {file.relative_to(folder).as_posix(): file for file in files}


def _without_folders(value: Any, key: str = "") -> Any:
    """A bare name could be taken for a stranger's model on the Hub, so it starts with `./`."""
    if isinstance(value, dict):
        return {name: _without_folders(item, name) for name, item in value.items()}
    if isinstance(value, str) and _PATH_KEY.fullmatch(key):
        for path in (PurePosixPath(value), PureWindowsPath(value)):
            if path.is_absolute():
                return f"./{path.name}"
    return value


def as_published(path: Path) -> Path | bytes:
    """The file, or other contents for it. On this machine, an adapter's config keeps the path of a local base."""
    if not path.name.endswith("config.json") or (public := _without_folders(values := _read(path))) == values:
        return path
    return (json.dumps(public, indent=2) + "\n").encode()
