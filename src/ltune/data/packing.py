"""Packing: whole examples into rows of `cutoff_len` tokens. Only text that is longer than a row is split.

A packed row is just a longer tuple of sequences, so its examples stay as isolated as any others.
"""

from bisect import bisect_left, insort

import numpy as np
from numpy.typing import NDArray

from ltune.types import Example, Examples


def best_fit(sizes: list[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: the indices in each bin, with bins in the order of their first members."""
    bins: list[list[int]] = []
    rooms: list[tuple[int, int]] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        at = bisect_left(rooms, (sizes[index], 0))
        room, number = rooms.pop(at) if at < len(rooms) else (capacity, len(bins))
        if number == len(bins):
            bins.append([])
        bins[number].append(index)
        insort(rooms, (room - sizes[index], number))
    return sorted(map(sorted, bins))


class Packed:
    """Examples seen as packed rows. `order` is cut into blocks, and each block is packed on its own."""

    def __init__(
        self,
        examples: Examples,
        tokens: NDArray[np.int32],
        longest: NDArray[np.int32],
        order: NDArray[np.int64],
        cutoff: int,
        block: int,
    ) -> None:
        self._examples, self._cutoff = examples, cutoff
        blocks, lengths = [np.empty((0, 2), np.int64)], [0]
        for at in range(0, len(order), block):
            pieces, sizes = [], []
            for index in order[at : at + block].tolist():
                length = int(tokens[index])
                # A piece starts on the last token of the one before, so that every token is predicted once.
                for start in range(0, length - 1, cutoff - 1) if longest[index] > cutoff else (0,):
                    pieces.append((index, start))
                    sizes.append(min(length - start, cutoff))
            rows = best_fit(sizes, cutoff)
            blocks.append(np.array([pieces[piece] for row in rows for piece in row]))
            lengths += map(len, rows)
        self._pieces, self._offsets = np.concatenate(blocks), np.cumsum(lengths)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, row: int) -> Example:
        sequences = []
        for index, start in self._pieces[self._offsets[row] : self._offsets[row + 1]].tolist():
            for sequence in self._examples[index]:
                window = slice(start, start + self._cutoff)
                trained = sequence.trained[window].copy()
                trained[0] = False
                sequences.append(sequence._replace(ids=sequence.ids[window], trained=trained))
        return tuple(sequences)
