"""What is minimized.

An objective is a weighted sum of terms, and each term is a mean: a sum over sequences, divided by a count that is
known before the model runs. Sums add up over micro-batches and ranks, so no objective can depend on either.
"""

from collections.abc import Callable, Mapping

from torch import Tensor

from ltune.config.parts import Rows
from ltune.model.objectives.output import Output
from ltune.types import Example, Sequence


class Objective:
    """A loss. A subclass gives `sums`, and whatever else differs from a mean over the trained tokens."""

    weights: Mapping[str, float] = {"loss": 1.0}
    """Each term's weight in the loss. A term of weight 0 is only logged. `next_token` is there for the asking."""
    rows: Rows = "answers"
    """The data that it learns from: answers, pairs, labelled or passages."""
    coupled: bool = False
    """Whether `sums` needs all the sequences of an example at once."""
    uses_reference: bool = False
    """Whether it needs the log-probabilities of the model as training found it."""

    def counts(self, examples: list[Example]) -> dict[str, float]:
        """What each term is a mean over, in one whole update."""
        tokens = sum(int(sequence.trained.sum()) for example in examples for sequence in example)
        return dict.fromkeys(self.weights, tokens)

    def sums(self, output: Output) -> dict[str, Tensor]:
        """Each term, added up over one micro-batch."""
        raise NotImplementedError("an objective needs a method sums(self, output)")

    def prepare(self, examples: list[Example], log_ratios: Callable[[list[Sequence]], Tensor]) -> None:
        """Called with a whole update before its micro-batches, on every rank, for what depends on all of it.

        `log_ratios` scores any sequences against the reference, without gradients.
        """


class NextToken(Objective):
    """Cross-entropy on the trained tokens."""

    weights: Mapping[str, float] = {"next_token": 1.0}

    def sums(self, output: Output) -> dict[str, Tensor]:
        return {}
