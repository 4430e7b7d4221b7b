"""A config file as it is meant, which for a run's own config.yaml is more than it says."""

import json
from pathlib import Path
from typing import Any

from ltune.config import Config
from ltune.config.files import parse_config, read_yaml
from ltune.errors import UserError
from ltune.run import migrations
from ltune.run.folder import RunFolder


def _record_beside(path: Path) -> dict[str, Any] | None:
    """None unless this is a run's config.yaml. A run whose record is damaged is known by its other files."""
    folder = RunFolder(path.parent)
    if path != folder.config:
        return None
    try:
        record = {**json.loads(folder.record.read_bytes())}
    except (OSError, ValueError, TypeError):
        marks = folder.record, folder.tokenizer, folder.metrics, folder.last
        return {} if sum(mark.exists() for mark in marks) >= 3 else None
    return record if "data_fingerprint" in record else None


def read_values(path: str | Path) -> dict[str, Any]:
    """In today's keys."""
    return migrations.config(read_yaml(path), _record_beside(Path(path).resolve()))


def own_folder(path: str | Path, values: dict[str, Any]) -> str | None:
    """A run's config.yaml means the folder that holds it, wherever that is now, unless `output_dir` was edited."""
    path, named = Path(path).resolve(), values.get("output_dir")
    if (record := _record_beside(path)) is None:
        return None
    is_edited = named and migrations.is_new_output_dir(str(named), record, RunFolder(path.parent).last)
    return None if is_edited else str(path.parent)


def read_config(path: str | Path) -> Config:
    """The `Config` in a YAML file, without its `trainer` section."""
    values = read_values(path)
    if folder := own_folder(path, values):
        values["output_dir"] = folder
    try:
        return parse_config(values)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
