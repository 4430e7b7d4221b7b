"""The keys and values of all sequences, with one slot for each distinct token.

Tokens form a trie, so a prefix that sequences share is computed and stored once. A token that no sequence uses any more
stays for as long as its slot is spare, since the next sequence may start alike. The pools follow the tokens in use.
"""

from dataclasses import dataclass, field
from os.path import commonprefix

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.model.device import to_device

Indices = NDArray[np.int64]

_ROOT = SCRATCH_SLOT = 0
"""The trie's root holds no token. Its slot takes the keys and values that are stored elsewhere already."""
_NONE = -1
_TOKEN_BITS = 2**32 - 1
"""The ids of an image are negative."""
_MIN_SLOTS = 256
_RESIZED, _MOST_SPARE = 1.25, 1.5
"""Slots for each token in use: after a resize, and before the next. A resize copies no more than a pass reads."""


@dataclass(eq=False)
class Path:
    """The tokens that one sequence has in the trie."""

    ids: list[int] = field(default_factory=list)
    nodes: Indices = field(default_factory=lambda: np.empty(0, np.int64))


class Cache:
    def __init__(self, token_bytes: int) -> None:
        """`token_bytes` is an estimate, for the time before the first pass."""
        self._estimate = token_bytes
        self._pools: list[Tensor] = []
        """For each call of attention in a pass: [slots, key heads, key size + value size]."""
        self._capacity = 0
        self._children: dict[int, int] = {}
        """Nodes by their edges. An edge is a parent and a token, in one number."""
        self._unused: list[int] = []
        self._edges, self._slots, self._users, self._last_used = np.array([[_NONE], [SCRATCH_SLOT], [0], [0]])
        self._clock = 0
        self.tokens_in_use = 0

    @property
    def token_bytes(self) -> int:
        return self.nbytes // self._capacity if self._pools else self._estimate

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools)

    def seek(self, path: Path, ids: list[int]) -> None:
        """Move `path` to the longest prefix of `ids` that the trie has."""
        if ids[: len(path.ids)] != path.ids:
            self.truncate(path, len(commonprefix([path.ids, ids])))
        node, found = _end(path), []
        for token in ids[len(path.ids) :]:
            if not (node := self._children.get(node << 32 | token & _TOKEN_BITS, _ROOT)):
                break
            found.append(node)
        self._append(path, ids[len(path.ids) : len(path.ids) + len(found)], found)

    def extend(self, path: Path, ids: list[int]) -> list[bool]:
        """Which of these tokens are new to the trie. The next pass must compute them."""
        node, nodes, is_new = _end(path), [], []
        for token in ids:
            edge = node << 32 | token & _TOKEN_BITS
            is_new.append(edge not in self._children)
            node = self._children.get(edge) or self._add(edge)
            nodes.append(node)
        self._append(path, ids, nodes)
        return is_new

    def truncate(self, path: Path, length: int) -> None:
        left, path.nodes = path.nodes[length:], path.nodes[:length]
        del path.ids[length:]
        self._users[left] -= 1
        self.tokens_in_use -= int((self._users[left] == 0).sum())
        self._clock += len(left)
        self._last_used[left] = self._clock - np.arange(len(left))  # so a node is evicted before its parent

    def _append(self, path: Path, ids: list[int], nodes: list[int]) -> None:
        if nodes:
            added = np.array(nodes)
            self.tokens_in_use += int((self._users[added] == 0).sum())
            self._users[added] += 1
            path.ids += ids
            path.nodes = np.concatenate([path.nodes, added])

    def _add(self, edge: int) -> int:
        if not self._unused:
            count = len(self._edges)
            self._unused = list(reversed(range(count, 2 * count)))
            self._edges, self._slots = (
                np.pad(a, (0, count), constant_values=_NONE) for a in (self._edges, self._slots)
            )
            self._users, self._last_used = (np.pad(a, (0, count)) for a in (self._users, self._last_used))
        node = self._children[edge] = self._unused.pop()
        self._edges[node] = edge
        return node

    def assign_slots(self, budget: int) -> None:
        """To the new tokens, before a pass. The pools grow past `budget` tokens only if more than that are in use."""
        needed, capacity = self.tokens_in_use + 1, self._capacity
        if not needed <= capacity <= max(_MOST_SPARE * self.tokens_in_use, _MIN_SLOTS):
            capacity = max(min(max(int(_RESIZED * needed), _MIN_SLOTS), budget), needed)
        self._evict(len(self._children) + 1 - capacity)
        if capacity != self._capacity:
            self._resize(capacity)
        is_free = np.ones(capacity, bool)
        is_free[self._slots[self._slots != _NONE]] = False
        new = np.flatnonzero((self._edges != _NONE) & (self._slots == _NONE))
        self._slots[new] = np.flatnonzero(is_free)[: len(new)]

    def _evict(self, count: int) -> None:
        if count > 0:
            idle = np.flatnonzero((self._edges != _NONE) & (self._users == 0))
            oldest = idle[np.argsort(self._last_used[idle])[:count]]
            self._unused += [self._children.pop(edge) for edge in self._edges[oldest].tolist()]
            self._edges[oldest] = self._slots[oldest] = _NONE

    def _resize(self, capacity: int) -> None:
        """A pool at a time, so that only one exists twice."""
        stored = np.flatnonzero(self._slots != _NONE)
        if self._pools:
            sources = to_device(self._slots[stored], self._pools[0].device)
            for call, old in enumerate(self._pools):
                self._pools[call] = old.new_empty(capacity, *old.shape[1:])
                torch.index_select(old, 0, sources, out=self._pools[call][: len(stored)])
        self._slots[stored], self._capacity = np.arange(len(stored)), capacity

    def slots(self, path: Path) -> Indices:
        return self._slots[path.nodes]

    def store(self, call: int, slots: Tensor, pairs: Tensor) -> Tensor:
        """Write [tokens, key heads, key size + value size] into the pool of this call, and return that pool."""
        if call == len(self._pools):
            self._pools.append(pairs.new_empty(self._capacity, *pairs.shape[1:]))
        return self._pools[call].index_put_((slots,), pairs)


def _end(path: Path) -> int:
    return int(path.nodes[-1]) if path.ids else _ROOT
