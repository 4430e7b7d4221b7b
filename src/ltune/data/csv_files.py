"""CSV and TSV. Cells stay text; the separator and the header row are found from the first lines."""

import csv
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ltune.data.rows import MAX_ROW_CHARACTERS, BadRow, Row, column_key, too_large
from ltune.data.text_files import open_text
from ltune.errors import require

log = logging.getLogger(__name__)

_PREVIEW_ROWS = 20


class _Header(NamedTuple):
    separator: str
    line: int
    cells: list[str]
    spaced: bool = False
    """Whether a space follows the separator in the header and in the rows alike, and so is no part of a cell."""


def _read_cells(path: Path, header: _Header) -> Iterator[tuple[int, list[str] | BadRow]]:
    """The rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), "")
        reader = csv.reader(lines, delimiter=header.separator, skipinitialspace=header.spaced, strict=True)
        while True:
            line = reader.line_num + 1
            try:
                cells = next(reader)
            except StopIteration:
                return
            except csv.Error as error:
                # These two swallow the rows that follow, so skipping one row would lose more than it counts.
                require("field limit" not in str(error), f"{path}:{line}: {too_large()}, or close its quote.")
                require(
                    reader.line_num == line,
                    f"{path}:{line}: a quote opens here and is not closed properly by line {reader.line_num}. "
                    'Close it, and write a quote inside a cell as "".',
                )
                yield line, BadRow("invalid CSV", f'{error}; quote the cell, and write a quote in it as ""')
                continue
            require(sum(map(len, cells)) <= MAX_ROW_CHARACTERS, f"{path}:{line}: {too_large()}.")
            if any(cell.strip() for cell in cells):
                yield line, cells


def _preview(path: Path, separator: str) -> list[_Header]:
    """The first rows, split leniently, since most separators that are tried are the wrong one."""
    with open_text(path) as file:
        lines = [file.readline(2**16).replace("\r", "") for _ in range(_PREVIEW_ROWS)]
    rows = (next(csv.reader([line], delimiter=separator), []) for line in lines)
    return [_Header(separator, n, cells) for n, cells in enumerate(rows, 1) if "".join(cells).strip()]


@lru_cache(maxsize=1024)
def _find_header(path: Path, known: frozenset[str], _changed: int) -> _Header | None:
    """The row that holds the most known column names; failing that, the first that is as wide as most."""
    previews = [_preview(path, separator) for separator in ("\t,;|" if ".tsv" in path.suffixes else ",;\t|")]

    def known_names(row: _Header) -> int:
        return len(known.intersection(map(column_key, row.cells)))

    def usual_width(rows: list[_Header]) -> tuple[int, int]:
        widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
        return max(((count, width) for width, count in widths.items()), default=(0, 1))

    def fit(rows: list[_Header]) -> tuple[int, tuple[int, int]]:
        """A separator that does not split a known header is no better for splitting the text below it."""
        header = max(rows, key=known_names, default=None)
        count = known_names(header) if header else 0
        return count, (0, 1) if header and count and len(header.cells) == 1 else usual_width(rows)

    rows = max(previews, key=fit)
    if not rows:
        return None
    header = max(rows, key=known_names)
    if not known_names(header):
        width = usual_width(rows)[1]
        header = next((r for r in rows if sum(map(bool, r.cells)) >= max(width - 1, min(width, 2))), rows[0])
    if header is not rows[0]:
        log.warning(f"{path}: the header is on line {header.line}; the lines above it are not data.")
    second_cells = [row.cells[1] for row in rows if row.line >= header.line and len(row.cells) > 1]
    return header._replace(spaced=len(header.cells) > 1 and all(cell.startswith(" ") for cell in second_cells))


def read_csv(path: Path, known: Collection[str]) -> Iterator[Row]:
    """`known` holds the `column_key`s that mark the header row."""
    header = _find_header(path, frozenset(known), path.stat().st_ctime_ns)
    if header is None:
        return
    names = [cell.strip() or f"column {n}" for n, cell in enumerate(header.cells, 1)]
    width = max(n for n, cell in enumerate(header.cells, 1) if cell.strip())
    (name, count), *_ = Counter(map(column_key, names)).most_common(1)
    require(count == 1, f"{path}:{header.line}: two columns are named {name}. Rename one.")
    for line, cells in _read_cells(path, header):
        if line <= header.line:
            continue
        if isinstance(cells, BadRow):
            yield Row(line, cells)
        elif len(cells) < width or any(cell.strip() for cell in islice(cells, len(names), None)):
            detail = f"{len(cells)} for {width} columns; quote cells that hold {header.separator!r} or line ends"
            yield Row(line, BadRow("wrong number of cells", detail))
        elif [cell.strip() for cell in cells] == names:
            yield Row(line, BadRow("repeated header"))
        else:
            yield Row(line, dict(zip(names, cells, strict=False)))
