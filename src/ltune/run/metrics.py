"""Reading `metrics.csv`."""

import csv
from pathlib import Path

from ltune.errors import UserError

BASIC_COLUMNS = (
    *("step", "epoch", "train/loss", "lr", "grad_norm", "tokens", "step_seconds", "peak_memory_bytes"),
    *("val/loss", "val/perplexity", "val/token_accuracy"),
)
"""Every run has these, first."""


def read_cells(path: Path) -> list[dict[str, str]]:
    """Also as a spreadsheet saves them again. A last line that a crash cut short is left out."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
        first, last = text.partition("\n")[0], text.rpartition("\n")[2]
        text += "\n" * all(first.count(mark) <= last.count(mark) for mark in ",;")
        reader = csv.DictReader(text[: text.rfind("\n") + 1].splitlines(), delimiter=";" if "step;" in text else ",")
        rows = [{name: value.replace(",", ".") for name, value in row.items() if name and value} for row in reader]
        for row in filter(None, rows):
            _ = int(row["step"]), [float(value) for value in row.values()]
    except (OSError, ValueError, KeyError, csv.Error):
        raise UserError(f"{path} is no longer a table of steps and numbers. Restore it, or delete it.") from None
    return list(filter(None, rows))


def read_metrics(path: Path) -> list[dict[str, float]]:
    """The rows, without their empty cells."""
    return [{name: float(value) for name, value in row.items()} for row in read_cells(path)]
