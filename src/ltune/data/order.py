"""Which examples make which step: a pure function of the epoch and the step's number."""

import math
from collections.abc import Callable, Iterator, Sequence

from ltune.errors import require
from ltune.types import Examples, Position, Step


class Epochs:
    """Steps over examples that can be indexed. `order` gives an epoch's indices; without it they keep theirs.

    Each batch makes `repeats` steps in a row.
    """

    def __init__(
        self, examples: Examples, step_size: int, order: Callable[[int], Sequence[int]] | None = None, repeats: int = 1
    ) -> None:
        self._examples, self._step_size, self._order, self._repeats = examples, step_size, order, repeats

    def __len__(self) -> int:
        return math.ceil(len(self._examples) / self._step_size) * self._repeats

    def __iter__(self) -> Iterator[Step]:
        return self.steps(Position())

    def steps(self, start: Position) -> Iterator[Step]:
        """From `start` to the end of its epoch. The short last step is kept."""
        epoch, count = start.epoch, len(self._examples)
        order = self._order(epoch) if self._order else range(count)
        require(
            len(order) == count and 0 <= min(order) <= max(order) < count,
            f"datamodule: order must give {count} indices from 0 to {count - 1} in every epoch.",
        )
        for step in range(start.step, len(self)):
            first = step // self._repeats * self._step_size
            indices = order[first : first + self._step_size]
            end = Position(epoch, step + 1) if step + 1 < len(self) else Position(epoch + 1)
            yield Step(tuple(self._examples[index] for index in indices), Position(epoch, step), end)
