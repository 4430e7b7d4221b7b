"""Files of texts to embed or to search."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from ltune.data.reading.rows import SHOWN_ROWS, BadRow, Tally, column_key
from ltune.data.reading.sources import Table
from ltune.data.retrieval.frames import TextKind
from ltune.data.retrieval.shape import passage_text
from ltune.data.shapes.records import as_text
from ltune.data.shapes.selectors import optional, select

_COLUMNS = {
    "passage": ("text", "sentence", "content", "passage", "document", "context", "answer", "positive"),
    "query": ("text", "sentence", "content", "query", "question", "anchor"),
}
KNOWN_COLUMNS = {*_COLUMNS["passage"], *_COLUMNS["query"], "_id", "title"}
_REMEDY = "Fix or remove them."


class Passage(NamedTuple):
    source: str
    line: int
    id: str | None
    text: str


def _text(row: dict[str, Any], kind: TextKind, selector: str | None, remedy: str) -> str:
    if selector:
        return passage_text(select(row, selector), selector)
    found = [name for name in row if column_key(name) in _COLUMNS[kind]]
    if len(found) != 1:
        raise BadRow(f"no one column for a {kind}", f"the row has {', '.join(row)}. {remedy}")
    return passage_text(row if column_key(found[0]) == "text" else row[found[0]], found[0])


def read_passages(
    tables: Iterable[Table], kind: TextKind, selector: str | None = None, remedy: str = "Call it text"
) -> Iterator[Passage]:
    """One for each row. `selector` is a column or a pattern, as in `data.columns`."""
    tally = Tally()
    for table in tables:
        for line, row in table.rows():
            try:
                if isinstance(row, BadRow):
                    raise row
                name = optional(row, "_id", "id")
                text = _text(row, kind, selector, remedy)
                yield Passage(table.name, line, None if name is None else as_text(name, "the id"), text)
            except BadRow as fault:
                tally.errors.append(f"{table.name}:{line}: {fault}")
                if len(tally.errors) == SHOWN_ROWS:
                    tally.raise_errors(_REMEDY)
    tally.raise_errors(_REMEDY)
