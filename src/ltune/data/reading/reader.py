"""One source, opened: its tables, their shapes, and the rows that `fraction` and `max_examples` select."""

import json
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ltune.config import Config, Source
from ltune.data.reading.rows import BadRow, Row, Tally, Unusable
from ltune.data.reading.sources import FileTable, Table, open_tables
from ltune.data.reading.transform import Transformed
from ltune.data.retrieval.beir import Beir, is_beir
from ltune.data.shapes.detect import SAMPLE_ROWS, known_columns
from ltune.data.shapes.records import Conversation
from ltune.data.shapes.sample import Detect, Sample
from ltune.data.shapes.shape import Shape
from ltune.errors import UserError, require

STREAM_ROWS = 10_000
"""A stream may have no end, so this many rows stand for it."""
_FIRST_ANSWERS = 200


class Selected(NamedTuple):
    table: int
    index: int  # type: ignore[assignment]
    """The row's index in the whole source."""
    row: Row
    origin: int
    """Its index in its table before `data.transform`. Rows that were made from one share it."""


def _traced_rows(table: Table) -> Iterator[tuple[int, Row]]:
    return table.traced_rows() if isinstance(table, Transformed) else enumerate(table.rows())


class Reader:
    def __init__(self, config: Config, source: Source, part: str, detect: Detect) -> None:
        self.source, self._config, self._detect_shape = source, config, detect
        require(
            config.is_retriever or not (is_beir(source) or "query" in (source.columns or ())),
            f"{source.path}: these are queries and their passages. To train a retriever, set\n  objective: contrastive",
        )
        self.tables: list[Table]
        if is_beir(source):
            key = "data.transform" if config.data.transform else "data.columns"
            require(not (config.data.transform or source.columns), f"{source.path} is in BEIR's layout. Remove {key}.")
            self.tables = [Beir(source, part)]
        else:
            self.tables = open_tables(source, part, known_columns(source.columns), config)
        self._file_names = [table.name for table in self.tables if isinstance(table, FileTable)]
        if path := config.data.transform:
            can_count = bool(self._file_names) or not config.data.streaming
            compared = None if can_count else config.data.max_val_examples
            if config.data.streaming and part == "train":
                compared = STREAM_ROWS
            self.tables = [Transformed(table, path, can_count, compared) for table in self.tables]
        self._shapes: dict[int, Shape] = {}

    @property
    def files(self) -> list[str]:
        """Those that a folder or a glob came to, by their names within it."""
        names = self._file_names
        if not names or self.source.local_path.is_file():
            return []
        root = os.path.commonpath([Path(name).parent for name in names])
        return [os.path.relpath(name, root or ".") for name in names]

    def shape(self, table: int) -> Shape:
        if table not in self._shapes:
            self._shapes[table] = self._detect(self.tables[table])
        return self._shapes[table]

    def _detect(self, table: Table) -> Shape:
        sample = list(islice((row for row in table.rows() if not isinstance(row.value, Unusable)), SAMPLE_ROWS))
        require(
            sample or not self._config.data.transform,
            f"{table.name}: data.transform leaves no rows. It must return those to keep.",
        )
        sound = [row.value for row in sample if isinstance(row.value, dict)]
        if sound:
            first_rows = Sample(table.name, sound, self.source.columns, self._config, table.folder)
            shape = self._with_images(first_rows, first_rows.shape(self._detect_shape), len(sample) == SAMPLE_ROWS)
            return self._with_references(shape) if self.source.lists == "references" else shape
        tally = Tally()
        for row in sample:
            assert isinstance(row.value, BadRow)
            tally.drop(table.name, row.line, row.value)
        raise UserError("\n  ".join([f"{table.name} has no rows that can be read.", *tally.errors]))

    def _with_images(self, sample: Sample, shape: Shape, has_more_rows: bool) -> Shape:
        """A model with a tower is not trained blind on rows that have images."""
        if shape.is_named:
            may_come = has_more_rows and shape.takes_images and not sample.image
            return replace(shape, awaits_images=True) if may_come and sample.has_tower() else shape
        if (name := sample.unread_images(shape)) and sample.has_tower():
            raise UserError(
                f"{sample.source}: {name} names image files, which the model would not be shown. Set one of:\n"
                f"  data.columns: {{image: {json.dumps(name, ensure_ascii=False)}}}\n"
                f"  data.ignore_keys: {json.dumps([name], ensure_ascii=False)}",
                "data.columns",
            )
        return shape

    def _with_references(self, shape: Shape) -> Shape:
        require(
            shape.takes_references,
            f"{self.source.path} has lists: references, but its rows have no one answer each. Remove that key.",
        )
        return replace(shape, has_references=True)

    def conversations(self, table: int, count: int | None) -> Iterator[Conversation]:
        """The sound ones among so many of its first rows. None is all its rows."""
        shape = self.shape(table)
        for _, value in islice(self.tables[table].rows(), count if shape.has_answers else 0):
            with suppress(BadRow):
                if isinstance(value, dict) and isinstance(chat := shape.read(value, None), Conversation):
                    yield chat

    def first_answers(self, count: int | None = _FIRST_ANSWERS) -> list[str]:
        """Those that end the first rows of the first table."""
        chats = self.conversations(0, count)
        return [chat.messages[index]["content"] for chat in chats for index in chat.answers()[-1:]]

    def check(self) -> Tally:
        """The bad rows that show without a tokenizer."""
        tally = Tally()
        for table, _, (line, value), _ in self.select():
            tally.read += 1
            try:
                if isinstance(value, BadRow):
                    raise value
                self.shape(table).read(value, None)
            except BadRow as fault:
                tally.drop(self.tables[table].name, line, fault)
        return tally

    @cached_property
    def size(self) -> int | None:
        """The rows in all tables, if known. For files, this reads them."""
        sizes = [table.size for table in self.tables]
        return None if None in sizes else sum(size or 0 for size in sizes)

    def rows_for(self, fraction: float) -> int:
        """floor(fraction x size), with the fraction as it was written: 0.29 of 100 rows is 29."""
        require(
            self.size is not None,
            f"{self.source.path} is streamed and does not state its size, so fraction has no meaning. "
            "Use max_examples.",
        )
        return math.floor(Fraction(str(fraction)) * (self.size or 0))

    def select(self, fraction: float = 1) -> Iterator[Selected]:
        """The first `fraction` of the rows, less those outside each table's sample. Above 1, each still comes once."""
        limit = self.rows_for(fraction) if fraction < 1 else math.inf
        start = 0
        for number, table in enumerate(self.tables):
            chosen = self._sample(number, limit - start)
            last = min(limit - start - 1, math.inf if chosen is None else max(chosen, default=-1))
            index = -1
            for index, (origin, row) in enumerate(_traced_rows(table)):
                if index > last:
                    break
                if chosen is None or index in chosen:
                    yield Selected(number, start + index, row, origin)
            start += index + 1 if chosen is None else table.size or 0
            if start >= limit:
                return

    def _sample(self, number: int, room: float) -> set[int] | None:
        count = self.source.max_examples
        if count is None:
            return None
        size = self.tables[number].size
        if size is None:  # a stream of unknown length offers only its start
            return set(range(count))
        size = int(min(size, room))
        random = np.random.default_rng([self._config.data_seed, number])
        return set(random.choice(size, min(count, size), replace=False).tolist())
