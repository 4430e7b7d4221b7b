"""The files of a run's rollouts. A line is one prompt at one step, with its answers and their rewards."""

import json
import re
from pathlib import Path
from typing import Any

from ltune.atomic import json_line, writing
from ltune.errors import UserError

_STEP = re.compile(rb'\{"step": (\d+),')


def append_rollouts(path: Path, step: int, groups: list[dict[str, Any]]) -> None:
    with writing(path), path.open("a", encoding="utf-8", newline="\n") as file:
        file.writelines(json_line({"step": step} | group) + "\n" for group in groups)


def rewind_rollouts(path: Path, step: int) -> None:
    """Later lines belong to updates that are about to be made again. So does one that a crash cut short."""
    if not path.exists():
        return
    with writing(path), path.open("r+b") as file:
        end = 0
        for line in file:
            if not line.endswith(b"\n") or ((found := _STEP.match(line)) and int(found[1]) > step):
                break
            end += len(line)
        file.truncate(end)


def read_rollouts(path: Path) -> list[dict[str, Any]]:
    try:
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines if line.strip()]
    except (OSError, ValueError):
        raise UserError(f"{path} is no longer a file of JSON lines. Restore it, or delete it.") from None
