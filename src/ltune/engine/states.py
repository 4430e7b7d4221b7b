"""The states of a hybrid's recurrent layers, beside the cache of its keys and values.

A state is as large as the keys of a thousand tokens, so there is not one for each token. A sequence has its own, for
where it stands. Others are shared: those where a sequence has left a known prefix, and those at the end of a prompt.
A read goes on from the last one that is on its way, and computes the tokens after that again.
"""

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ltune.engine.attention import MIN_SHARED
from ltune.engine.reads import Read
from ltune.model.device import to_device

_SPARE = 4
"""Shared states that are kept beyond one for each sequence."""
SLOTS_PER_SEQUENCE = 3
"""Its own state, a shared one, and the pools' room to grow."""


@dataclass(eq=False)
class _State:
    ids: list[int]
    slot: int | None = None
    """None until the coming pass has computed it."""


class States:
    def __init__(self) -> None:
        self._pools: list[Tensor] = []
        """For each recurrence in a pass: [slots, ...]. Slot 0 stays zero."""
        self._capacity = 0
        self._own: dict[Hashable, _State] = {}
        self._shared: list[_State] = []
        """The one that was used last is last."""
        self._chunks: list[tuple[_State, _State, _State | None]] = []
        """Of the coming pass: where each starts, where it ends, and the shared copy of that."""

    @property
    def slot_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self._pools)

    def release(self, key: Hashable) -> None:
        self._own.pop(key, None)

    def span(self, key: Hashable, read: Read, known: int) -> tuple[int, int] | None:
        """What to compute next of a read whose first `known` tokens are in the cache. None: wait for the next pass."""
        start = self._start(key, read.ids[:known])
        if start.slot is None:
            return None
        for stop in (known, len(read.ids) - read.asked):
            if stop > len(start.ids) and stop - len(self._start(None, read.ids[:stop]).ids) >= MIN_SHARED:
                return len(start.ids), stop
        return len(start.ids), len(read.ids)

    def _start(self, key: Hashable, ids: list[int]) -> _State:
        """The last state on the way to the end of `ids`. Without a key, the last shared one."""
        start = self._own.get(key)
        start = start if start and ids[: len(start.ids)] == start.ids else _State([], 0)
        for state in self._shared:
            if len(start.ids) < len(state.ids) <= len(ids) and ids[: len(state.ids)] == state.ids:
                start = state
        return start

    def add(self, key: Hashable, ids: list[int], start: int, is_shared: bool) -> None:
        """The coming pass has a chunk of `ids`, from `start` to their end."""
        first, shared = self._start(key, ids[:start]), _State(ids) if is_shared else None
        self._shared.sort(key=lambda state: state is first)
        self._shared += [shared] if shared else []
        self._own[key] = _State(ids)
        self._chunks.append((first, self._own[key], shared))

    def begin_pass(self, device: torch.device) -> "_Exchange":
        """A pass loads all of a layer's states before it stores any, so it may write where it has read."""
        (starts, ends, shared), self._chunks = zip(*self._chunks, strict=True), []
        sources = [state.slot for state in starts]
        del self._shared[: -len(self._own) - _SPARE]
        live = [*self._own.values(), *self._shared]
        kept, moved = [state for state in live if state.slot is not None], None
        if not len(live) < self._capacity <= 2 * len(live) + _SPARE:
            self._capacity, moved = len(live) + len(live) // 4 + 1, [0, *(state.slot for state in kept)]
            for slot, state in enumerate(kept, 1):
                state.slot = slot
        free = sorted(set(range(1, self._capacity)) - {state.slot for state in kept})
        for state, slot in zip([state for state in live if state.slot is None], free, strict=False):
            state.slot = slot
        copies = [(end.slot, copy.slot) for end, copy in zip(ends, shared, strict=True) if copy and copy.slot]
        always = to_device(np.array([sources, [end.slot for end in ends]]), device)
        at_times = [to_device(np.array(slots), device) if slots else None for slots in (copies, moved)]
        return _Exchange(self._pools, self._capacity, always[0], always[1], at_times[0], at_times[1])


@dataclass
class _Exchange:
    """The `StoredStates` of one pass."""

    pools: list[Tensor]
    capacity: int
    sources: Tensor
    targets: Tensor
    copies: Tensor | None
    """[any, 2]: a target, and the slot of its shared copy."""
    moved: Tensor | None
    """If the pools are resized, the slots that stay."""
    call: int = 0

    def load(self) -> Tensor | None:
        return self.pools[self.call].index_select(0, self.sources) if self.call < len(self.pools) else None

    def store(self, states: Tensor) -> None:
        if self.call == len(self.pools):
            self.pools.append(states.new_zeros(self.capacity, *states.shape[1:]))
        elif self.moved is not None:
            old = self.pools[self.call]
            self.pools[self.call] = old.new_empty(self.capacity, *old.shape[1:])
            self.pools[self.call][: len(self.moved)] = old.index_select(0, self.moved)
        pool = self.pools[self.call].index_copy_(0, self.targets, states)
        if self.copies is not None:
            pool.index_copy_(0, self.copies[:, 1], pool.index_select(0, self.copies[:, 0]))
        self.call += 1
