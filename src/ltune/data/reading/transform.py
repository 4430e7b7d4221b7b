"""`data.transform`: the user's function between a table's rows and everything that reads them."""

import inspect
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import xxhash

from ltune import plugins
from ltune.data.reading.rows import BadRow, ErrorCell, Row, Unusable
from ltune.data.reading.sources import Table
from ltune.errors import UserError

_KEY = "data.transform"


@cache
def _source_digest(function: Callable[..., Any]) -> str:
    """Of the file, or the notebook cell, as it was when the function was first used: that is the code that runs."""
    inner = inspect.unwrap(getattr(function, "func", function))
    inner = inner if inspect.isroutine(inner) or inspect.isclass(inner) else type(inner)
    file = Path(inspect.getfile(inner))
    return xxhash.xxh3_128_hexdigest(file.read_bytes() if file.is_file() else inspect.getsource(inner).encode())


def _of_axolotl(make: Callable[..., Any]) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """A dataset's `type` there takes the config, and gives a function for `datasets.map`, perhaps with options."""
    made = make({})
    function, options = made if isinstance(made, tuple) else (made, {})
    removed = options.get("remove_columns") or []
    removed = [removed] if isinstance(removed, str) else removed
    return lambda row: {name: value for name, value in row.items() if name not in removed} | function(row)


class Transformed:
    """A row that becomes several keeps its line in each. A dropped one stays as a fault, to be counted."""

    def __init__(self, table: Table, path: str, can_count: bool, compared_rows: int | None = None) -> None:
        """`compared_rows` limits the fingerprint to the start of a table that may have no end."""
        self.name, self._table, self._path, self._can_count = table.name, table, path, can_count
        self.folder, self._compared_rows = table.folder, compared_rows
        self._written = plugins.find(path, _KEY)
        with plugins.blaming(_KEY, path):
            is_axolotls = callable(self._written) and [*inspect.signature(self._written).parameters][:1] == ["cfg"]
            self._function = _of_axolotl(self._written) if is_axolotls else self._written
        plugins.check_call(self._function, _KEY, path, ["row"], {})

    def rows(self) -> Iterator[Row]:
        return (row for _, row in self.traced_rows())

    def traced_rows(self) -> Iterator[tuple[int, Row]]:
        """Each with the index of the row that it was made from."""
        for origin, (line, value) in enumerate(self._table.rows()):
            for result in [value] if isinstance(value, BadRow) else self._results(value):
                yield origin, Row(line, result)

    def _results(self, row: dict[str, Any]) -> list[Any]:
        errors = [cell for cell in row.values() if isinstance(cell, ErrorCell)]
        try:
            result = self._function(row)
        except Exception as error:
            return [BadRow(f"{_KEY} failed", plugins.fault_in(error))]
        if result is None:
            result = []
        results = result if isinstance(result, list) else [result]
        for each in results:
            if not (isinstance(each, dict) and all(isinstance(name, str) for name in each)):
                advice = "it must return a dict of columns, a list of them, or None"
                return [BadRow(f"{_KEY} failed", f"{self._path} gave a {type(each).__name__}; {advice}")]
            for cell in errors:  # inside another text, it would pass for data
                if any(cell in str(value).upper() for value in each.values() if not isinstance(value, ErrorCell)):
                    return [cell.fault]
        return results or [Unusable(f"dropped by {_KEY}")]

    @cached_property
    def size(self) -> int | None:
        return sum(1 for _ in self.rows()) if self._can_count else None

    @cached_property
    def fingerprint(self) -> str:
        """It covers the rows that come out, since those also depend on whatever the function imports or opens."""
        try:
            source = _source_digest(self._written)
        except (OSError, TypeError):
            raise UserError(
                f"{_KEY}: the source of {self._path} is out of reach, so a change to it would go unnoticed. "
                "Define it in a file.",
                _KEY,
            ) from None
        made = xxhash.xxh3_128()
        for traced in islice(self.traced_rows(), self._compared_rows):
            made.update(repr(traced).encode(errors="backslashreplace"))
        return f"{self._table.fingerprint}:{self._path}:{source}:{made.hexdigest()}"
