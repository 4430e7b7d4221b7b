"""The files of a run's rollouts. A line is one prompt at one step, with its answers and their rewards."""

import json
import re
from itertools import groupby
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


def _lines(path: Path, step: int | None) -> list[bytes]:
    with path.open("rb") as file:
        whole, kept = (line for line in file if line.endswith(b"\n") and line.strip()), list[bytes]()
        if step is None:
            return list(whole)
        for number, lines in groupby(whole, lambda line: int(found[1]) if (found := _STEP.match(line)) else 0):
            if number > step:
                break
            kept = list(lines)
        return kept


def read_rollouts(path: Path, step: int | None = None) -> list[dict[str, Any]]:
    """With a `step`, only those that it trained on: the last that were sampled up to it."""
    try:
        return list(map(json.loads, _lines(path, step))) if path.exists() else []
    except (OSError, ValueError):
        raise UserError(f"{path} is no longer a file of JSON lines. Restore it, or delete it.") from None
