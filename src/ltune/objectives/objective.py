"""What is minimized.

An objective is a weighted sum of terms, and each term is a mean: a sum over sequences, divided by a count that is
known before the model runs. Sums add up over micro-batches and ranks, so no objective can depend on either.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ltune.config.parts import Part
from ltune.data.preferences.encode import LabelledEncoder, PairEncoder
from ltune.data.tokens.encode import Encoder
from ltune.errors import require
from ltune.model.output import Output
from ltune.objectives.teacher import Teacher, TeacherOptions
from ltune.rollouts.sampler import Sampler
from ltune.scores.judge import Judge
from ltune.types import Example, Score, Sequence

_ENCODERS = {"answers": Encoder, "pairs": PairEncoder, "labelled": LabelledEncoder}
_PREFERENCE_LR = 5e-6


class TokenScorer(Protocol):
    def __call__(
        self, sequences: list[Sequence], temperature: float = 1.0, by_reference: bool = False
    ) -> list[NDArray[np.float32]]:
        """The log-probabilities of each one's trained tokens."""


@dataclass(frozen=True)
class Models:
    """The model as it is now, and as training found it. Both score any sequences, without dropout or gradients.

    The others are there for an objective that asks for them.
    """

    log_probs: Callable[[list[Sequence]], Tensor]
    reference_log_probs: Callable[[list[Sequence]], Tensor]
    token_log_probs: TokenScorer
    sampler: Sampler | None = None
    teacher: Teacher | None = None
    judges: Mapping[str, Judge] = field(default_factory=dict)
    random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))
    """The same on every rank and after a resume, and at each validation."""

    def __call__(self, sequences: list[Sequence]) -> Tensor:
        """The log-ratios: how much likelier each is than under the reference."""
        return -self.reference_log_probs(sequences) + self.log_probs(sequences)


class Update(NamedTuple):
    """What one update trains on. `prepare` returns one if more counts in it than the examples that need a pass."""

    examples: list[Example]
    counts: Mapping[str, float]
    """What each term is a mean over."""
    sums: Mapping[str, float] = {}
    """What is known of the terms without a pass."""
    logged: Mapping[str, float] = {}
    """Further figures for the log."""
    rollouts: list[dict[str, Any]] = []  # noqa: RUF012 (never changed)
    """For the run to keep."""

    @classmethod
    def of(
        cls, examples: list[Example], counts: Mapping[str, float], measured: Mapping[str, tuple[float, float]]
    ) -> "Update":
        """`measured` has the sum and the count of each term that needs no pass."""
        counts = {**counts, **{name: count for name, (_, count) in measured.items()}}
        return cls(examples, counts, {name: total for name, (total, _) in measured.items()})


class Objective:
    """A loss. A subclass gives `sums`, and whatever else differs from a mean over the trained tokens."""

    weights: Mapping[str, float] = {"loss": 1.0}
    """Each term's weight in the loss. A term of weight 0 is only logged. `next_token` is there for the asking."""
    rows: str | type[Encoder] = "answers"
    """The data that it learns from: answers, pairs, labelled, or the encoder of rows of its own."""
    scores: Mapping[str, Score] = {}
    """How reports show its terms, and which end of each is best. One that is not here goes by its name."""
    pipeline_tag = "text-generation"
    """What the trained model is for, as the Hub files it."""
    coupled: bool = False
    """Whether `sums` needs all the sequences of an example at once."""
    reads_untrained: bool = False
    """Whether `sums` needs predictions for other tokens than the trained ones, which the last layer otherwise skips."""
    uses_reference: bool = False
    """Whether it needs the log-probabilities of the model as training found it."""
    uses_dropout: bool = True
    """If not, the model trains in evaluation mode, as it samples."""
    headline = "loss"
    """The term that shows how the training goes."""
    updates: int = 1
    """How many in a row are made on each batch. `prepare` runs before the first."""
    max_new_tokens: int = 0
    """Above 0, it samples answers of up to so many tokens, `samples` for each row, and gets `Models.sampler`."""
    samples: int = 1
    teacher: TeacherOptions | None = None
    """With one, it gets `Models.teacher`, and each sequence of a micro-batch has that teacher's states."""
    judges: Mapping[str, tuple[Any, str]] = {}
    """Those of `Models.judges`, each as its model and its rubric."""

    @classmethod
    def encoder(cls, arguments: Mapping[str, Any] = {}) -> type[Encoder]:
        """For an objective with these arguments. A stored run's rows are read without building it."""
        found = _ENCODERS.get(cls.rows) if isinstance(cls.rows, str) else cls.rows
        require(
            isinstance(found, type) and issubclass(found, Encoder),
            f"objective: the rows of {cls.__name__} must be one of {', '.join(_ENCODERS)}, not {cls.rows}.",
            "objective",
        )
        assert found
        return found

    @property
    def learning_rate(self) -> float | None:
        """What `optimizer.lr: auto` comes to for an adapter. None leaves that to the model's width."""
        return _PREFERENCE_LR if self.encoder().sides else None

    def yardstick(self, part: Part) -> Any:
        """What of its config decides the meaning of its validation scores. A sweep ranks trials that agree in it."""
        return part

    def check(self, examples: list[Example], encoder: Encoder) -> None:
        """Called with some of the examples before the weights load, to refuse what would fail later."""

    def counts(self, examples: list[Example]) -> dict[str, float]:
        """What each term is a mean over, in one whole update."""
        tokens = sum(int(sequence.trained.sum()) for example in examples for sequence in example)
        return dict.fromkeys(self.weights, tokens)

    def sums(self, output: Output) -> dict[str, Tensor]:
        """Each term, added up over one micro-batch."""
        raise NotImplementedError("an objective needs a method sums(self, output)")

    def prepare(self, examples: list[Example], models: Models) -> list[Example] | Update | None:
        """Called with a whole update before its micro-batches, on every rank, for what depends on all of it.

        It may return other examples to train on instead, such as the same ones with further `extras`.
        """
        return None


class BatchObjective(Objective):
    """One whose loss compares the embeddings of a whole update. Its first term is the one with a weight."""

    pipeline_tag = "feature-extraction"

    def check_step_size(self, examples: list[Example], step_size: int) -> None:
        """As `check`, for an update of so many examples."""

    def drawn(self, examples: list[Example], random: np.random.Generator) -> list[Example]:
        """What an update of these embeds, each sequence as an example of its own."""
        raise NotImplementedError

    def compare(self, embeddings: Tensor, sequences: list[Sequence]) -> dict[str, Tensor]:
        """Each term, added up over the whole update."""
        raise NotImplementedError


class NextToken(Objective):
    """Cross-entropy on the trained tokens."""

    weights: Mapping[str, float] = {"next_token": 1.0}

    def sums(self, output: Output) -> dict[str, Tensor]:
        return {}
