"""A folder in BEIR's layout: a corpus, queries, and for each split the grades of passages in qrels/."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import xxhash

from ltune.config import Source
from ltune.data.reading.folders import SUFFIXES, suffix_of, with_split
from ltune.data.reading.rows import BadRow, Row, Unusable
from ltune.data.reading.sources import DEFAULT_SPLITS, FileTable
from ltune.data.reading.text_files import TextFile, read_text
from ltune.data.retrieval.frames import TextKind
from ltune.data.retrieval.passages import KNOWN_COLUMNS, read_passages
from ltune.data.shapes.records import as_text
from ltune.data.shapes.selectors import required
from ltune.errors import UserError, require

_JUDGMENT = ("query_id", "corpus_id", "score")
_BARE_JUDGMENT = re.compile(r"\s*(\S+)\s+(?:Q?0\s+)?(\S+)\s+(-?[\d.]+)\s*")


def is_beir(source: Source) -> bool:
    return (source.local_path / "qrels").is_dir()


def splits_of(source: Source) -> dict[str, Path]:
    files = sorted((source.local_path / "qrels").glob("[!.]*"))
    return {file.name.partition(".")[0]: file for file in files if suffix_of(file) in SUFFIXES}


def tables_of(source: Source, name: Literal["corpus", "queries"]) -> list[FileTable]:
    """Either may be split over several files."""
    folder = source.local_path
    files = [file for file in sorted([*folder.glob(f"{name}*"), *folder.glob(f"{name}/[!.]*")]) if file.is_file()]
    tables = [FileTable(file, source, KNOWN_COLUMNS) for file in files if suffix_of(file) in SUFFIXES]
    require(tables, f"{source.path} has qrels/, as a folder in BEIR's layout does, but no {name}.jsonl. Add it.")
    return tables


def _judgments(table: FileTable, encoding: str | None) -> Iterable[Row]:
    """Lines of text may have no header, and TREC's second column, which means nothing."""
    lines = read_text(TextFile(table.path, encoding)) if suffix_of(table.path) in (".tsv", ".txt") else ()
    found = [(line, isinstance(row, dict) and _BARE_JUDGMENT.fullmatch(row["text"])) for line, row in lines]
    if not (found and found[0][1]):
        return table.rows()
    fault = BadRow("invalid line", "it must hold a query's id, a passage's id and a score")
    return (Row(line, dict(zip(_JUDGMENT, own.groups(), strict=True)) if own else fault) for line, own in found)


def _by_id(tables: list[FileTable], kind: TextKind) -> dict[str, str]:
    texts: dict[str, str] = {}
    for source, line, name, text in read_passages(tables, kind):
        require(name is not None, f"{source}:{line}: the row has no _id, by which qrels/ could name it.")
        require(texts.setdefault(str(name), text) == text, f"{source}:{line}: another text has the _id {name} too.")
    return texts


class Beir:
    """A table with a row for each query of a split. Its line is that of the query's first grade."""

    def __init__(self, source: Source, part: str) -> None:
        splits, wanted = splits_of(source), (source.split,) if source.split else DEFAULT_SPLITS[part]
        if not (split := next((name for name in wanted if name in splits), None)):
            choice = "test" if "test" in splits else next(iter(splits), "train")
            raise UserError(
                f"data.{part}: {source.path} has no qrels/{wanted[-1]}.tsv. It has: {', '.join(splits) or 'none'}. "
                f"Choose one, as in {with_split(source, choice)}."
            )
        for name in ("subset", "revision", "sheet"):
            require(not getattr(source, name), f"data.{part}: {source.path} has no {name}. Remove it.")
        self._qrels, self._encoding = FileTable(splits[split], source, _JUDGMENT), source.encoding
        self._corpus, self._queries = tables_of(source, "corpus"), tables_of(source, "queries")
        self.name, self.folder = self._qrels.name, str(source.local_path)

    @cached_property
    def passages(self) -> dict[str, str]:
        return _by_id(self._corpus, "passage")

    @cached_property
    def _rows(self) -> list[Row]:
        queries, faults = _by_id(self._queries, "query"), []
        lines, grades = dict[str, int](), dict[str, dict[str, int]]()
        for line, row in _judgments(self._qrels, self._encoding):
            try:
                query, passage, grade = self._judgment(row, queries)
                if (earlier := grades.setdefault(query, {}).setdefault(passage, grade)) != grade:
                    raise BadRow("two scores", f"an earlier line gives this query and passage {earlier}")
            except BadRow as fault:
                faults.append(Row(line, fault))
                continue
            lines.setdefault(query, line)
        rows = [Row(lines[query], self._row(query, queries[query], own)) for query, own in grades.items()]
        return sorted(rows + faults, key=lambda row: row.line)

    def _judgment(self, row: dict[str, Any] | BadRow, queries: dict[str, str]) -> tuple[str, str, int]:
        if isinstance(row, BadRow):
            raise row
        query, passage, grade = (as_text(required(row, name), name).strip() for name in _JUDGMENT)
        for name, known, what in ((query, queries, "query"), (passage, self.passages, "passage")):
            if name not in known:
                raise BadRow(f"unknown {what}", f"no {what} has the _id {name}")
        if not (whole := grade.removesuffix(".0")).removeprefix("-").isdecimal():
            raise BadRow("invalid score", f"it is {grade!r}, and must be a whole number")
        return query, passage, int(whole)

    def _row(self, name: str, text: str, grades: dict[str, int]) -> dict[str, Any] | BadRow:
        relevant = {passage: grade for passage, grade in grades.items() if grade > 0}
        if not any(self.passages[passage].strip() for passage in relevant):  # public corpora have empty ones
            return Unusable("no relevant passage")
        sides = {"pos": relevant, "neg": [passage for passage in grades if passage not in relevant]}
        texts = {side: [self.passages[passage] for passage in own] for side, own in sides.items()}
        return {"query": text, **texts, "query_id": name, "grades": relevant}

    def rows(self) -> Iterator[Row]:
        return iter(self._rows)

    @property
    def size(self) -> int:
        return len(self._rows)

    @cached_property
    def fingerprint(self) -> str:
        parts = (table.fingerprint for table in (self._qrels, *self._queries, *self._corpus))
        return xxhash.xxh3_128_hexdigest(" ".join(parts).encode())
