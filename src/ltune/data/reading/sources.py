"""From a `Source` to tables of rows: files, folders, globs, `save_to_disk` folders and the Hub."""

import hashlib
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any, Protocol

import xxhash

from ltune.config import Config, Source
from ltune.data.reading.arrow_files import BATCH_ROWS, read_batches, read_parquet
from ltune.data.reading.csv_files import read_csv
from ltune.data.reading.excel_files import read_excel
from ltune.data.reading.folders import CSV, JSON, SUFFIXES, find_files, find_images, suffix_of, with_split
from ltune.data.reading.hub_datasets import load_splits
from ltune.data.reading.image_folders import ImageFolder
from ltune.data.reading.json_files import read_json
from ltune.data.reading.rows import Row
from ltune.data.reading.text_files import TextFile, read_text
from ltune.errors import UserError, first_line, require
from ltune.hub import HTTPError, explain
from ltune.images.families import names_a_tower

DEFAULT_SPLITS = {"train": ("train",), "val": ("validation", "val", "dev")}


class Table(Protocol):
    """Rows that can be read any number of times, always in the same order."""

    name: str
    folder: str
    """What the paths of its images are relative to."""

    def rows(self) -> Iterator[Row]: ...

    @property
    def size(self) -> int | None:
        """The number of rows, unless only a download would tell."""

    @property
    def fingerprint(self) -> str:
        """Changes when the content does."""


def _hash_files(paths: Iterable[Path]) -> str:
    digest = xxhash.xxh3_128()
    for path in paths:
        try:
            with path.open("rb") as file:
                hashlib.file_digest(file, lambda: digest)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


class FileTable:
    def __init__(self, path: Path, source: Source, known_columns: Collection[str]) -> None:
        self.path, self.name, self._known_columns = path, str(path), known_columns
        self.folder = str(path.parent)
        self._text, self._sheet = TextFile(path, source.encoding), source.sheet

    def rows(self) -> Iterator[Row]:
        suffix = suffix_of(self.path)
        if suffix in JSON:
            return read_json(self._text)
        if suffix in CSV:
            return read_csv(self._text, self._known_columns)
        if suffix == ".xlsx":
            return read_excel(self.path, self._sheet, self._known_columns)
        return read_parquet(self.path) if suffix == ".parquet" else read_text(self._text)

    @cached_property
    def size(self) -> int:
        return sum(1 for _ in self.rows())

    @cached_property
    def fingerprint(self) -> str:
        return suffix_of(self.path) + _hash_files([self.path])


class DatasetTable:
    """One split of a `datasets` dataset, on disk or streamed."""

    def __init__(self, name: str, dataset: Any, folder: Path) -> None:
        self.name, self._dataset, self.folder = name, dataset.with_format("arrow"), str(folder)

    def rows(self) -> Iterator[Row]:
        # A stream's files may differ in their columns, and a batch could not span two of them.
        batch_rows = BATCH_ROWS if hasattr(self._dataset, "__len__") else 1
        try:
            yield from read_batches(self._dataset.iter(batch_rows))
        except (OSError, HTTPError) as error:
            raise UserError(f"Reading {self.name} failed: {explain(error)}") from error

    @property
    def size(self) -> int | None:
        if hasattr(self._dataset, "__len__"):
            return len(self._dataset)
        split = (self._dataset.info.splits or {}).get(str(self._dataset.split))
        return (split and split.num_examples) or None

    @cached_property
    def fingerprint(self) -> str:
        if files := getattr(self._dataset, "cache_files", None):
            return _hash_files(Path(file["filename"]) for file in files)
        # A stream's content is out of reach, so its name and its first rows stand for it.
        head = list(islice(self.rows(), 100))
        return xxhash.xxh3_128_hexdigest(repr((self.name, self.size, head)).encode())


def _choose_split(source: Source, splits: Any, part: str) -> Table:
    wanted = (source.split,) if source.split else DEFAULT_SPLITS[part]
    split = next((name for name in wanted if name in splits), None)
    require(
        split,
        f"data.{part}: {source.path} has no split {' or '.join(wanted)}. It has: {', '.join(splits)}. "
        f"Choose one, as in {with_split(source, [*splits][-1 if part == 'val' else 0] if splits else 'train')}.",
    )
    name = ":".join(filter(None, (source.path, source.subset, split)))
    return DatasetTable(name, splits[split], Path() if is_hub_id(source.path) else source.local_path)


def _open_saved(source: Source, part: str) -> Table:
    import datasets

    try:
        dataset = datasets.load_from_disk(str(source.local_path))
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"data.{part}: {source.path} is not a whole save_to_disk folder: {first_line(error)}") from None
    if isinstance(dataset, datasets.DatasetDict):
        return _choose_split(source, dataset, part)
    require(not source.split, f"data.{part}: {source.path} has no splits. Remove `split`.")
    return DatasetTable(source.path, dataset, source.local_path)


def is_hub_id(name: str) -> bool:
    path = Path(name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and suffix_of(path) not in SUFFIXES and not path.exists()


def open_tables(source: Source, part: str, known_columns: Collection[str], config: Config) -> list[Table]:
    """The tables of a source of `data.<part>`: one for each file, or one dataset split."""
    folder, on_hub = source.local_path, is_hub_id(source.path)
    saved = (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )
    images = None if saved or on_hub else find_images(source, part, lambda: names_a_tower(config.model))
    files = [] if saved or on_hub or images else find_files(source, part)
    suffixes = set(map(suffix_of, files))
    for name in ("subset", "revision"):
        require(
            on_hub or not getattr(source, name), f"data.{part}: {source.path} is local and has no {name}. Remove it."
        )
    for name, fitting in (("sheet", suffixes & {".xlsx"}), ("encoding", suffixes - {".xlsx", ".parquet"})):
        require(fitting or not getattr(source, name), f"data.{part}: {source.path} has no {name}. Remove it.")
    if images:
        return [ImageFolder(*images)]
    if on_hub:
        return [_choose_split(source, load_splits(source, part, config.data.streaming, config.model.cache_dir), part)]
    return [_open_saved(source, part)] if saved else [FileTable(file, source, known_columns) for file in files]
