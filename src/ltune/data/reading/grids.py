"""Rows of cells, from a CSV file or a sheet: finding the header, and naming the cells below it."""

import logging
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from ltune.data.reading.rows import BadRow, Row, column_key
from ltune.errors import require

log = logging.getLogger(__name__)

PREVIEW_ROWS = 20


class Cells(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))

    def known_names(self, known: Collection[str]) -> int:
        return len({column_key(cell) for cell in self.cells} & set(known))


def usual_width(rows: list[Cells]) -> tuple[int, int]:
    """How many rows have the commonest width above 1, and that width."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def find_header(name: str, rows: list[Cells], known: Collection[str]) -> Cells:
    """The row that holds the most known column names; failing that, the first that is as wide as most."""
    header = max(rows, key=lambda row: row.known_names(known))
    if not header.known_names(known):
        width = usual_width(rows)[1]
        header = next((r for r in rows if r.filled >= max(width - 1, min(width, 2))), rows[0])
    elif header.known_names(known) == 1 and header is not rows[0]:
        above = rows[rows.index(header) - 1]  # a word such as "text" may well be a value
        require(
            above.line < header.line - 1 or not 1 < header.filled <= above.filled,
            f"{name}:{header.line} may be the header, or a row below it. If it is the header, remove the lines above "
            "it. Otherwise, name the columns in data.columns.",
        )
    if header is not rows[0]:
        log.warning(f"{name}: the header is on line {header.line}; the lines above it are not data.")
    return header


def name_cells(
    name: str, header: Cells, rows: Iterable[tuple[int, list[str] | BadRow]], advice: str = ""
) -> Iterator[Row]:
    """`advice` is for a row of another width."""
    names = [cell.strip() or f"column {n}" for n, cell in enumerate(header.cells, 1)]
    width = max(n for n, cell in enumerate(header.cells, 1) if cell.strip())
    (column, count), *_ = Counter(map(column_key, names)).most_common(1)
    require(count == 1, f"{name}:{header.line}: two columns are named {column}. Rename one.")
    for line, cells in rows:
        if line <= header.line:
            continue
        if isinstance(cells, BadRow):
            yield Row(line, cells)
        elif len(cells) < width or any(cell.strip() for cell in islice(cells, len(names), None)):
            yield Row(line, BadRow("wrong number of cells", f"{len(cells)} for {width} columns; {advice}"))
        elif [cell.strip() for cell in cells] == names:
            yield Row(line, BadRow("repeated header"))
        else:
            yield Row(line, dict(zip(names, cells, strict=False)))
