"""Which examples make which step: a pure function of the seed, the epoch and the step's number."""

import math
from collections.abc import Iterator

import numpy as np

from ltune.data.packing import Examples
from ltune.types import Position, Step


class Epochs:
    """Steps over examples that can be indexed. With no seed, they keep their order."""

    def __init__(self, examples: Examples, step_size: int, seed: int | None) -> None:
        self._examples, self._step_size, self._seed = examples, step_size, seed

    def __len__(self) -> int:
        return math.ceil(len(self._examples) / self._step_size)

    def __iter__(self) -> Iterator[Step]:
        return self.steps(Position())

    def steps(self, start: Position) -> Iterator[Step]:
        """From `start` to the end of its epoch. The short last step is kept."""
        epoch, count = start.epoch, len(self._examples)
        order = (
            np.arange(count) if self._seed is None else np.random.default_rng([self._seed, 0, epoch]).permutation(count)
        )
        for step in range(start.step, len(self)):
            indices = order[step * self._step_size : (step + 1) * self._step_size].tolist()
            end = Position(epoch, step + 1) if step + 1 < len(self) else Position(epoch + 1)
            yield Step(tuple(self._examples[index] for index in indices), Position(epoch, step), end)
