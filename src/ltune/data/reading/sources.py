"""From a `Source` to tables of rows: files, folders, globs, `save_to_disk` folders and the Hub."""

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import xxhash
from huggingface_hub import try_to_load_from_cache

from ltune.config import Config, Source
from ltune.data.reading.csv_files import read_csv
from ltune.data.reading.excel_files import read_excel
from ltune.data.reading.folders import CSV, JSON, SUFFIXES, find_files, suffix_of
from ltune.data.reading.json_files import read_json
from ltune.data.reading.rows import Row
from ltune.data.reading.text_files import CHUNK, TextFile, read_text
from ltune.errors import UserError, first_line, require
from ltune.hub import HTTPError, explain

log = logging.getLogger(__name__)

_DEFAULT_SPLITS = {"train": ("train",), "val": ("validation", "val", "dev", "test")}


class Table(Protocol):
    """Rows that can be read any number of times, always in the same order."""

    name: str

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
                while chunk := file.read(CHUNK):
                    digest.update(chunk)
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    return digest.hexdigest()


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object of a column all the keys that any of them has, filled with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return [_without_nulls(item) for item in value]
    return value


def _arrow_rows(values: Iterable[dict[str, Any]]) -> Iterator[Row]:
    for number, row in enumerate(values, 1):
        yield Row(number, {name: _without_nulls(value) for name, value in row.items()})


class FileTable:
    def __init__(self, path: Path, source: Source, known_columns: Collection[str], rules: int) -> None:
        self.path, self.name, self._known_columns = path, str(path), known_columns
        self._text, self._sheet = TextFile(path, source.encoding, rules), source.sheet

    def rows(self) -> Iterator[Row]:
        suffix = suffix_of(self.path)
        if suffix in JSON:
            return read_json(self._text)
        if suffix in CSV:
            return read_csv(self._text, self._known_columns)
        if suffix == ".xlsx":
            return read_excel(self.path, self._sheet, self._known_columns)
        return self._parquet_rows() if suffix == ".parquet" else read_text(self._text)

    def _parquet_rows(self) -> Iterator[Row]:
        import pyarrow
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(self.path) as file:
                yield from _arrow_rows(row for batch in file.iter_batches(1024) for row in batch.to_pylist())
        except (pyarrow.ArrowException, OSError) as error:
            raise UserError(f"Cannot read {self.path} as Parquet: {first_line(error)}") from None

    @cached_property
    def size(self) -> int:
        return sum(1 for _ in self.rows())

    @cached_property
    def fingerprint(self) -> str:
        return suffix_of(self.path) + _hash_files([self.path])


class DatasetTable:
    """One split of a `datasets` dataset, on disk or streamed."""

    def __init__(self, name: str, dataset: Any) -> None:
        self.name, self._dataset = name, dataset.with_format(None)

    def rows(self) -> Iterator[Row]:
        try:
            yield from _arrow_rows(self._dataset)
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
        head = [row for row, _ in zip(self.rows(), range(100), strict=False)]
        return xxhash.xxh3_128_hexdigest(repr((self.name, self.size, head)).encode())


def _choose_split(source: Source, splits: Any, part: str) -> Table:
    wanted = (source.split,) if source.split else _DEFAULT_SPLITS[part]
    split = next((name for name in wanted if name in splits), None)
    require(
        split,
        f"data.{part}: {source.path} has no split {' or '.join(wanted)}. It has: {', '.join(splits)}. "
        f"Choose one, as in {{path: {source.path}, split: {next(iter(splits), 'train')}}}.",
    )
    return DatasetTable(":".join(filter(None, (source.path, source.subset, split))), splits[split])


def _open_saved(source: Source, part: str) -> Table:
    import datasets

    try:
        dataset = datasets.load_from_disk(source.path)
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"data.{part}: {source.path} is not a whole save_to_disk folder: {first_line(error)}") from None
    if isinstance(dataset, datasets.DatasetDict):
        return _choose_split(source, dataset, part)
    require(not source.split, f"data.{part}: {source.path} has no splits. Remove `split`.")
    return DatasetTable(source.path, dataset)


def _warn_of_another_revision(source: Source, splits: Any, cache_dir: str | None) -> None:
    """Without the Hub, the library takes its newest copy, whatever the revision. A copy's folder is named by commit."""
    card = try_to_load_from_cache(source.path, "README.md", cache_dir, source.revision, "dataset")
    wanted = Path(card).parent.name if isinstance(card, str) else str(source.revision)
    commits = {Path(file["filename"]).parent.name for files in splits.cache_files.values() for file in files}
    if not all(commit.startswith(wanted) for commit in commits):
        log.warning(
            f"{source.path} was read at commit {min(commits)[:7]}, which may not be the revision {source.revision}. "
            "Only the Hub can tell."
        )


def _open_hub(source: Source, part: str, streaming: bool, cache_dir: str | None) -> Table:
    import datasets

    try:
        splits = datasets.load_dataset(
            source.path, source.subset, revision=source.revision, streaming=streaming, cache_dir=cache_dir
        )
    except (OSError, ValueError, RuntimeError, HTTPError, datasets.exceptions.DatasetsError) as error:
        # The library's message about a wrong subset lists the right ones on its second line.
        advice = " ".join(str(error).splitlines()[:2]) if "onfig" in str(error) else explain(error)
        raise UserError(f"data.{part}: cannot load {source.path}: {advice}") from error
    if source.revision and not streaming:
        _warn_of_another_revision(source, splits, cache_dir)
    return _choose_split(source, splits, part)


def is_hub_id(name: str) -> bool:
    path = Path(name)
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name)) and suffix_of(path) not in SUFFIXES and not path.exists()


def open_tables(source: Source, part: str, known_columns: Collection[str], config: Config) -> list[Table]:
    """The tables of a source of `data.<part>`: one for each file, or one dataset split."""
    folder, rules, on_hub = Path(source.path), config.data.rules_version, is_hub_id(source.path)
    saved = (folder / "dataset_dict.json").is_file() or (
        (folder / "state.json").is_file() and any(folder.glob("*.arrow"))
    )
    files = [] if saved or on_hub else find_files(source, part, rules)
    suffixes = set(map(suffix_of, files))
    fitting = {"subset": on_hub, "revision": on_hub, "sheet": ".xlsx" in suffixes}
    for name, fits in (fitting | {"encoding": bool(suffixes - {".xlsx", ".parquet"})}).items():
        what = "is local and has" if name in ("subset", "revision") else "has"
        require(fits or not getattr(source, name), f"data.{part}: {source.path} {what} no {name}. Remove it.")
    if on_hub:
        return [_open_hub(source, part, config.data.streaming, config.model.cache_dir)]
    return [_open_saved(source, part)] if saved else [FileTable(file, source, known_columns, rules) for file in files]
