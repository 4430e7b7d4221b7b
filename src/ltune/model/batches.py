"""How a step is dealt out to ranks, and a rank's share cut into micro-batches. Neither changes the update."""

from bisect import bisect_left
from itertools import pairwise
from typing import NamedTuple

from ltune.model.speed.forest import MIN_SHARED
from ltune.types import Example, Sequence, count_tokens, shared_length

_PREFIX_REUSE = 8
"""A micro-batch grows to this many times its shared prefix, since the next one computes that prefix again."""


class Budget(NamedTuple):
    """The size of a micro-batch. A sequence that is longer than any of this runs alone."""

    tokens: int
    """The most tokens, as computed: with padding, and with each shared prefix once."""
    preferred: int
    """Beyond this many tokens the hardware gains no speed."""
    examples: int | None = None
    shared_cost: float = 0.0
    """What a shared token costs each further sequence, in tokens. GPU kernels take a copy of its keys and values."""


def deal(examples: tuple[Example, ...], ranks: int) -> list[list[Example]]:
    """Each rank's share. The longest examples go first, each to the rank that has the fewest tokens."""
    shares: list[list[Example]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for example in sorted(examples, key=count_tokens, reverse=True):
        rank = loads.index(min(loads))
        shares[rank].append(example)
        loads[rank] += count_tokens(example)
    return shares


def split(examples: list[Example], budget: Budget, flatten: bool, share_prefixes: bool) -> list[list[Sequence]]:
    """As few micro-batches as the budget allows, of near-equal size, with like sequences together."""
    if budget.examples and len(examples) > budget.examples:
        ordered = sorted(examples, key=lambda example: example[0].ids.tobytes())
        groups = (ordered[at : at + budget.examples] for at in range(0, len(ordered), budget.examples))
        return [batch for group in groups for batch in split(group, budget, flatten, share_prefixes)]

    sequences = [sequence for example in examples for sequence in example]
    if not sequences:
        return []
    sequences.sort(key=(lambda s: s.ids.tobytes()) if share_prefixes else (lambda s: -len(s.ids)))
    overlaps = [shared_length(a.ids, b.ids) if share_prefixes else 0 for a, b in pairwise(sequences)]
    # The forest may leave up to MIN_SHARED - 1 tokens of an overlap unshared.
    saved = [0, *(int(max(overlap - MIN_SHARED + 1, 0) * (1 - budget.shared_cost)) for overlap in overlaps)]

    def cut(limit: int) -> list[list[Sequence]]:
        batches: list[list[Sequence]] = []
        size = limit + 1
        for sequence, shared in zip(sequences, saved, strict=True):
            size += len(sequence.ids) - shared if flatten or not batches else len(batches[-1][0].ids)
            if size > limit:
                batches.append([])
                size = len(sequence.ids)
            batches[-1].append(sequence)
        return batches

    limit = min(budget.tokens, max(budget.preferred, _PREFIX_REUSE * sorted(saved)[len(saved) // 2]))
    count = len(cut(limit))
    return cut(bisect_left(range(limit), True, key=lambda smaller: len(cut(smaller)) <= count))
