"""A table's first sound rows, from which its shape is told."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ltune.config import Config, DataConfig
from ltune.data.reading.rows import column_key
from ltune.data.shapes import images
from ltune.data.shapes.columns import RawRows
from ltune.data.shapes.keys import is_empty, snake
from ltune.data.shapes.selectors import MISSING, cell, names_in
from ltune.data.shapes.shape import Shape, column_names
from ltune.errors import UserError, did_you_mean, require
from ltune.images.families import names_a_tower


def blank_shape(options: DataConfig, folder: str = "") -> Shape:
    return Shape("", ignore_keys=tuple(map(snake, options.ignore_keys)), folder=folder)


class Sample:
    def __init__(
        self,
        source: str,
        rows: RawRows,
        columns: dict[str, str] | None,
        config: Config,
        folder: str = "",
        has_tower: bool | None = None,
    ) -> None:
        """`columns` are the user's. That of the images is kept apart, since it goes with any of the others."""
        self.source, self.rows, self.blank, self._model = source, rows, blank_shape(config.data, folder), config.model
        self.has_tower = partial(names_a_tower, config.model) if has_tower is None else lambda: has_tower
        self.columns, given = {role: name for role, name in (columns or {}).items() if role != "image"}, columns or {}
        everything = {column_key(name): name for row in rows for name in row}
        self._all = list(everything.values())
        free = everything.keys() - column_names(self.columns) - set(self.blank.ignore_keys)
        usual = (everything[key] for key in images.COLUMNS if key in free)
        filled = (name for name in usual if not all(is_empty(row.get(name)) for row in rows))
        self.image = given.get("image") or next(filled, None)
        self._is_image_named, shown = "image" in given, column_names({"image": self.image or ""})
        self.names = {key: name for key, name in everything.items() if self._counts(key, name) and key not in shown}
        """Each column that may decide the shape, by its `column_key`."""
        wanted = [name for chosen in given.values() if chosen not in self._all for name in names_in(chosen)]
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

    def shape(self, detect: "Detect") -> Shape:
        """Beside columns that the user has named, a column of paths is left on purpose if the model has no tower."""
        shape = detect(self)
        if not (self.image and shape.takes_images):
            require(not self._is_image_named, f"{self.source}: these rows cannot have images.", "data.columns")
            return shape
        is_a_guess = shape.is_named and not self._is_image_named and self._model.name_or_path
        if is_a_guess and not self.has_tower():
            return shape
        ignored = tuple(name for name in shape.ignored if column_key(name) not in column_names({"image": self.image}))
        return replace(shape, columns=shape.columns | {"image": self.image}, ignored=ignored)

    def unread_images(self, shape: Shape) -> str | None:
        """A column that names image files, in rows that the shape reads as text."""
        if self.image:
            return None
        read = column_names(shape.columns)
        unread = (name for name in self._all if column_key(name) not in read and snake(name) not in shape.ignore_keys)
        for name in unread:
            first = next((row[name] for row in self.rows if not is_empty(row.get(name))), None)
            if images.is_image_file(first, shape.folder):
                return name
        return None

    def with_ignored(self, shape: Shape) -> Shape:
        """The shape, knowing which of these columns it does not read."""

        def is_read(name: str) -> bool:
            value: object = next((row[name] for row in self.rows if not is_empty(row.get(name))), [])
            return shape.reads(name, value) and snake(name) not in shape.ignore_keys

        return replace(shape, ignored=tuple(name for name in self._all if not is_read(name)))


Detect = Callable[[Sample], Shape]
