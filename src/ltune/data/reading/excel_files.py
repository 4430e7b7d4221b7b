"""A sheet of an .xlsx workbook. A cell is its value as text, whatever its display format."""

import warnings
import zlib
from collections.abc import Collection, Iterator
from contextlib import closing
from datetime import datetime, time
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

from ltune.data.reading.grids import PREVIEW_ROWS, Cells, find_header, name_cells
from ltune.data.reading.rows import BadRow, Row
from ltune.errors import UserError, did_you_mean, first_line, require


def _text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime):
        return value.date().isoformat() if value.time() == time() else value.isoformat(" ")
    if isinstance(value, float):
        return f"{value:.15g}"  # the digits that Excel keeps
    if isinstance(value, int) and not isinstance(value, bool) and not cell.number_format.strip("0"):
        return str(value).zfill(len(cell.number_format))  # a code such as 007
    return "" if value is None else str(value).upper() if isinstance(value, bool) else str(value)


def _choose_sheet(path: Path, workbook: Any, name: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in workbook.worksheets}
    for sheet in sheets.values():
        sheet.reset_dimensions()  # some programs state a size that leaves rows out
    if name is None:
        filled = [title for title, s in sheets.items() if s.sheet_state == "visible" and any(map(any, s.values))]
        require(
            len(filled) < 2,
            f"{path} has the sheets {', '.join(filled)}. Choose one, as in {{path: {path}, sheet: NAME}}.",
        )
        name = next(iter([*filled, *sheets]))
    require(name in sheets, f"{path} has no sheet {name}. It has: {', '.join(sheets)}.{did_you_mean(name, sheets)}")
    return sheets[name]


def _read_cells(path: Path, sheet: str | None, width: int) -> Iterator[tuple[int, list[str] | BadRow]]:
    from openpyxl import load_workbook
    from openpyxl.utils.escape import unescape

    try:
        with warnings.catch_warnings(action="ignore"):  # of styles and extensions, which hold no data
            values, formulas = (load_workbook(path, read_only=True, data_only=only) for only in (True, False))
        with closing(values), closing(formulas):
            chosen = _choose_sheet(path, values, sheet)
            written = _choose_sheet(path, formulas, chosen.title)
            for line, (row, sources) in enumerate(zip(chosen.iter_rows(), written.iter_rows(), strict=True), 1):
                pairs = zip(row, sources, strict=True)
                blank = next(
                    (s for c, s in pairs if s.data_type == "f" and (c.value, c.data_type) == (None, "n")), None
                )
                cells = [unescape(_text(cell)) for cell in row]
                if error := next((cell for cell in row if cell.data_type == "e"), None):
                    yield line, BadRow("a formula's error", f"{error.coordinate} is {error.value}")
                elif blank:
                    yield line, BadRow("a formula without a value", f"in {blank.coordinate}; save the file in Excel")
                elif "".join(cells).strip():
                    yield line, cells + [""] * (width - len(cells))
    except (OSError, BadZipFile, KeyError, ValueError, SyntaxError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path} as an Excel workbook: {first_line(error)}. Save it as .xlsx.") from None


@lru_cache(maxsize=1024)
def _header(path: Path, sheet: str | None, known: frozenset[str], _changed: int) -> Cells | None:
    rows = [
        Cells(n, cells) for n, cells in islice(_read_cells(path, sheet, 0), PREVIEW_ROWS) if isinstance(cells, list)
    ]
    return find_header(str(path), rows, known) if rows else None


def read_excel(path: Path, sheet: str | None, known: Collection[str]) -> Iterator[Row]:
    if header := _header(path, sheet, frozenset(known), path.stat().st_ctime_ns):
        yield from name_cells(str(path), header, _read_cells(path, sheet, len(header.cells)), "give each a heading")
