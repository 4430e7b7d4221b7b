"""CSV and TSV. Cells stay text; the separator and the header row are found from the first lines."""

import csv
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import NamedTuple

from ltune.data.reading.grids import PREVIEW_ROWS, Cells, find_header, name_cells, usual_width
from ltune.data.reading.rows import MAX_ROW_CHARACTERS, BadRow, Row, too_large
from ltune.data.reading.text_files import TextFile, undecoded
from ltune.errors import require


class _Layout(NamedTuple):
    separator: str
    header: Cells
    spaced: bool
    """Whether a space follows the separator in the header and in the rows alike, and so is no part of a cell."""


def _read_cells(source: TextFile, layout: _Layout) -> Iterator[tuple[int, list[str] | BadRow]]:
    """The rows that are not empty, each with the line on which it starts."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    path = source.path
    with source.open() as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS + 2), "")
        reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=layout.spaced, strict=True)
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
                yield line, undecoded("".join(cells)) or cells


def _preview(source: TextFile, separator: str) -> list[Cells]:
    """The first rows, split leniently, since most separators that are tried are the wrong one."""
    with source.open() as file:
        lines = [file.readline(2**16).replace("\r", "") for _ in range(PREVIEW_ROWS)]
    rows = (next(csv.reader([line], delimiter=separator), []) for line in lines)
    return [Cells(n, cells) for n, cells in enumerate(rows, 1) if "".join(cells).strip()]


@lru_cache(maxsize=1024)
def _find_layout(source: TextFile, known: frozenset[str], _changed: int) -> _Layout | None:
    previews = {mark: _preview(source, mark) for mark in ("\t,;|" if ".tsv" in source.path.suffixes else ",;\t|")}

    def fit(separator: str) -> tuple[int, tuple[int, int]]:
        """A separator that does not split a known header is no better for splitting the text below it."""
        header = max(previews[separator], key=lambda row: row.known_names(known), default=None)
        count = header.known_names(known) if header else 0
        return count, (0, 1) if header and count and len(header.cells) == 1 else usual_width(previews[separator])

    separator = max(previews, key=fit)
    if not (rows := previews[separator]):
        return None
    header = find_header(str(source.path), rows, known)
    fault = undecoded("".join(header.cells))
    require(not fault, f"{source.path}:{header.line}: {fault}.")
    # Not in every cell: a quoted one may lack it, and the preview splits a cell that spans lines.
    spaces = [cell.startswith(" ") for row in rows if row.line > header.line for cell in row.cells[1:] if cell]
    is_spaced = len(header.cells) > 1 and header.cells[1].startswith(" ") and 2 * sum(spaces) >= len(spaces)
    return _Layout(separator, header, is_spaced)


def read_csv(source: TextFile, known: Collection[str]) -> Iterator[Row]:
    """`known` holds the `column_key`s that mark the header row."""
    if layout := _find_layout(source, frozenset(known), source.path.stat().st_ctime_ns):
        advice = f"quote cells that hold {layout.separator!r} or line ends"
        yield from name_cells(str(source.path), layout.header, _read_cells(source, layout), advice)
