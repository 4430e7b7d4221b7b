"""Results that cost a forward pass and never change, kept on disk under a digest of what they came from."""

import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from ltune.errors import UserError


class Memo:
    """Several processes may use one file at once."""

    def __init__(self, path: Path, table: str, what: str) -> None:
        self.path, self._table, self._what = path, table, what

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, timeout=60)) as connection, connection:
                connection.execute(f"CREATE TABLE IF NOT EXISTS {self._table} (tokens BLOB PRIMARY KEY, value)")
                yield connection
        except (OSError, sqlite3.Error) as error:
            raise UserError(
                f"Cannot keep {self._what} in {self.path}: {error}. Delete it, or set data.cache_dir to another folder."
            ) from None

    def recall(self, keys: list[bytes]) -> list[Any]:
        """None for what is not there."""
        with self._open() as store:
            query = f"SELECT value FROM {self._table} WHERE tokens = ?"
            return [row and row[0] for row in (store.execute(query, [key]).fetchone() for key in keys)]

    def remember(self, values: Mapping[bytes, float | str | bytes]) -> None:
        with self._open() as store:
            store.executemany(f"INSERT OR REPLACE INTO {self._table} VALUES (?, ?)", values.items())
