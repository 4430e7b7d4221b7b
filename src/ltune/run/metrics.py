"""Reading `metrics.csv`."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ltune.errors import UserError

REWARD = "reward"
"""Where a run logs it, it comes before the loss, which then says nothing of how good the model is."""
BASIC_COLUMNS = (
    *("step", "epoch", "train/loss", "lr", "grad_norm", "tokens", "step_seconds", "peak_memory_bytes"),
    *("val/loss", "val/perplexity", "val/token_accuracy"),
)
"""Every run has these, first."""
_LATEST_BYTES = 2**14


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, csv.Error):
        raise UserError(f"{path} is no longer a table of steps and numbers. Restore it, or delete it.") from None


def _evenly(lines: list[str], most: int) -> list[str]:
    """Lines with other empty cells are thinned apart, so that rare ones, such as validation's, all stay."""
    kinds = defaultdict(list)
    for number, line in enumerate(lines):
        kinds[line.split(",").count("")].append(number)
    kept = (number for numbers in kinds.values() for number in numbers[:: -len(numbers) // most])
    return [lines[number] for number in sorted(kept)]


def _cells(text: str, most: int | None = None) -> list[dict[str, str]]:
    lines = text[: text.rfind("\n") + 1].splitlines()
    reader = csv.DictReader(lines[:1] + _evenly(lines[1:], most) if most else lines)
    rows = [{name: value for name, value in row.items() if name and value} for row in reader]
    for row in filter(None, rows):
        _ = int(row["step"]), [float(value) for value in row.values()]
    return list(filter(None, rows))


def _numbers(rows: list[dict[str, str]]) -> list[dict[str, float]]:
    return [{name: float(value) for name, value in row.items()} for row in rows]


def read_cells(path: Path, most: int | None = None) -> list[dict[str, str]]:
    """A last line that a crash cut short is left out."""
    with _reading(path):
        return _cells(path.read_text(encoding="utf-8") if path.exists() else "", most)


def read_metrics(path: Path, most: int | None = None) -> list[dict[str, float]]:
    """The rows, without their empty cells. With `most`, an even sample of that many of each kind, up to the last."""
    return _numbers(read_cells(path, most))


def read_latest(path: Path) -> list[dict[str, float]]:
    """A few of the last hundred rows or so, however long the run is."""
    if not path.exists():
        return []
    with _reading(path), path.open("rb") as file:
        header = file.readline()
        if (start := path.stat().st_size - _LATEST_BYTES) > len(header):
            file.seek(start)
            file.readline()
        return _numbers(_cells((header + file.read()).decode("utf-8"), 20))


def read_last(path: Path, column: str) -> float | None:
    """The newest value of a column, which may lie far from the end, as a validation's does."""
    if not path.exists():
        return None
    with _reading(path), path.open("rb") as file:
        header, size, length = file.readline(), path.stat().st_size, _LATEST_BYTES
        if column not in (names := next(csv.reader([header.decode("utf-8")]), [])):
            return None
        cell = re.compile(rb"\n(?:[^,\n]*,){%d}([^,\r\n]+)(?=.*\n)" % names.index(column))
        while True:
            start = file.seek(max(size - length, len(header) - 1))
            if (found := cell.findall(file.read())) or start < len(header):
                return float(found[-1]) if found else None
            length *= 8
