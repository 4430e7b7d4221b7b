"""A flat row as a recurrent layer sees it: each segment starts from the state in which its parent ended.

A root starts from nothing in training, and from a stored state in the engine.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from ltune.model.kernels.forest import Segment

Rule = Callable[..., tuple[Tensor, Tensor]]
"""(state or None, *inputs) -> (output, state). The inputs are [rows, tokens, ...], and a state is [rows, ...]."""
Derived = TypeVar("Derived")


class StoredStates(Protocol):
    """Each recurrence of a pass loads once, and then stores once. Both are [segments, ...]."""

    def load(self) -> Tensor | None: ...

    def store(self, states: Tensor) -> None: ...


@dataclass(eq=False)
class Row:
    segments: list[Segment]
    positions: Tensor
    """[tokens]"""
    stored: StoredStates | None = None
    uses_fla: bool = False
    _derived: dict[tuple[Any, ...], Any] = field(default_factory=dict, init=False)

    def derived(self, make: Callable[..., Derived], *arguments: Any) -> Derived:
        """`make(segments, device, *arguments)`, once for all the layers."""
        if (key := (make, *arguments)) not in self._derived:
            self._derived[key] = make(self.segments, self.positions.device, *arguments)
        return self._derived[key]

    @cached_property
    def _batches(self) -> list[list[int]]:
        """Segments of one length and one generation, parents first."""
        alike = defaultdict(list)
        for number, (segment, generation) in enumerate(zip(self.segments, generations(self.segments), strict=True)):
            alike[generation, segment.stop - segment.start].append(number)
        return [alike[key] for key in sorted(alike)]

    def scan(self, rule: Rule, *inputs: Tensor) -> Tensor:
        """[tokens, ...] each -> [tokens, ...], for a rule that knows nothing of borders."""
        lengths = [segment.stop - segment.start for segment in self.segments]
        pieces, stored = [tensor.split(lengths) for tensor in inputs], self.stored.load() if self.stored else None
        outputs, ends = dict[int, Tensor](), dict[int, Tensor]()
        for members in self._batches:
            starts = [ends[parent] for n in members if (parent := self.segments[n].parent) is not None]
            starts = starts if stored is None else [stored[n] for n in members]
            batch = (torch.stack([own[n] for n in members]) for own in pieces)
            output, end = rule(torch.stack(starts) if starts else None, *batch)
            outputs.update(zip(members, output, strict=True))
            ends.update(zip(members, end, strict=True))
        if self.stored:
            self.stored.store(torch.stack([ends[n] for n in range(len(lengths))]))
        return torch.cat([outputs[n] for n in range(len(lengths))])


def generations(segments: list[Segment]) -> list[int]:
    """How many ancestors each has."""
    counts: list[int] = []
    for segment in segments:
        counts.append(0 if segment.parent is None else counts[segment.parent] + 1)
    return counts


current_row: ContextVar[Row | None] = ContextVar("row", default=None)
"""None outside a flat pass."""


@contextmanager
def running_on(row: Row) -> Iterator[None]:
    token = current_row.set(row)
    try:
        yield
    finally:
        current_row.reset(token)
