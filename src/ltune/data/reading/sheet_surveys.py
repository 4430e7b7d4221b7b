"""What openpyxl's reader of rows does not tell about a sheet: its true extent, merged cells and unsaved formulas."""

from typing import Any, NamedTuple
from xml.etree.ElementTree import iterparse

from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries
from openpyxl.xml.constants import SHEET_MAIN_NS

_ROW, _CELL, _FORMULA, _VALUE, _MERGE = (f"{{{SHEET_MAIN_NS}}}{tag}" for tag in ("row", "c", "f", "v", "mergeCell"))


class Survey(NamedTuple):
    """Rows and columns count from 1."""

    height: int
    width: int
    """To the last cell that holds anything. The size that a sheet states may be too small, or count formatting."""
    merged: dict[int, dict[int, int]]
    """For each row, the columns in which a merged cell starts, each with the last row that it covers."""
    unsaved: set[tuple[int, int]]
    """The places of formulas whose value the program that wrote them did not compute."""


def survey(sheet: Any) -> Survey:
    """Of a sheet that was opened read-only."""
    height = width = row = column = 0
    merged: dict[int, dict[int, int]] = {}
    unsaved = set()
    with sheet._get_source() as xml:  # the public way to merged cells loads every cell, covered ones too
        for event, element in iterparse(xml, ("start", "end")):
            if event == "start":
                if element.tag == _ROW:
                    row, column = int(float(element.get("r", row + 1))), 0
                continue
            if element.tag == _CELL:
                column = coordinate_to_tuple(place)[1] if (place := element.get("r")) else column + 1
                if len(element):
                    height, width = max(height, row), max(width, column)
                if element.find(_FORMULA) is not None and element.get("t", "n") == "n" and not element.findtext(_VALUE):
                    unsaved.add((row, column))
            elif element.tag == _MERGE:
                left, top, _, bottom = range_boundaries(element.get("ref", ""))
                if left and top and bottom and bottom > top:
                    merged.setdefault(top, {})[left] = bottom
            if element.tag in (_ROW, _CELL, _MERGE):
                element.clear()
    return Survey(height, width, merged, unsaved)
