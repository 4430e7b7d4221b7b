"""The values that pass between the data side and the model side."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import shake_128
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

IGNORE = -100
"""The label of a token that is not trained."""

Forward = Callable[..., Any]
"""What runs in the place of a module's own `forward`."""

Ids = NDArray[np.int32]
Extras = Mapping[str, NDArray[Any]]
_NO_EXTRAS: Extras = {}
RowIndices = list[list[int]]
"""For each source, the indices of some of its rows."""


@dataclass(frozen=True)
class Image:
    """An image among a sequence's tokens.

    A model gives all images one placeholder token. Here they have negative ids of their own, which follow from their
    content, so whatever is keyed on ids tells them apart: shared prefixes, the engine's cache, and every store.
    """

    key: str
    """Of its content and of `data.image_options`."""
    tokens: int
    grid: tuple[int, int] | None = None
    """The rows and columns of its tokens, under M-RoPE."""
    source: str | bytes = field(default=b"", repr=False, compare=False)
    """Its file, or that file's content. Empty for the made-up ones of the start-up check."""
    digest: str = field(default="", compare=False)
    is_data: bool = field(default=False, compare=False)
    """Whether its features are worth storing."""

    @cached_property
    def ids(self) -> Ids:
        return np.frombuffer(shake_128(self.key.encode()).digest(4 * self.tokens), "<i4") | np.int32(-(2**31))

    def id_list(self) -> list[int]:
        first, *others = self.ids.tolist()
        (start := _ImageStart(first)).image = self
        return [start, *others]


class _ImageStart(int):
    """An image's first id. So a list of ids carries its images, however it is sliced and joined."""

    image: Image


def images_in(ids: list[int]) -> tuple[Image, ...]:
    return tuple(token.image for token in ids if type(token) is _ImageStart) if min(ids, default=0) < 0 else ()


def image_places(ids: NDArray[np.integer], images: Iterable[Image]) -> list[tuple[Image, NDArray[np.int64]]]:
    """Each image that `ids` reach, with the indices of its tokens. Markers may lie between those."""
    places, found = np.flatnonzero(ids < 0), []
    for image in images:
        own, places = places[: image.tokens], places[image.tokens :]
        found += [(image, own)] if len(own) else []
    return found


class Sequence(NamedTuple):
    """Tokens that the model reads from the first to the last."""

    ids: Ids
    trained: NDArray[np.bool_]
    """Which tokens the model learns to predict. Never the first: nothing comes before it."""
    source: str = ""
    line: int = 0
    imitated: bool = True
    """False for an answer that is shown as a bad one. It counts in no next-token score."""
    follows: bool = False
    """Whether it is of the same example as the sequence before it. Packed rows and micro-batches hold several."""
    extras: Extras = _NO_EXTRAS
    """What else a loss needs of it, by name. `reference` is the reference model's log-probability of it."""
    images: tuple[Image, ...] = ()
    """Those that its negative ids stand for, in their order."""

    @classmethod
    def of(cls, ids: list[int], trained: Any, **fields: Any) -> "Sequence":
        return cls(np.array(ids, np.int32), np.array(trained, np.bool_), images=images_in(ids), **fields)

    def id_list(self) -> list[int]:
        """Unlike `ids.tolist()`, it carries the images."""
        ids = self.ids.tolist()
        for image, places in image_places(self.ids, self.images) if self.images else ():
            ids[places[0]] = image.id_list()[0]
        return ids

    @property
    def labels(self) -> Ids:
        """The ids, unshifted, with `IGNORE` where they are masked."""
        return np.where(self.trained, self.ids, IGNORE)


Example = tuple[Sequence, ...]
"""What a batch counts: the sequences of one row of data, or of one packed row."""


class Examples(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Example: ...


def as_example(sequences: Iterable[Sequence]) -> Example:
    return tuple(sequence._replace(follows=number > 0) for number, sequence in enumerate(sequences))


def examples_in(sequences: Iterable[Sequence]) -> list[Example]:
    """The rows of data that these came from."""
    examples: list[Example] = []
    for sequence in sequences:
        examples.append((*(examples.pop() if sequence.follows else ()), sequence))
    return examples


def count_tokens(example: Example) -> int:
    return sum(len(sequence.ids) for sequence in example)


def shared_length(first: NDArray[np.integer], second: NDArray[np.integer]) -> int:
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

    @property
    def sequences(self) -> list[Sequence]:
        return [sequence for example in self.examples for sequence in example]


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

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> "Vocabulary":
        stored: dict[str, Any] = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
        return cls(**stored)


class Score(NamedTuple):
    """How a logged number is shown, and ranked."""

    title: str
    best: Literal["min", "max"] | None = None
    is_fraction: bool = False
    """Of rows or tokens. It is shown in percent, and means the same under any objective."""
