"""Each query's best passages, by its words. Of two that tie, the earlier in the corpus wins."""

import bm25s
import numpy as np
import regex
import Stemmer

from ltune.evaluation.retrieval.collection import Collection
from ltune.evaluation.retrieval.search import Rankings, without_itself
from ltune.scores.overlap import UNSPACED
from ltune.scores.retrieval import DEPTH

_TERM = regex.compile(rf"(?=\w)[{UNSPACED}]\p{{Mark}}*|[^\W{UNSPACED}]{{2,}}")
"""bm25s's own pattern would take a Chinese sentence for one word, and break a Hindi word at its vowels."""


def _terms(texts: list[str]) -> list[list[str]]:
    spaced, stemmer = [" ".join(_TERM.findall(text)) for text in texts], Stemmer.Stemmer("english")
    options = {"stopwords": "en", "stemmer": stemmer, "return_ids": False, "show_progress": False}
    terms: list[list[str]] = bm25s.tokenize(spaced, token_pattern=r"\S+", **options)
    return terms


def by_bm25(collection: Collection, depth: int = DEPTH) -> Rankings:
    """With Anserini's parameters, as BEIR's baseline has them. A passage that shares no word is not found."""
    words, index = _terms(collection.texts), bm25s.BM25(k1=0.9, b=0.4)
    if not any(words):
        return [[] for _ in collection.questions]
    index.index(words, show_progress=False)
    rankings = []
    for query in _terms([question.text for question in collection.questions]):
        scores = index.get_scores(query) if query else np.zeros(0)
        found = np.flatnonzero(scores > 0)
        rankings.append(found[np.argsort(-scores[found], kind="stable")[: depth + 1]].tolist())
    return without_itself(collection, rankings, depth)
