"""A micro-batch as a forest: one flat row of token segments, each with at most one parent.

A token attends to its ancestors and, causally, to its own segment. Its position is its depth. Sequences that
have a common prefix share its segments, so it is computed once.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ltune.types import Ids, shared_length

MIN_SHARED = 8
"""A shorter prefix saves less than its extra segment costs."""


class Segment(NamedTuple):
    start: int
    stop: int
    depth: int
    """The position of its first token."""
    parent: int | None
    subtree_stop: int
    """Segments are laid out depth first, so its descendants fill the row from `stop` to here."""


class Forest(NamedTuple):
    ids: Ids
    positions: NDArray[np.int64]
    segments: list[Segment]
    slots: list[NDArray[np.int64]]
    """For each sequence, where its tokens are in the row."""

    def visible(self, segment: Segment) -> NDArray[np.int64]:
        """The slots from the segment's root to its own end."""
        path = [segment]
        while (parent := path[-1].parent) is not None:
            path.append(self.segments[parent])
        return np.concatenate([np.arange(part.start, part.stop) for part in reversed(path)])

    def narrowed(self, read: list[NDArray[np.bool_]]) -> tuple[NDArray[np.int64], list[NDArray[np.int64]]]:
        """The slots of the tokens that are read, and `slots` for a row of those alone. The others' are out of range.

        Slot 0 always stays, so that every adapter gets a gradient.
        """
        wanted = (slots[is_read] for slots, is_read in zip(self.slots, read, strict=True))
        kept = np.unique(np.concatenate([[0], *wanted]))
        places = np.full(len(self.ids), 2**40)
        places[kept] = np.arange(len(kept))
        return kept, [places[slots] for slots in self.slots]


def build_forest(sequences: list[Ids], share_prefixes: bool, min_shared: int = MIN_SHARED) -> Forest:
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    rows = [sequences[index] for index in order]
    # In sorted order, a run of rows shares the least that any two neighbours in it share.
    overlaps = [shared_length(first, second) if share_prefixes else 0 for first, second in pairwise(rows)]
    slots = [np.empty(len(sequence), np.int64) for sequence in sequences]
    pieces: list[Ids] = []
    nodes: list[tuple[int, int, int, int | None]] = []

    def branches(low: int, high: int, depth: int, parent: int | None) -> list[tuple[int, int, int, int | None]]:
        cuts = [low, *(i + 1 for i in range(low, high - 1) if overlaps[i] < depth + min_shared), high]
        return [(first, last, depth, parent) for first, last in pairwise(cuts)][::-1]

    size, waiting = 0, branches(0, len(rows), 0, None)
    while waiting:
        low, high, depth, parent = waiting.pop()
        end = min(overlaps[low : high - 1], default=len(rows[low]))
        if end == depth:  # the sequence ended in its parent
            continue
        for index in order[low:high]:
            slots[index][depth:end] = np.arange(size, size + end - depth)
        pieces.append(rows[low][depth:end])
        nodes.append((size, size + end - depth, depth, parent))
        size += end - depth
        if high - low > 1:
            waiting += branches(low, high, end, len(nodes) - 1)

    subtree_stops = [stop for _, stop, _, _ in nodes]
    for number, (_, _, _, parent) in reversed(list(enumerate(nodes))):
        if parent is not None:
            subtree_stops[parent] = max(subtree_stops[parent], subtree_stops[number])
    positions = np.concatenate([np.arange(depth, depth + stop - start) for start, stop, depth, _ in nodes])
    segments = [Segment(*node, stop) for node, stop in zip(nodes, subtree_stops, strict=True)]
    return Forest(np.concatenate(pieces), positions, segments, slots)
