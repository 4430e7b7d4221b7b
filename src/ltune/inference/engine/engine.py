"""Programs in, results out. A program that ends leaves its slot, and the next one joins the very next pass."""

import inspect
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltune.inference.engine import cache
from ltune.inference.engine.programs import Program, Read, Result
from ltune.model.device import to_device
from ltune.model.dimensions import Dimensions
from ltune.model.memory import free_memory
from ltune.model.network import Network

_MIN_SHARED = 16
"""A shorter start saves less than its own product costs."""


def _common(*rows: list[int]) -> int:
    return len(commonprefix(rows))


def shared_start(prompts: list[list[int]]) -> list[int]:
    length = min(_common(*prompts), min(map(len, prompts)) - 1) if len(prompts) > 1 else 0
    return prompts[0][:length] if length >= _MIN_SHARED else []


def rows_that_fit(network: Network, tokens: int) -> int:
    shape = Dimensions.of(network.language_model.config)
    per_token = network.dtype.itemsize * (2 * shape.layers * shape.key_width + 16 * shape.hidden)
    return max(free_memory(network.device) // (3 * per_token * tokens), 1)


@dataclass(eq=False)
class _Slot:
    """The tokens whose keys and values the cache holds. They outlast a program, since the next may start alike."""

    number: int
    shared: int = 0
    own: list[int] = field(default_factory=list)

    def holds(self, ids: list[int], shared: int) -> int:
        """How much of `ids`, which have that many tokens of the shared start."""
        return self.shared + _common(self.own, ids[self.shared :]) if self.shared <= shared else 0


@dataclass(eq=False)
class Job:
    program: Program[Any]
    read: Read | None = None
    """None once it is done."""
    result: Any = None
    slot: _Slot | None = None
    past: tuple[list[int], Any] | None = None
    """For reads that run alone: the last one's tokens, and the model's own cache of them."""


class _Relay:
    """The order in which programs start: each after the one before it has ended, so that it can take over its slot.

    Room that is left goes to programs far from those that have started.
    """

    def __init__(self, count: int) -> None:
        self._waiting = set(range(count))
        self._next = deque(sorted(range(count), key=lambda number: f"{number:032b}"[::-1]))  # 0, 4, 2, 6, 1, 5, ...

    def hand_over(self, ended: int) -> None:
        self._next.appendleft(ended + 1)

    def take(self) -> int | None:
        while self._next:
            if (number := self._next.popleft()) in self._waiting:
                self._waiting.remove(number)
                return number
        return None


class Engine:
    """A model that can take a flat row runs all reads in one pass. Any other runs each alone."""

    def __init__(self, network: Network, is_flat: bool, size: int, start: list[int]) -> None:
        self._network, self._model, self._device = network, network.language_model, network.device
        self._size, self._longest = size, (network.longest_together or 2**31) if is_flat else 0
        self._budget = 2048 if self._device.type == "cuda" else 768
        """The tokens in one pass. More would gain little speed, and hold up the answers that are under way."""
        self._arguments = inspect.signature(self._model.forward).parameters
        self._cache, self._start, self._free = cache.Cache(), list[int](), [_Slot(number) for number in range(size)]
        self.jobs: list[Job] = []
        if 0 < len(start) <= self._longest:
            for at in range(0, len(start), self._budget):
                self._pass([cache.Chunk(0, 0, at, start[at : at + self._budget])], [1])
            self._cache.share(len(start))
            self._start = start

    @property
    def has_room(self) -> bool:
        return len(self.jobs) < self._size

    def add(self, program: Program[Any]) -> Job:
        self.jobs.append(job := Job(program))
        self._advance(job, None)
        return job

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        self._free += [job.slot] if job.slot else []

    def clear(self) -> None:
        """After a pass that failed half-way. Only the shared start stays."""
        self.jobs, self._cache.own, self._free = [], [], [_Slot(number) for number in range(self._size)]

    def run(self, programs: Sequence[Program[Result]]) -> Iterator[tuple[int, Result]]:
        """Each one's index and its result, as they end. Neighbours in the list should start alike."""
        order, numbers = _Relay(len(programs)), dict[Job, int]()
        while True:
            pending = sum(len(self._rest(job)) for job in self.jobs)
            while self.has_room and pending < self._budget and (number := order.take()) is not None:
                numbers[job := self.add(programs[number])] = number
                pending += len(self._rest(job))
            if not numbers:
                return
            self.step()
            for job in [job for job in numbers if not job.read]:
                order.hand_over(numbers[job])
                yield numbers.pop(job), job.result

    def step(self) -> None:
        """One pass. Answers that are under way go first, and a long prompt is taken in parts."""
        together = [(job, self._rest(job)) for job in self.jobs if self._is_together(job)]
        for job in [job for job in self.jobs if not self._is_together(job)]:
            self._advance(job, self._alone(job))
        taken, chunks, asked, room = [], [], [], self._budget
        for job, rest in sorted(together, key=lambda entry: len(entry[1]) > 1):
            assert job.read
            assert job.slot
            ids = rest if len(rest) <= room else rest[: min(room, len(rest) - job.read.asked)]
            if ids:
                taken.append(job)
                chunks.append(cache.Chunk(job.slot.number, job.slot.shared, len(job.slot.own), ids))
                asked.append(job.read.asked if ids is rest else 0)
                room -= len(ids)
        for job, chunk, logits in zip(taken, chunks, self._pass(chunks, asked) if chunks else (), strict=True):
            assert job.slot
            job.slot.own += chunk.ids
            if len(logits):
                self._advance(job, logits)

    def _is_together(self, job: Job) -> bool:
        return bool(job.read and len(job.read.ids) <= self._longest)

    def _rest(self, job: Job) -> list[int]:
        """The tokens of its read that are still to be computed."""
        if not (job.read and job.slot and self._is_together(job)):
            return []
        return job.read.ids[job.slot.shared + len(job.slot.own) :]

    def _advance(self, job: Job, logits: Any) -> None:
        try:
            job.read = job.program.send(logits)
        except StopIteration as end:
            job.read, job.result = None, end.value
            self.remove(job)
            return
        if not self._is_together(job):
            return
        known = job.read.ids[: -job.read.asked]
        shared = len(self._start) if known[: len(self._start)] == self._start else _common(self._start, known)
        if not job.slot:
            job.slot = max(self._free, key=lambda slot: (max(slot.holds(known, shared), shared), -slot.number))
            self._free.remove(job.slot)
        slot = job.slot
        if (held := slot.holds(known, shared)) > shared:
            del slot.own[held - slot.shared :]
        else:
            slot.shared, slot.own = shared, []

    def _logits(self, ids: list[int], places: list[int], **inputs: Any) -> tuple[Tensor, Any]:
        """[places, vocabulary], and the model's whole output."""
        row, kept = (to_device(np.array(values, np.int64), self._device) for values in ([ids], places))
        if "logits_to_keep" in self._arguments:
            output = self._model(input_ids=row, logits_to_keep=kept, **inputs)
            return output.logits[0].float(), output
        output = self._model(input_ids=row, **inputs)
        return output.logits[0, kept].float(), output

    def _pass(self, chunks: list[cache.Chunk], asked: list[int]) -> tuple[Tensor, ...]:
        ids, places = list[int](), list[int]()
        for chunk, count in zip(chunks, asked, strict=True):
            ids += chunk.ids
            places += range(len(ids) - count, len(ids))
        with self._network.attending(cache.NAME), cache.extending(self._cache, chunks, self._device) as positions:
            # With a mask given, transformers does not search the positions for packed sequences.
            inputs = {"position_ids": positions[None], "attention_mask": torch.ones_like(positions[None])}
            logits, _ = self._logits(ids, places or [0], use_cache=False, **inputs)
        return logits[: len(places)].split(asked)

    def _alone(self, job: Job) -> Tensor:
        """A model's own cache can go on by one token, but never back, nor past where its frequencies change."""
        assert job.read
        ids, asked = job.read
        if "past_key_values" not in self._arguments:
            return self._logits(ids, [*range(len(ids) - asked, len(ids))])[0]
        goes_on = (
            job.past and job.past[0] == ids[:-asked] and asked == 1 and len(ids) - 1 != self._network.longest_together
        )
        past = job.past[1] if job.past and goes_on else None
        new = ids if past is None else ids[-1:]
        logits, output = self._logits(new, [*range(len(new) - asked, len(new))], past_key_values=past, use_cache=True)
        job.past = ids, output.get("past_key_values")
        return logits


@contextmanager
def running(network: Network, size: int, start: list[int]) -> Iterator[Engine]:
    """`size` is the most programs at once, and `start` what most of their reads begin with."""
    is_flat = "flatten" in network.speed_ups
    with network.inference():
        yield Engine(network, is_flat, size, start)
