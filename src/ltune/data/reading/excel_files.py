"""A sheet of an .xlsx workbook. A cell is its value as text, whatever its display format."""

import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from datetime import datetime
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any
from zipfile import BadZipFile, ZipFile

from ltune.data.reading.grids import PREVIEW_ROWS, Cells, find_header, name_cells
from ltune.data.reading.rows import (
    MAX_ROW_CHARACTERS,
    BadRow,
    ErrorCell,
    Row,
    Unusable,
    check_unpacked,
    moment_text,
    source_line,
    too_large,
)
from ltune.errors import UserError, did_you_mean, first_line, require

if TYPE_CHECKING:
    from ltune.data.reading.sheet_surveys import Survey

MAX_WORKBOOK_BYTES = 2**28
"""Unpacked. Its texts are held in memory, whichever sheet uses them."""
MAX_SHEET_ROWS, MAX_SHEET_CELLS = 2**20, 2**24
_AS_CSV = "Save the sheet as CSV UTF-8."


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return moment_text(value)
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int) and not cell.number_format.strip("0"):
        return str(value).zfill(len(cell.number_format))  # a code such as 007
    return "" if value is None else str(value)


def _choose_sheet(path: Path, workbook: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs state a size that leaves rows out
    if name is None:
        visible = (sheet for sheet in sheets.values() if sheet.sheet_state == "visible")
        filled = [sheet.title for sheet in visible if any(map(any, islice(sheet.values, MAX_SHEET_ROWS)))]
        require(
            len(filled) < 2,
            f"{path} has the sheets {', '.join(filled)}. Choose one, as in {source_line(path, sheet='NAME')}.",
        )
        name = next(iter([*filled, *sheets]))
    require(name in sheets, f"{path} has no sheet {name}. It has: {', '.join(sheets)}.{did_you_mean(name, sheets)}")
    return sheets[name]


@contextmanager
def _opened(path: Path, sheet: str | None) -> Iterator[Any]:
    from openpyxl import load_workbook

    try:
        with ZipFile(path) as archive:  # which never unpacks more than a member states
            size = sum(member.file_size for member in archive.infolist())
        check_unpacked(path, size, _AS_CSV)
        require(
            size <= MAX_WORKBOOK_BYTES,
            f"{path} unpacks to {size >> 20:,} MiB, and the limit is {MAX_WORKBOOK_BYTES >> 20}. {_AS_CSV}",
        )
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            workbook = load_workbook(path, read_only=True, data_only=True, keep_links=False)
        with closing(workbook):
            yield _choose_sheet(path, workbook, sheet)
    except (OSError, BadZipFile, LookupError, ValueError, SyntaxError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path} as an Excel workbook: {first_line(error)}. Save it as .xlsx.") from None


def _error_cell(text: str, reason: str, detail: str) -> ErrorCell:
    cell = ErrorCell(text.upper())
    cell.fault = BadRow(reason, detail)
    return cell


def _read_cells(sheet: Any, survey: "Survey") -> Iterator[tuple[int, list[str] | BadRow]]:
    """A cell that is merged over rows counts for each of them that has anything of its own."""
    from openpyxl.utils.escape import unescape

    def read(cell: Any, place: tuple[int, int]) -> str:
        if place in survey.unsaved:
            return _error_cell("#UNSAVED", "a formula without a value", f"in {cell.coordinate}; save the file in Excel")
        if cell.data_type == "e":
            return _error_cell(_text(cell), "a formula's error", f"{cell.coordinate} is {cell.value}")
        return unescape(_text(cell))

    from_above: dict[int, tuple[int, str]] = {}
    for line, row in enumerate(sheet.iter_rows(max_row=survey.height, max_col=survey.width), 1):
        from_above = {column: (last, text) for column, (last, text) in from_above.items() if line <= last}
        if sum(len(cell.value) for cell in row if isinstance(cell.value, str)) > MAX_ROW_CHARACTERS:
            yield line, too_large()
            continue
        cells = [from_above[n][1] if n in from_above else read(cell, (line, n)) for n, cell in enumerate(row, 1)]
        own = [row[n - 1] for n, text in enumerate(cells, 1) if text.strip() and n not in from_above]
        starts = survey.merged.get(line, {})
        from_above |= {column: (last, cells[column - 1]) for column, last in starts.items() if column <= len(cells)}
        if own and all(cell.data_type == "e" for cell in own):  # a formula that was filled down past the data
            yield line, Unusable("only a formula's error", f"{own[0].coordinate} is {own[0].value}")
        elif own:
            yield line, cells


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max(n for n, cell in enumerate(cells, 1) if cell)]


@lru_cache(maxsize=1024)
def _find_layout(path: Path, name: str | None, known: frozenset[str], _changed: int) -> tuple["Survey", Cells] | None:
    from openpyxl.utils.cell import get_column_letter

    from ltune.data.reading.sheet_surveys import survey

    with _opened(path, name) as sheet:
        if not (found := survey(sheet)).height:
            return None
        require(
            found.height <= MAX_SHEET_ROWS and found.height * found.width <= MAX_SHEET_CELLS,
            f"{path}: the sheet {sheet.title} reaches to row {found.height:,} and column "
            f"{get_column_letter(found.width)}. The limits are {MAX_SHEET_ROWS:,} rows and {MAX_SHEET_CELLS:,} cells. "
            "Delete what lies outside the table.",
        )
        preview = islice(_read_cells(sheet, found), PREVIEW_ROWS)
        rows = [Cells(line, _trimmed(cells)) for line, cells in preview if isinstance(cells, list)]
    if not rows:
        return None
    line, names = find_header(str(path), rows, known)
    return found, Cells(line, names + [""] * (found.width - len(names)))


def read_excel(path: Path, name: str | None, known: Collection[str]) -> Iterator[Row]:
    if layout := _find_layout(path, name, frozenset(known), path.stat().st_ctime_ns):
        survey, header = layout
        with _opened(path, name) as sheet:
            yield from name_cells(str(path), header, _read_cells(sheet, survey))
