"""Users' text and progress on a terminal."""

import re
import sys
from typing import Any

from tqdm import tqdm

Cells = list[list[str]]
"""A table of text. The first row is the header."""

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Escape codes could rewrite the screen, so they are spelled out. JSON stays the same JSON."""
    return _CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def aligned(table: Cells) -> str:
    table = [list(map(printable, row)) for row in table]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def progress_bar(description: str, total: float | None, unit: str, **options: Any) -> Any:
    """In a log file, a bar redraws rarely."""
    interval = 0.5 if sys.stderr.isatty() else 10
    return tqdm(desc=description, total=total, unit=unit, dynamic_ncols=True, mininterval=interval, **options)
