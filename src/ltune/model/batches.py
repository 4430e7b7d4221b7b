"""Dividing a step among ranks, and a rank's examples into micro-batches. Neither changes the update."""

import math
from bisect import bisect_left
from itertools import pairwise, starmap
from typing import NamedTuple

from ltune.model.kernels.forest import MIN_SHARED
from ltune.types import Example, Sequence, count_tokens, examples_in, shared_length

_PREFIX_REUSE = 8
"""A micro-batch grows to this many times its shared prefix, since the next one computes that prefix again."""


class Budget(NamedTuple):
    """The size of a micro-batch. A sequence, or a coupled example, that is longer than any of this runs alone."""

    tokens: int
    """The most tokens, as computed: with padding, and with each shared prefix once."""
    preferred: int
    """Beyond this many tokens the hardware gains no speed."""
    examples: int | None = None
    shared_cost: float = 0.0
    """What a shared token costs each further sequence, in tokens. GPU kernels take a copy of its keys and values."""


def assign_to_ranks(examples: tuple[Example, ...], ranks: int) -> list[list[Example]]:
    """Each rank's examples. The longest examples go first, each to the rank that has the fewest tokens."""
    per_rank: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for example in sorted(examples, key=count_tokens, reverse=True):
        rank = loads.index(min(loads))
        per_rank[rank].append(example)
        loads[rank] += count_tokens(example)
    return per_rank


def _pieces(examples: list[Example], coupled: bool) -> list[Example]:
    """What stays in one micro-batch: an example's sequences if they are coupled, and otherwise each one alone."""
    sequences = [sequence for example in examples for sequence in example]
    return examples_in(sequences) if coupled else [(sequence._replace(follows=False),) for sequence in sequences]


def _longest(piece: Example) -> int:
    return max(len(sequence.ids) for sequence in piece)


def split(
    examples: list[Example],
    budget: Budget,
    flatten: bool,
    share_prefixes: bool,
    coupled: bool = False,
    max_batchable_length: int | None = None,
) -> list[list[Sequence]]:
    """As few micro-batches as the budget allows, of near-equal size, with like sequences together.

    An example with a sequence beyond `max_batchable_length` runs alone.
    """
    if budget.examples and len(examples) > budget.examples:
        ordered = sorted(examples, key=lambda example: example[0].ids.tobytes())
        groups = (ordered[at : at + budget.examples] for at in range(0, len(ordered), budget.examples))
        return [
            batch
            for group in groups
            for batch in split(group, budget, flatten, share_prefixes, coupled, max_batchable_length)
        ]

    pieces, too_long = _pieces(examples, coupled), max_batchable_length or math.inf
    alone = [list(piece) for piece in pieces if _longest(piece) > too_long]
    pieces = [piece for piece in pieces if _longest(piece) <= too_long]
    if not pieces:
        return alone
    pieces.sort(key=(lambda piece: piece[0].ids.tobytes()) if share_prefixes else (lambda piece: -_longest(piece)))

    def saving(first: Sequence, second: Sequence) -> int:
        """The forest may leave up to MIN_SHARED - 1 tokens of an overlap unshared."""
        overlap = shared_length(first.ids, second.ids) if share_prefixes else 0
        return int(max(overlap - MIN_SHARED + 1, 0) * (1 - budget.shared_cost))

    sizes = [count_tokens(piece) - sum(starmap(saving, pairwise(piece))) for piece in pieces]
    saved = [0, *(saving(first[0], second[0]) for first, second in pairwise(pieces))]

    def cut(limit: int) -> list[list[Sequence]]:
        batches: list[list[Sequence]] = []
        size, width = limit + 1, 0
        for piece, own, shared in zip(pieces, sizes, saved, strict=True):
            size += own - shared if flatten else len(piece) * width
            if size > limit:
                batches.append([])
                width = _longest(piece)
                size = own if flatten else len(piece) * width
            batches[-1] += piece
        return batches

    limit = min(budget.tokens, max(budget.preferred, _PREFIX_REUSE * sorted(saved)[len(saved) // 2]))
    count = len(cut(limit))
    return alone + cut(bisect_left(range(limit), True, key=lambda smaller: len(cut(smaller)) <= count))
