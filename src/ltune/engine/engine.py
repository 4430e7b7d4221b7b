"""Coroutines in, results out. Each step is one pass for all that are running, and waits for the device once."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from itertools import islice
from typing import Any

import torch

from ltune.engine.backends import Flat, Padded, Reads
from ltune.engine.coroutines import Coroutine, Result
from ltune.engine.reads import Read, Scores, score
from ltune.errors import first_line
from ltune.model.device import autocast
from ltune.model.network import Network

log = logging.getLogger(__name__)

_MEMORY_FRACTION = 0.5
"""Of the free memory, for the cache. The rest is for activations and logits."""


class Mode(IntEnum):
    """How a model runs. Each is faster than the one before, and asks more of the model."""

    UNCACHED = 0
    SINGLE = 1
    PADDED = 2
    FLAT = 3
    SHARED = 4
    """Flat, and a shared prefix meets all its queries in one matmul."""


def cache_budget(network: Network) -> int:
    return int(_MEMORY_FRACTION * network.hardware.free_memory())


@dataclass(eq=False)
class RequestState:
    coroutine: Coroutine[Any]
    read: Read | None = None
    """None once it has ended."""
    result: Any = None
    error: Exception | None = None


class Engine:
    """For a network that is in `inference`. The oldest `size` requests run, as far as `memory` bytes of cache allow."""

    def __init__(self, network: Network, mode: Mode, size: int, memory: int, retries: bool = True) -> None:
        self._network, self.mode, self._size, self._memory, self._retries = network, mode, size, memory, retries
        self._longest_flat = (network.max_batchable_length or 2**31) if mode >= Mode.FLAT else 0
        self.states: list[RequestState] = []
        self._retried: list[RequestState] = []
        """Those of a pass that failed. Until they have ended, half as many run at once."""
        self._empty_caches()

    def _empty_caches(self) -> None:
        network, mode = self._network, self.mode
        self.flat = Flat(network, self._memory, shares_prefixes=mode == Mode.SHARED)
        self.padded = Padded(network, self._memory, is_batched=mode >= Mode.PADDED, is_cached=mode >= Mode.SINGLE)

    def add(self, coroutine: Coroutine[Any]) -> RequestState:
        self.states.append(state := RequestState(coroutine))
        self._advance(state, None)
        return state

    def remove(self, state: RequestState) -> None:
        self.states.remove(state)
        self.flat.release(state)
        self.padded.release(state)
        state.read = None

    def run(self, coroutines: Iterable[Coroutine[Result]]) -> Iterator[tuple[int, Result]]:
        """Each one's index and its result, as they end. They start in this order."""
        waiting, running = enumerate(coroutines), dict[RequestState, int]()
        while True:
            if self.mode >= Mode.FLAT or not running:  # each late start would need a padded batch of its own
                running |= {self.add(own): number for number, own in islice(waiting, self._size - len(running))}
            if not running:
                return
            self.step()
            for state in [state for state in running if not state.read]:
                if state.error:
                    raise state.error
                yield running.pop(state), state.result

    def step(self) -> None:
        """A request fails only if it fails alone."""
        is_retrying = any(state.read for state in self._retried)
        states = self.states[: len(self._retried) // 2 if is_retrying else self._size]
        try:
            # Both hold for one thread only.
            with torch.no_grad(), autocast(self._network.device, self._network.dtype):
                results = self._pass({state: state.read for state in states if state.read})
        except Exception as error:
            if not self._retries:
                raise
            self._empty_caches()
            if len(states) == 1:
                states[0].error, self._retried = error, []
                self.remove(states[0])
            else:
                log.warning(f"A pass failed, and is made again with half as many rows: {first_line(error)}")
                self._retried = states
            return
        for state, scores in results:
            self._advance(state, scores)

    def _pass(self, reads: Reads) -> list[tuple[Any, Scores]]:
        flat = {state: read for state, read in reads.items() if len(read.ids) <= self._longest_flat}
        padded = {state: read for state, read in reads.items() if state not in flat}
        for state in flat:
            self.padded.release(state)
        for state in padded:
            self.flat.release(state)
        passes = [backend.step(own) for backend, own in ((self.flat, flat), (self.padded, padded)) if own]
        if not (finished := [state for states, _ in passes for state in states]):
            return []
        logits = passes[0][1] if len(passes) == 1 else torch.cat([logits for _, logits in passes])
        scores = score(logits, [reads[state] for state in finished])
        # Only the flat cache can drop the tokens of a wrong draft, and no state can.
        each = 0 if self.flat.states else self._network.hardware.cheap_tokens // len(reads)
        spare = (max(min(each, self._longest_flat - len(reads[state].ids)) - 1, 0) for state in finished)
        return [(state, own._replace(spare_tokens=n)) for state, own, n in zip(finished, scores, spare, strict=True)]

    def _advance(self, state: RequestState, scores: Any) -> None:
        try:
            state.read = state.coroutine.send(scores)
        except StopIteration as end:
            state.result = end.value
            self.remove(state)
        except Exception as error:  # it concerns this request alone
            state.error = error
            self.remove(state)
