"""One micro-batch as an objective sees it: log-probabilities, which the fused loss gives without full logits."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.errors import UserError
from ltune.model.device import to_device
from ltune.model.kernels.cross_entropy import Predictions
from ltune.types import Example, Sequence, examples_in


class Answers(NamedTuple):
    """One side of each example. An answer of several turns may span several sequences, which are added up."""

    log_prob: Tensor
    length: Tensor
    """In trained tokens. 0 for an example that lacks this side."""
    reference: Tensor | None

    @property
    def mean_log_prob(self) -> Tensor:
        return self.log_prob / self.length

    @property
    def log_ratio(self) -> Tensor:
        """How much likelier than under the reference model."""
        if self.reference is None:
            raise UserError("objective: log_ratio needs `uses_reference = True` in the class.")
        return self.log_prob - self.reference


class Output:
    """Tensors are float32 and on the model's device. Each is computed when it is first read."""

    def __init__(
        self,
        sequences: list[Sequence],
        slots: list[NDArray[np.int64]],
        predictions: Predictions,
        device: torch.device,
    ) -> None:
        """`slots` say, for each sequence, where its tokens are among the predictions."""
        self.sequences, self.slots, self.predictions, self.device = sequences, slots, predictions, device
        pairs = [
            np.stack([places[:-1], sequence.ids[1:]])[:, sequence.trained[1:]]
            for sequence, places in zip(sequences, slots, strict=True)
        ]
        self._lengths = [part.shape[1] for part in pairs]
        # Sequences that share a trained prefix have the same (slot, target) pairs in it. Each is computed once.
        distinct, inverse = np.unique(np.concatenate(pairs, axis=1), axis=1, return_inverse=True)
        self._pair_of_token = inverse.ravel()
        self._target_slots, self._targets = to_device(distinct, device)
        self._with_argmax = False

    @cached_property
    def _cross_entropy(self) -> tuple[Tensor, Tensor]:
        return self.predictions.cross_entropy(self._target_slots, self._targets, self._with_argmax)

    def _for_each_token(self, values: Tensor) -> Tensor:
        return values.index_select(0, to_device(self._pair_of_token, self.device))

    def next_token_sums(self, guess: bool = False) -> dict[str, Tensor]:
        """The loss and, with `guess`, the correct tokens. Rejected answers are no part of either."""
        self._with_argmax = guess
        is_wanted = np.repeat([sequence.imitated for sequence in self.sequences], self._lengths)
        repeats = to_device(np.bincount(self._pair_of_token, is_wanted), self.device, torch.float32)
        losses, argmax = self._cross_entropy
        return {"next_token": (losses * repeats).sum(), "token_accuracy": ((argmax == self._targets) * repeats).sum()}

    def sequence_sums(self) -> Tensor:
        """[sequences, 3]: the loss, the trained tokens and the correct tokens of each."""
        self._with_argmax = True
        right = self.sum_by_sequence(self._for_each_token(self._cross_entropy[1] == self._targets))
        return torch.stack([-self.sequence_log_probs, self.lengths, right], 1)

    @cached_property
    def token_log_probs(self) -> Tensor:
        """[trained tokens], one sequence after another."""
        return -self._for_each_token(self._cross_entropy[0])

    @cached_property
    def targets(self) -> Tensor:
        """[trained tokens]: their ids."""
        return self._for_each_token(self._targets)

    @cached_property
    def token_slots(self) -> Tensor:
        """[trained tokens]: where among the predictions each one's is."""
        return self._for_each_token(self._target_slots)

    @cached_property
    def lengths(self) -> Tensor:
        """[sequences]: how many trained tokens each has."""
        return to_device(np.array(self._lengths), self.device, torch.float32)

    @cached_property
    def sequence_log_probs(self) -> Tensor:
        """[sequences]: the sum over each one's trained tokens."""
        return self.sum_by_sequence(self.token_log_probs)

    def by_sequence(self, values: Tensor) -> tuple[Tensor, ...]:
        """[trained tokens] -> each sequence's."""
        return values.split_with_sizes(self._lengths)

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """[trained tokens] -> [sequences]"""
        return torch.stack([part.sum() for part in self.by_sequence(values)])

    def for_tokens(self, values: Tensor) -> Tensor:
        """[sequences] -> [trained tokens]"""
        return values.index_select(0, to_device(np.repeat(np.arange(len(values)), self._lengths), self.device))

    def at_temperature(self, temperature: float) -> "Output":
        """With the log-probabilities that sampling at this temperature draws from."""
        if temperature == 1:
            return self
        return Output(self.sequences, self.slots, self.predictions.at_temperature(temperature), self.device)

    @cached_property
    def examples(self) -> list[Example]:
        """Whole ones if the objective is `coupled`. Otherwise each sequence stands alone."""
        return examples_in(self.sequences)

    def extra(self, name: str) -> Tensor:
        """[sequences, ...]: the array of this name in each one's `extras`."""
        return to_device(np.stack([sequence.extras[name] for sequence in self.sequences]), self.device, torch.float32)

    def token_extra(self, name: str) -> Tensor:
        """[trained tokens]: from an array of this name, with an entry for each of a sequence's trained tokens."""
        return to_device(np.concatenate([s.extras[name] for s in self.sequences]), self.device, torch.float32)

    def _answers(self, imitated: bool) -> Answers:
        owners = np.cumsum([not sequence.follows for sequence in self.sequences]) - 1
        on_side = [sequence.imitated == imitated for sequence in self.sequences]
        members = to_device((owners == np.arange(owners[-1] + 1)[:, None]) & on_side, self.device, torch.float32)
        reference = None
        if "reference" in self.sequences[0].extras:
            reference = (members * self.extra("reference")).sum(1)
        return Answers((members * self.sequence_log_probs).sum(1), (members * self.lengths).sum(1), reference)

    @cached_property
    def chosen(self) -> Answers:
        """[examples]: the chosen answer of a pair, or a good one."""
        return self._answers(imitated=True)

    @cached_property
    def rejected(self) -> Answers:
        """[examples]: the rejected answer of a pair, or a bad one."""
        return self._answers(imitated=False)
