"""ltune replaces only what it wrote: never an input, and never something that a user made or edited."""

import json
import logging
from collections.abc import Collection, Iterable
from itertools import count
from pathlib import Path

from ltune.atomic import link
from ltune.config import Config
from ltune.errors import require

log = logging.getLogger(__name__)


def inputs_of(config: Config) -> dict[Path, str]:
    """The local files and folders that a config reads, each with its key."""
    model, tokenizer, teacher = config.model, config.tokenizer, config.objective_part.arguments.get("teacher")
    names = [
        ("model.name_or_path", model.name_or_path),
        ("model.config_name_or_path", model.config_name_or_path),
        ("model.adapter", model.adapter and model.adapter.name_or_path),
        ("tokenizer.name_or_path", tokenizer.name_or_path),
        ("tokenizer.chat_template", tokenizer.chat_template),
        ("objective.teacher", teacher if isinstance(teacher, str) else None),
        ("export.readme", config.export.readme),
        *((f"data.{part}", source.path) for part in ("train", "val") for source in config.data.sources(part)),
    ]
    return {Path(name).resolve(): key for key, name in names if name and name.startswith(Path.cwd().anchor)}


def spare_inputs(path: Path, inputs: dict[Path, str], remedy: str) -> None:
    """Refuse to write where an input is, or a folder above one."""
    for source, key in inputs.items():
        relation = "is" if source == path.resolve() else "holds"
        require(not source.is_relative_to(path.resolve()), f"{path} {relation} {key}, so it is not replaced. {remedy}")


def check_rows_file(
    flag: str, path: Path, keys: Collection[str], inputs: Iterable[str | Path], optional: Collection[str] = ()
) -> None:
    """A command's JSON lines may replace an empty file, or an earlier result of the same command."""
    require(not path.is_dir(), f"{flag} needs a file name, and {path} is a folder.")
    if not path.exists():
        return
    is_input = any(Path(name).exists() and path.samefile(name) for name in inputs)
    require(not is_input, f"{flag} would replace {path}, which is an input. Choose another name.")
    try:
        with path.open("rb") as file:
            is_ours = path.is_file() and (
                not (line := file.readline(2**26))
                or [key for key in json.loads(line) if key not in optional] == [*keys]
            )
    except (OSError, ValueError, TypeError):
        is_ours = False
    require(is_ours, f"{flag} would replace {path}, which is not an earlier result. Choose another name, or delete it.")


def set_aside(path: Path, folder: Path | None = None) -> None:
    """Keep a user's version of a file that is about to be written again, in `folder` or else beside it."""
    names = (f"{path.stem}.edited{f'-{number}' if number > 1 else ''}{path.suffix}" for number in count(1))
    name = next(name for name in names if not path.with_name(name).exists())
    link(path, (folder or path.parent) / name)
    log.warning(f"{path} is not as ltune wrote it. That version is kept as {name}.")
