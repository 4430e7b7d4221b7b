"""What the analyst is asked. Only its process imports this module, and with it torch."""

import io
import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from itertools import islice
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

from huggingface_hub import model_info

from ltune.config import Config
from ltune.config.files import dump_yaml
from ltune.data.reading.rows import BadRow
from ltune.data.reading.sources import open_tables
from ltune.data.shapes.detect import known_columns
from ltune.data.shapes.records import as_json
from ltune.data.summary import really_dropped
from ltune.hub import HTTPError
from ltune.reports.comparison import compare, comparison_tables
from ltune.run.loader import Run
from ltune.web.ui.analyst import Command

_SHOWN_ROWS, _READ_ROWS = 5, 200
_SHOWN_COLUMNS, _SHOWN_CHARACTERS = 60, 300


@contextmanager
def _warnings() -> Iterator[list[str]]:
    logger, handler, found = logging.getLogger("ltune"), BufferingHandler(1000), list[str]()
    logger.handlers = [handler]
    yield found
    found += [record.getMessage() for record in handler.buffer if record.levelno >= logging.WARNING]


def _cell(row: dict[str, Any], name: str) -> str:
    value = row.get(name, "")
    try:
        text = value if isinstance(value, str) else as_json(value, name)
    except BadRow as fault:
        text = f"({fault.reason})"
    return text[:_SHOWN_CHARACTERS] + "…" * (len(text) > _SHOWN_CHARACTERS)


class Questions:
    def __init__(self, command: Command) -> None:
        self._command = command

    def rows(self, config: Config) -> dict[str, Any]:
        """The start of the first training source, as it is read before any column has a role."""
        source = config.data.sources("train")[0]
        with _warnings():  # `inspect` repeats them
            table = open_tables(source, "train", known_columns(None, config.data.rules_version), config)[0]
            rows = list(islice(table.rows(), _READ_ROWS))
        columns = list(dict.fromkeys(name for row in rows if isinstance(row.value, dict) for name in row.value))
        shown = [
            (line, [_cell(value, name) for name in columns[:_SHOWN_COLUMNS]] if isinstance(value, dict) else str(value))
            for line, value in rows[:_SHOWN_ROWS]
        ]
        return {"name": table.name, "columns": columns, "headings": columns[:_SHOWN_COLUMNS], "rows": shown}

    def inspect(self, values: dict[str, Any]) -> dict[str, Any]:
        """`ltune inspect --json`, with the warnings that it logs on the way. Held-out rows do not count as dropped."""
        output, errors = io.StringIO(), io.StringIO()
        with tempfile.TemporaryDirectory() as scratch, redirect_stdout(output), redirect_stderr(errors):
            (path := Path(scratch, "config.yaml")).write_text(dump_yaml(values), encoding="utf-8")
            self._command(["inspect", "--config", str(path), "--json", "--samples", "3"])
        figures = json.loads(output.getvalue())
        logged = [line.partition("Warning: ")[2] for line in errors.getvalue().splitlines() if "Warning: " in line[:9]]
        warnings = list(dict.fromkeys(logged + figures["warnings"]))
        return figures | {"warnings": warnings, "dropped": really_dropped(figures["dropped"])}

    def is_gated(self, name: str) -> bool | None:
        """None if the Hub does not say."""
        if Path(name).exists():
            return False
        with suppress(HTTPError, OSError, ValueError):
            gated = model_info(name, timeout=5).gated
            return None if gated is None else bool(gated)
        return None

    def compare(self, names: list[str]) -> dict[str, Any]:
        """The tables of `ltune compare`, and its warnings."""
        with _warnings() as warnings:
            result = compare([Run(name) for name in names])
        return result | {"tables": comparison_tables(result, names), "warnings": warnings}
