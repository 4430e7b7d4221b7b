"""The values of `data.columns`: a column, a path into one, or a pattern of `{fields}`."""

import re
from functools import lru_cache
from typing import Any

from ltune.data.reading.rows import BadRow, column_key
from ltune.data.shapes.records import as_text

MISSING = object()
_FIELD = re.compile(r"""\{(?!\s*(?:\}|["'][^{}]*["']\s*:))([^{}\n]+)\}""")
"""Braces that are empty, or hold a JSON object, are text."""
_ESCAPES = {r"\n": "\n", r"\t": "\t", r"\\n": r"\n", r"\\t": r"\t"}


@lru_cache(maxsize=256)
def _pieces(selector: str) -> list[str]:
    """Text and fields in turn. A shell passes `\\n` on as two characters, so it is read here."""
    pieces = _FIELD.split(selector)
    pieces[::2] = [re.sub(r"\\\\?[nt]", lambda match: _ESCAPES[match[0]], text) for text in pieces[::2]]
    return pieces


def is_pattern(selector: str) -> bool:
    return len(_pieces(selector)) > 1


def names_in(selector: str) -> list[str]:
    return _pieces(selector)[1::2] or [selector]


def cell(row: dict[str, Any], name: str) -> Any:
    """A column, or a value inside one, as in `instances.0.output`."""
    if name in row:
        return row[name]
    for column, value in row.items():
        if column_key(column) == column_key(name):
            return value
    head, dot, rest = name.partition(".")
    inner = cell(row, head) if dot else MISSING
    if isinstance(inner, list):
        inner = {str(index): item for index, item in enumerate(inner)}
    return cell(inner, rest) if isinstance(inner, dict) else MISSING


def optional(row: dict[str, Any], *names: str) -> Any:
    return next((value for name in names if (value := cell(row, name)) not in (MISSING, None, "")), None)


def required(row: dict[str, Any], name: str) -> Any:
    if (value := cell(row, name)) is MISSING:
        raise BadRow("missing column", f"the row has no {name}")
    return value


def select(row: dict[str, Any], selector: str) -> Any:
    """A column's value, or a pattern filled in one pass, so that braces in cells stay text."""
    if selector in row or not is_pattern(selector):
        return required(row, selector)
    pieces = list(_pieces(selector))
    pieces[1::2] = [as_text(required(row, name), name) for name in pieces[1::2]]
    return "".join(pieces) if "".join(pieces[1::2]).strip() else ""
