"""Which rows `data.val_size` holds out: whole groups, so that no held-out row has a twin in training."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ltune.data.corpus import Corpus
from ltune.errors import require


def count_held_out(size: float, examples: int) -> int:
    count = max(round(size * examples), 1) if size < 1 else int(size)
    require(
        count < examples,
        f"data.val_size holds out {count} of {examples} examples, which leaves none. Lower it.",
        "data.val_size",
    )
    return count


def _origins(corpus: Corpus) -> NDArray[np.int64]:
    """[examples, 2]: a number for the file, whichever sources name it, and the row of it that the example came from."""
    files: dict[str, int] = {}
    numbers = corpus.column("table")
    for number, store in enumerate(corpus.stores):
        own = np.array([files.setdefault(table.name, len(files)) for table in store.reader.tables])
        mine = corpus.members[:, 0] == number
        numbers[mine] = own[numbers[mine]]
    return np.stack([numbers, corpus.column("origin")], axis=1)


def find_groups(*keys: NDArray[Any]) -> NDArray[np.int64]:
    """Each row's group, numbered in order. Rows are in one group if a chain of equal keys joins them."""
    parent = np.arange(len(keys[0]))

    def root(row: int) -> int:
        while parent[row] != row:
            parent[row] = parent[parent[row]]
            row = parent[row]
        return row

    for key in keys:
        _, firsts, inverse = np.unique(key, axis=0, return_index=True, return_inverse=True)
        first = firsts[inverse.ravel()]
        for row in np.flatnonzero(first != np.arange(len(first))).tolist():
            low, high = sorted((root(row), root(first[row])))
            parent[high] = low
    while (parent != parent[parent]).any():
        parent = parent[parent]
    return np.unique(parent, return_inverse=True)[1]


def draw_groups(groups: NDArray[np.int64], count: int, seed: int) -> NDArray[np.bool_]:
    """The rows of groups that are drawn while they fit into `count`, or else of the smallest one."""
    sizes = np.bincount(groups)
    held = np.zeros(len(sizes), np.bool_)
    for group in np.argsort(np.random.default_rng([seed, 2]).permutation(len(sizes))):
        if not count:
            break
        if sizes[group] <= count:
            held[group], count = True, count - sizes[group]
    if not held.any():
        held[sizes.argmin()] = True
    return held[groups]


def _groups(rows: Corpus) -> NDArray[np.int64]:
    keys = rows.prompts, _origins(rows)
    if not rows.images:
        return find_groups(*keys)
    # A row comes once for each of its images.
    shown = [[image.digest for image in own] or [str(number)] for number, own in enumerate(rows.images)]
    owners = np.repeat(np.arange(len(rows)), list(map(len, shown)))
    groups = find_groups(*(key[owners] for key in keys), np.array([digest for own in shown for digest in own]))
    return groups[np.unique(owners, return_index=True)[1]]


def choose_held_out(corpus: Corpus, size: float, seed: int) -> Corpus:
    """Examples with equal prompts or a common image stay together, and so do those that were made from one row."""
    rows = corpus.distinct()
    count, groups = count_held_out(size, len(rows)), _groups(rows)
    shared = "prompts or images" if rows.images else "prompts"
    require(
        groups.any(),
        f"data.val_size cannot split data.train: its {len(rows):,} examples share their {shared}, or were made from "
        "one row, so each held-out one would be trained on too. Give validation data in data.val.",
        "data.val_size",
    )
    return rows.only(draw_groups(groups, count, seed))
