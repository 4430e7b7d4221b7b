"""Rows of a query, the passages that answer it, and perhaps some that do not."""

import ast
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.columns import choose, first_column
from ltune.data.shapes.keys import Keys, as_verdict, snake
from ltune.data.shapes.records import Record, as_text, parsed
from ltune.data.shapes.sample import Sample
from ltune.data.shapes.selectors import cell, optional, select
from ltune.data.shapes.shape import Shape, filled
from ltune.errors import UserError, require

_QUERIES = ("query", "anchor", "question", "messages")
_POSITIVES = ("pos", "positive", "positives", "positive_passages", "positive_ctxs", "positive_messages")
_TEXTS = ("passage", "document", "context", "answer", "text")
"""The positive, if a row has only one of them."""
_NEGATIVES = re.compile(r"(hard_)?neg(ative)?(s|_?\d+|_passages|_ctxs|_messages)?")
_RATINGS = ("label", "score", "relevance", "relevant", "is_relevant", "similarity", "is_duplicate", "is_selected")
_NUMBERS = re.compile(r"""[\s,'"[\]]*\d[\d\s,'"[\]]*""")
_STORED_LIST = re.compile(r"""\s*\[\s*(["'{].*)?\]\s*""", re.DOTALL)
BEIR_KEYS = ("query_id", "grades")
"""What a row of a BEIR folder has besides: the query's id, and each relevant passage's grade by its id."""


class Query(NamedTuple):
    text: str
    positives: tuple[str, ...]
    negatives: tuple[str, ...]


def passage_text(value: Any, what: str) -> str:
    """A passage that is an object has its title before its text, as BEIR joins them."""
    if isinstance(value, list) and value and all(isinstance(item, dict) and "content" in item for item in value):
        if len(value) > 1:
            raise BadRow("several messages", f"{what} must have one. An instruction goes in objective.instruction")
        value = value[0]["content"]  # ms-swift has each text as a chat
    if not isinstance(value, dict):
        return as_text(value, what)
    if not any(snake(name) == "text" for name in value):
        raise BadRow("not text", f"a passage in {what} is an object without a text")
    return " ".join(filter(None, (as_text(optional(value, name), name).strip() for name in ("title", "text"))))


def _unpacked(text: str, what: str) -> Any:
    """A table's cell may hold a list as JSON, or as pandas writes one."""
    with suppress(BadRow):
        return parsed(text, what)
    try:
        value = ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
        return text
    if repr(value) != text.strip():  # an array is printed without commas, and Python would join its texts
        raise BadRow("not a list", f'{what} may be several passages. Write them as JSON, as in ["a", "b"]')
    return value


def _passages(value: Any, what: str) -> tuple[str, ...]:
    value = _unpacked(value, what) if isinstance(value, str) and _STORED_LIST.fullmatch(value) else value
    texts = (passage_text(item, what) for item in (value if isinstance(value, list) else [value]))
    return tuple(dict.fromkeys(text for text in texts if text.strip()))


@dataclass(frozen=True)
class QueryShape(Shape):
    @property
    def is_text(self) -> bool:
        return True

    def reads(self, column: str, value: Any) -> bool:
        key = snake(column)
        return (
            key in self._taken
            or key in BEIR_KEYS
            or ("negative" not in self.columns and bool(_NEGATIVES.fullmatch(key)))
        )

    def _problem(self, key: str, value: Any, row: dict[str, Any]) -> str | None:
        if key in _RATINGS and not as_verdict(value):
            return f"it is {value!r}, and the passage would be trained as one that matches. Remove such rows"
        return super()._problem(key, value, row) if key.startswith(("image", "video", "audio")) else None

    def _record(self, row: dict[str, Any], known: dict[str, Any], system_prompt: str | None, keys: Keys) -> Record:
        text = filled(passage_text(select(row, self.columns["query"]), "the query"), "query")
        if not (positives := _passages(select(row, self.columns["positive"]), self.columns["positive"])):
            raise BadRow("no positive passage", f"{self.columns['positive']} is empty")
        cells = {name: value for name, value in known.items() if name not in BEIR_KEYS}
        if selector := self.columns.get("negative"):
            cells[selector] = select(row, selector)
        negatives = dict.fromkeys(text for name, value in cells.items() for text in _passages(value, name))
        return Query(text, positives, tuple(text for text in negatives if text not in positives))


def _guess(sample: Sample) -> dict[str, str]:
    names = sample.names
    query, positive = first_column(names, _QUERIES), first_column(names, _POSITIVES)
    texts = [positive] if positive else [names[key] for key in _TEXTS if key in names]
    if not (query and texts):
        raise UserError(
            f"{sample.source}: objective: contrastive needs a query and a passage in a row. {sample.listing} "
            "Name them, as in\n  data.columns: {query: question, positive: answer}",
            "data.columns",
        )
    if len(texts) > 1:
        readings = [({"query": query, "positive": name}, f"learn to find {name}") for name in texts]
        raise choose(sample.source, f"{' and '.join(texts)} could each be the passage.", readings)
    return {"query": query, "positive": texts[0]}


def query_shape(sample: Sample) -> Shape:
    require(
        "query" in sample.columns or not sample.columns,
        f"{sample.source}: under objective: contrastive, data.columns names query, positive and perhaps negative.",
        "data.columns",
    )
    sample.require_columns()
    shape = replace(sample.blank, name="queries", columns=sample.columns or _guess(sample))
    name = shape.columns["positive"]
    require(
        not all(_NUMBERS.fullmatch(str(cell(row, name))) for row in sample.rows),
        f"{sample.source}: {name} holds numbers, which would be trained as the passages' texts. If they are ids, put "
        "the texts in their place, or use BEIR's layout.",
    )
    return sample.with_ignored(QueryShape(**asdict(replace(shape, is_named=bool(sample.columns)))))
