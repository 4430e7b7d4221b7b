"""Each query's best passages, by its words. Of two that tie, the earlier in the corpus wins."""

import bm25s
import numpy as np
import Stemmer

from ltune.evaluation.retrieval.collection import Collection
from ltune.evaluation.retrieval.search import Rankings, without_itself
from ltune.scores.retrieval import DEPTH


def by_bm25(collection: Collection, depth: int = DEPTH) -> Rankings:
    """With Anserini's parameters, as BEIR's baseline has them. A passage that shares no word is not found."""
    options = {"stopwords": "en", "stemmer": Stemmer.Stemmer("english"), "return_ids": False, "show_progress": False}
    words, index = bm25s.tokenize(collection.texts, **options), bm25s.BM25(k1=0.9, b=0.4)
    if not any(words):
        return [[] for _ in collection.questions]
    index.index(words, show_progress=False)
    rankings = []
    for query in bm25s.tokenize([question.text for question in collection.questions], **options):
        scores = index.get_scores(query) if query else np.zeros(0)
        found = np.flatnonzero(scores > 0)
        rankings.append(found[np.argsort(-scores[found], kind="stable")[: depth + 1]].tolist())
    return without_itself(collection, rankings, depth)
