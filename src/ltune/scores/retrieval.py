"""What a ranking of passages is worth, by trec_eval's rules."""

import math
from collections.abc import Iterable, Mapping, Sequence

DEPTH = 100
"""The passages in a ranking."""
HEADLINE = "ndcg_at_10"
MEANS = (HEADLINE, "recall_at_100", "mrr")


def _gain(grades: Iterable[int]) -> float:
    return sum(grade / math.log2(rank + 1) for rank, grade in zip(range(1, 11), grades, strict=False))


def first_rank(ranking: Sequence[int], grades: Mapping[int, int]) -> int | None:
    """Of a relevant passage, from 1."""
    return next((rank for rank, passage in enumerate(ranking, 1) if passage in grades), None)


def ranking_scores(ranking: Sequence[int], grades: Mapping[int, int]) -> dict[str, float]:
    """`grades` are those of the relevant passages."""
    rank, ideal = first_rank(ranking, grades), _gain(sorted(grades.values(), reverse=True))
    return {
        "hit_at_1": rank == 1,
        HEADLINE: _gain(grades.get(passage, 0) for passage in ranking) / ideal,
        "recall_at_100": len(grades.keys() & ranking) / len(grades),
        "mrr": 1 / rank if rank else 0.0,
    }
