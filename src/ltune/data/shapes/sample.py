"""A table's first sound rows, from which its shape is told."""

from collections.abc import Callable
from dataclasses import replace

from ltune.config import DataConfig
from ltune.data.reading.rows import column_key
from ltune.data.shapes.columns import RawRows
from ltune.data.shapes.keys import is_empty, snake
from ltune.data.shapes.selectors import MISSING, cell, names_in
from ltune.data.shapes.shape import Shape
from ltune.errors import UserError, did_you_mean


def blank_shape(options: DataConfig) -> Shape:
    return Shape("", ignore_keys=tuple(map(snake, options.ignore_keys)))


class Sample:
    def __init__(self, source: str, rows: RawRows, columns: dict[str, str] | None, options: DataConfig) -> None:
        """`columns` are the user's."""
        self.source, self.rows, self.columns, self.blank = source, rows, columns or {}, blank_shape(options)
        everything = {column_key(name): name for row in rows for name in row}
        self._all = list(everything.values())
        self.names = {key: name for key, name in everything.items() if self._counts(key, name)}
        """Each column that may decide the shape, by its `column_key`."""
        wanted = [name for chosen in self.columns.values() if chosen not in self._all for name in names_in(chosen)]
        self.absent = [name for name in wanted if all(cell(row, name) is MISSING for row in rows)]
        """What the user's columns name, and no row has."""

    def _counts(self, key: str, name: str) -> bool:
        """A column that few rows have is left to fail row by row. A context would not fail, but go missing."""
        if snake(name) in self.blank.ignore_keys:
            return False
        having = sum(cell(row, name) is not MISSING for row in self.rows)
        return name in self.rows[0] or key == "context" or 2 * having >= len(self.rows)

    @property
    def listing(self) -> str:
        return f"Its columns are: {', '.join(self._all)}."

    def require_columns(self) -> None:
        if self.absent:
            name, hint = self.absent[0], did_you_mean(self.absent[0], self._all)
            raise UserError(
                f"{self.source}: data.columns names {name}, which is not there. {self.listing}{hint}", "data.columns"
            )

    def with_ignored(self, shape: Shape) -> Shape:
        """The shape, knowing which of these columns it does not read."""

        def is_read(name: str) -> bool:
            value: object = next((row[name] for row in self.rows if not is_empty(row.get(name))), [])
            return shape.reads(name, value) and snake(name) not in shape.ignore_keys

        return replace(shape, ignored=tuple(name for name in self._all if not is_read(name)))


Detect = Callable[[Sample], Shape]
