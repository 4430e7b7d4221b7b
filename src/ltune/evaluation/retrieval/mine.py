"""Hard negatives: the passages that a search ranks highest for a query, other than its positives."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ltune.atomic import json_line
from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.retrieval.bm25 import by_bm25
from ltune.evaluation.retrieval.collection import Collection
from ltune.evaluation.retrieval.search import by_embeddings
from ltune.evaluation.retrieval.vectors import StoredVectors
from ltune.run.run import Run

KEYS = ("query", "pos", "neg")
_BATCH_SIZE = 128


class Mined(NamedTuple):
    rows: int
    negatives: int
    bare_rows: int
    """Those for which the search found nothing new."""


def _is_copy(text: str, others: list[str]) -> bool:
    """A corpus may have a passage with other spacing, or after its title."""
    words = text.split()
    return any(words[-len(own) :] == own for own in map(str.split, others))


def _mined(collection: Collection, run: Run | None, count: int, skip: int) -> Iterator[dict[str, Any]]:
    """A row for each query, with its own negatives and up to `count` more. Without a run, BM25 searches."""
    texts, questions = collection.texts, collection.questions
    depth = count + skip + max(2 * len(question.grades) + len(question.negatives) for question in questions)
    search = run and StoredVectors(EvaluatedModel(run, "tuned", _BATCH_SIZE))
    rankings = by_embeddings(collection, search, depth) if search else by_bm25(collection, depth)
    for question, ranking in zip(questions, rankings, strict=True):
        positives = [texts[place] for place in question.grades]
        own = [texts[place] for place in question.negatives if texts[place] not in positives]
        found = dict.fromkeys(texts[place] for place in ranking if texts[place].strip())
        new = [text for text in found if text != question.text and not _is_copy(text, positives + own)]
        yield dict(zip(KEYS, (question.text, positives, own + new[skip : skip + count]), strict=True))


def mine(path: Path, collection: Collection, run: Run | None, count: int, skip: int = 0) -> Mined:
    """Write FlagEmbedding's rows, as JSON lines."""
    negatives = bare = 0
    with path.open("w", encoding="utf-8") as file:
        for row, question in zip(_mined(collection, run, count, skip), collection.questions, strict=True):
            print(json_line(row), file=file)
            negatives += len(row["neg"])
            bare += {*row["neg"]} <= {collection.texts[place] for place in question.negatives}
    return Mined(len(collection.questions), negatives, bare)
