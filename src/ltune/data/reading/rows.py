"""A row as it is read, and what can go wrong with one."""

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, time
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from ltune.config.files import dump_yaml
from ltune.errors import UserError, require

MAX_ROW_CHARACTERS = 2**24
MAX_NESTING = 100
SHOWN_ROWS = 10
MAX_COMPRESSION_RATIO = 200
SMALL_BYTES = 2**25
"""Any file may unpack to this much. Beyond it, `MAX_COMPRESSION_RATIO` holds."""


class BadRow(Exception):
    """A row that cannot be trained on as it stands. `reason` is counted; `detail` is for this row."""

    pictures: tuple[str | None, ...] = ()
    """As `Encoded` has them."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(reason, detail)
        self.reason, self.detail = reason, detail

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


class Unusable(BadRow):
    """A sound row that the settings leave nothing of. It is dropped and counted, and never fails a run."""


class ErrorCell(str):
    """A workbook's #N/A or the like. It makes its row bad only if it is used."""

    fault: BadRow


def too_large() -> BadRow:
    return BadRow("row too large", f"the limit is {MAX_ROW_CHARACTERS:,} characters; split it")


def check_unpacked(path: Path, size: int, advice: str) -> None:
    """A small file must not be able to take all memory, or hours."""
    require(
        size <= max(SMALL_BYTES, MAX_COMPRESSION_RATIO * path.stat().st_size),
        f"{path} unpacks to more than {MAX_COMPRESSION_RATIO} times its size, which is the limit. {advice}",
    )


class Row(NamedTuple):
    line: int
    """Where the row starts in a text file; its number, from 1, in other tables."""
    value: dict[str, Any] | BadRow


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """Column names match whatever their case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def moment_text(moment: datetime) -> str:
    """Workbooks and data frames store a date as its midnight."""
    return moment.date().isoformat() if moment.timetz() == time() else moment.isoformat(" ")


def source_line(path: Path | str, **options: str | None) -> str:
    """A source to paste into a config, quoted as YAML needs it."""
    return dump_yaml({"path": str(path)} | {key: value for key, value in options.items() if value}, inline=True).strip()


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def listing(counts: dict[str, int]) -> str:
    return ", ".join(f"{reason}: {count:,}" for reason, count in counts.items())


def unread_key(key: str, place: str) -> str:
    return f"{place} has the key {key}, which is not trained on. If that is right, data.ignore_keys silences this."


@dataclass
class Tally:
    """Accounts for every row: what is read is kept, or dropped for a reason."""

    read: int = 0
    dropped: Counter[str] = field(default_factory=Counter)
    places: list[str] = field(default_factory=list)
    """`file:line: reason` for the first unusable rows."""
    errors: list[str] = field(default_factory=list)
    """The same for the first bad rows."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """The first keys that nothing read, each with a row that has it."""

    def pass_over(self, source: str, line: int, keys: Iterable[str]) -> None:
        for key in sorted(keys)[: SHOWN_ROWS - len(self.passed_over)]:
            self.passed_over.setdefault(key, f"{source}:{line}")

    @property
    def shown(self) -> list[str]:
        """The dropped rows to tell the user about: the first bad ones, and a few unusable ones."""
        return self.errors + self.places[:3]

    def drop(self, source: str, line: int, fault: BadRow) -> None:
        self.dropped[fault.reason] += 1
        places = self.places if isinstance(fault, Unusable) else self.errors
        if len(places) < SHOWN_ROWS:
            places.append(f"{source}:{line}: {fault}")

    def raise_errors(self, remedy: str = "Fix them, or add --data.on_error skip to drop and count them.") -> None:
        if self.errors:
            heading = f"The first {SHOWN_ROWS} bad rows" if len(self.errors) == SHOWN_ROWS else "Bad rows"
            lines = "".join(f"\n  {error}" for error in self.errors)
            raise UserError(f"{heading}:{lines}\n{remedy}")
