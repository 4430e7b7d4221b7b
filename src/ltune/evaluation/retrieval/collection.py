"""Queries, the corpus that they search, and which of its passages are relevant to each."""

import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ltune.data.corpus import Corpus
from ltune.data.reading.reader import Reader
from ltune.data.reading.rows import BadRow
from ltune.data.retrieval.beir import Beir
from ltune.data.retrieval.shape import Query


class Question(NamedTuple):
    """Passages go by their places in the corpus."""

    source: str
    line: int
    text: str
    row: dict[str, Any]
    grades: dict[int, int]
    """Of the relevant passages."""
    negatives: list[int]
    itself: int | None
    """The query as a passage of the corpus, which is no result."""


def _id_of(text: str) -> str:
    return xxhash.xxh3_64_hexdigest(text.encode())


def _rows(reader: Reader) -> Iterator[tuple[str, int, dict[str, Any], Query]]:
    """The sound ones. Whoever counts the others has done so."""
    for table, _, (line, row), _ in reader.select(reader.source.fraction):
        with suppress(BadRow):
            if isinstance(row, dict) and isinstance(query := reader.shape(table).read(row, None), Query):
                yield reader.tables[table].name, line, row, query


@dataclass(frozen=True)
class Collection:
    ids: list[str]
    """From the greatest down, which is how trec_eval breaks ties. A passage without one has its text's digest."""
    texts: list[str]
    questions: list[Question]

    @classmethod
    def read(cls, readers: list[Reader], more: Iterable[str] = ()) -> "Collection":
        """The corpus is a BEIR folder's, and every passage of other rows. Rows with one query are joined.

        Among several sources, all go by their texts, or a relevant passage would compete with its copy in another.
        """
        texts, asked = {_id_of(text): text for text in more}, dict[str, tuple[Any, ...]]()
        for reader in readers:
            corpus, has_ids = beir.passages if isinstance(beir := reader.tables[0], Beir) else {}, len(readers) == 1
            texts |= corpus if has_ids else {_id_of(text): text for text in corpus.values()}
            for source, line, row, query in _rows(reader):
                if corpus and has_ids:
                    name, own = row["query_id"], row["grades"]
                elif corpus:
                    name, own = _id_of(query.text), {_id_of(corpus[key]): grade for key, grade in row["grades"].items()}
                else:
                    name, own = _id_of(query.text), dict.fromkeys(map(_id_of, query.positives), 1)
                    texts |= {_id_of(text): text for text in (*query.positives, *query.negatives)}
                *_, grades, negatives = asked.setdefault(name, (source, line, query.text, row, {}, {}))
                grades |= own
                negatives |= dict.fromkeys(query.negatives)
        ids = sorted(texts, reverse=True)
        places, by_text = {name: n for n, name in enumerate(ids)}, {texts[name]: n for n, name in enumerate(ids)}
        questions = [
            Question(
                source,
                line,
                text,
                row,
                {places[key]: grade for key, grade in grades.items()},
                [by_text[negative] for negative in negatives],
                None if name in grades else places.get(name),
            )
            for name, (source, line, text, row, grades, negatives) in asked.items()
        ]
        return cls(ids, [texts[name] for name in ids], questions)

    @classmethod
    def of(cls, rows: Corpus) -> "Collection":
        """The queries of these rows, among all the passages of their sources."""
        whole = cls.read([store.reader for store in rows.stores])
        asked = {record[0] for *_, record, _ in rows.records(None)}
        return replace(whole, questions=[question for question in whole.questions if question.text in asked])

    @cached_property
    def digest(self) -> str:
        """Of the corpus."""
        digest = xxhash.xxh3_64()
        for pair in zip(self.ids, self.texts, strict=True):
            digest.update(json.dumps(pair).encode())
        return digest.hexdigest()

    def narrowed(self, others: int, seed: int) -> "Collection":
        """With the queries' own passages, and a sample of so many others."""
        own = sorted({place for q in self.questions for place in (*q.grades, *q.negatives)})
        rest = np.random.default_rng([seed, 5]).permutation(np.setdiff1d(np.arange(len(self.ids)), own))
        places = {old: new for new, old in enumerate(sorted([*own, *rest[:others].tolist()]))}
        questions = [
            q._replace(
                grades={places[place]: grade for place, grade in q.grades.items()},
                negatives=[places[place] for place in q.negatives],
                itself=places.get(q.itself),
            )
            for q in self.questions
        ]
        return Collection([self.ids[place] for place in places], [self.texts[place] for place in places], questions)
