"""Parquet files and Arrow tables, as the rows that the same data would give in JSON."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow import parquet

from ltune.data.reading.json_files import parse_json
from ltune.data.reading.rows import MAX_ROW_CHARACTERS, BadRow, Row, check_unpacked, too_large
from ltune.errors import UserError, first_line

BATCH_ROWS = 16
"""Few, because Parquet stores a repeated text once, and a batch holds it for each row."""

_Decoder = Callable[[Any], Any]


def _decode_members(members: Iterable[pyarrow.Field]) -> _Decoder:
    decoders = {member.name: decode for member in members if (decode := _decoder(member.type))}
    return lambda values: values | {n: decode(values[n]) for n, decode in decoders.items() if values[n] is not None}


@lru_cache(maxsize=1024)
def _decoder(kind: pyarrow.DataType) -> _Decoder | None:
    """From what `to_pylist` gives for a value that is not null. None if that is right already."""
    if isinstance(kind, pyarrow.JsonType):
        return parse_json
    if kind in (pyarrow.float32(), pyarrow.float16()):
        narrow = np.float32 if kind == pyarrow.float32() else np.float16
        return lambda value: float(str(narrow(value)))  # the fewest digits that mean this value
    if pyarrow.types.is_struct(kind):
        decode = _decode_members(kind.fields)
        # Arrow gives every object of a column all the keys that any of them has, filled with nulls.
        return lambda values: {name: value for name, value in decode(values).items() if values[name] is not None}
    if pyarrow.types.is_map(kind):
        item = _decoder(kind.item_type)
        return lambda pairs: {str(key): item(value) if item and value is not None else value for key, value in pairs}
    if pyarrow.types.is_dictionary(kind):
        return _decoder(kind.value_type)
    if hasattr(kind, "value_field") and (element := _decoder(kind.value_type)):  # any of the kinds of list
        return lambda values: [None if value is None else element(value) for value in values]
    return None


def _values(batch: pyarrow.Table | pyarrow.RecordBatch) -> Iterator[dict[str, Any] | BadRow]:
    if batch.nbytes > MAX_ROW_CHARACTERS and len(batch) > 1:
        yield from (value for index in range(len(batch)) for value in _values(batch.slice(index, 1)))
        return
    if batch.nbytes > 4 * MAX_ROW_CHARACTERS:  # a character takes four bytes at most
        yield too_large()
        return
    decode = _decode_members(batch.schema)
    for row in batch.to_pylist():
        try:
            yield decode(row)
        except BadRow as fault:
            yield fault


def read_batches(batches: Iterable[pyarrow.Table | pyarrow.RecordBatch]) -> Iterator[Row]:
    return (Row(*numbered) for numbered in enumerate((value for batch in batches for value in _values(batch)), 1))


def read_parquet(path: Path) -> Iterator[Row]:
    try:
        with path.open("rb") as content, parquet.ParquetFile(content, arrow_extensions_enabled=True) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            columns = (group.column(index) for group in groups for index in range(group.num_columns))
            size = sum(max(column.total_uncompressed_size, column.num_values) for column in columns)
            check_unpacked(path, size, "If that is right, save the rows as JSON lines.")
            yield from read_batches(file.iter_batches(BATCH_ROWS, use_threads=False))
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path} as Parquet: {first_line(error)}") from None
