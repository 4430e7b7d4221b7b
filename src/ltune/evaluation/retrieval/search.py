"""Each query's best passages, by embeddings. Of two that tie, the earlier in the corpus wins."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ltune.data.retrieval.frames import TextKind
from ltune.evaluation.retrieval.collection import Collection
from ltune.scores.retrieval import DEPTH

Rankings = list[list[int]]
Embed = Callable[[list[str], TextKind], Iterable[Tensor]]
"""The texts' unit vectors in their order, a chunk at a time."""
_QUERIES = 1024


def without_itself(collection: Collection, rankings: Rankings, depth: int) -> Rankings:
    pairs = zip(collection.questions, rankings, strict=True)
    return [[place for place in ranking if place != question.itself][:depth] for question, ranking in pairs]


def by_embeddings(collection: Collection, embed: Embed, depth: int = DEPTH) -> Rankings:
    """Memory holds the queries' vectors, and one chunk of the passages'."""
    blocks = torch.cat(list(embed([question.text for question in collection.questions], "query"))).split(_QUERIES)
    best, start = [(block[:, :0], block[:, :0].long()) for block in blocks], 0
    for chunk in embed(collection.texts, "passage"):
        for number, (block, (scores, places)) in enumerate(zip(blocks, best, strict=True)):
            scores, order = torch.cat([scores, block @ chunk.T], 1).sort(dim=1, descending=True, stable=True)
            places = torch.cat([places, torch.arange(start, start + len(chunk)).expand(len(block), -1)], 1)
            best[number] = scores[:, : depth + 1].clone(), places.gather(1, order[:, : depth + 1])
        start += len(chunk)
    return without_itself(collection, [ranking for _, places in best for ranking in places.tolist()], depth)
