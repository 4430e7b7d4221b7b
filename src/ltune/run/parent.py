"""The adapter that a run starts from. The run keeps a copy, so that no change to the original reaches it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ltune.atomic import replacing
from ltune.config import Config
from ltune.errors import UserError
from ltune.run.folder import RunFolder

Prompts = NDArray[np.uint64]
"""Digests of the prompts that were trained on."""
NO_PROMPTS: Prompts = np.empty(0, np.uint64)


def from_copy(config: Config, folder: RunFolder) -> Config:
    adapter = config.model.adapter
    if not (adapter and folder.parent.is_dir()):
        return config
    return replace(config, model=replace(config.model, adapter=replace(adapter, name_or_path=str(folder.parent))))


def write_prompts(path: Path, prompts: Prompts) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        np.save(file, np.unique(prompts))


def read_prompts(path: Path) -> Prompts | None:
    try:
        return np.load(path) if path.is_file() else None
    except (OSError, ValueError, EOFError):
        raise UserError(f"{path} is damaged. Restore it, or delete it to go without.") from None
