"""The adapter that a run starts from. The run keeps a copy, so that no change to the original reaches it."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ltune.atomic import replacing
from ltune.config import Config
from ltune.errors import UserError
from ltune.model.loading.adapter import adapter_folder
from ltune.run.folder import RunFolder

Prompts = NDArray[np.uint64]
"""Digests of the prompts that were trained on."""
NO_PROMPTS: Prompts = np.empty(0, np.uint64)
_NEEDED = (
    "adapter_*",
    "tokenizer*",
    "*.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
)


def from_copy(config: Config, folder: RunFolder) -> Config:
    adapter = config.model.adapter
    if not (adapter and folder.parent.is_dir()):
        return config
    return replace(config, model=replace(config.model, adapter=replace(adapter, name_or_path=str(folder.parent))))


def keep_copy(config: Config, folder: RunFolder, inherited: Prompts) -> None:
    if not config.model.adapter or (source := Path(adapter_folder(config.model)).resolve()) == folder.parent.resolve():
        return
    with replacing(folder.parent) as partial:
        partial.mkdir()
        for path in {path for pattern in _NEEDED for path in source.glob(pattern) if path.is_file()}:
            shutil.copyfile(path, partial / path.name)
        np.save(partial / folder.prompts.name, inherited)


def write_prompts(path: Path, prompts: Prompts) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, np.unique(prompts))


def read_prompts(path: Path) -> Prompts | None:
    try:
        return np.load(path) if path.is_file() else None
    except (OSError, ValueError, EOFError):
        raise UserError(f"{path} is damaged. Restore it, or delete it to go without.") from None
