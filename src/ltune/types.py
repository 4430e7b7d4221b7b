"""The values that pass between the data side and the model side."""

from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
"""The label of a token that is not trained."""

Ids = NDArray[np.int32]
NO_IDS: Ids = np.empty(0, np.int32)


class Sequence(NamedTuple):
    """Tokens that the model reads from the first to the last."""

    ids: Ids
    trained: NDArray[np.bool_]
    """Which tokens the model learns to predict. Never the first: nothing comes before it."""
    source: str = ""
    line: int = 0
    role: int = 0
    """Its part in the example, for objectives that tell parts apart, such as Llama2Vec's two branches."""
    bag: Ids = NO_IDS
    """Llama2Vec only: the distinct tokens that the sequence's embedding should predict."""

    @property
    def labels(self) -> Ids:
        """The ids, unshifted, with `IGNORE` where they are masked."""
        return np.where(self.trained, self.ids, IGNORE)


Example = tuple[Sequence, ...]
"""What a batch counts: the sequences of one row of data, or of one packed row."""


def count_tokens(example: Example) -> int:
    return sum(len(sequence.ids) for sequence in example)


def shared_length(first: Ids, second: Ids) -> int:
    """The length of the longest common prefix."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length


class Position(NamedTuple):
    """A place between two steps. It is all that a resume needs to know about the data."""

    epoch: int = 0
    step: int = 0
    """Steps done in this epoch."""
    block: int = 0
    """Streams only: the block of source rows that holds the next example."""
    offset: int = 0
    """Streams only: that example's index in its block."""


class Step(NamedTuple):
    """The examples of one update, over all ranks. Each rank takes its share."""

    examples: tuple[Example, ...]
    start: Position = Position()
    end: Position = Position()
    fault: str = ""
    """Why a stream has broken off here."""


class Vocabulary(NamedTuple):
    """What the model needs to know about the tokenizer."""

    size: int
    pad_id: int
    stop_ids: tuple[int, ...]
    bos_id: int | None = None
    padding_side: Literal["left", "right"] = "right"
    new_ids: tuple[int, ...] = ()
    """Tokens that the base model has not learned. Their embeddings are trained."""
    template_ids: tuple[int, ...] = ()
    """The chat template's special tokens. Their embeddings are trained if they look untouched."""
