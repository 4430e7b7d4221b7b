"""What is minimized.

An objective is a weighted sum of terms, and each term is a mean: a sum over sequences, divided by a count that is
known before the model runs. Sums add up over micro-batches and ranks, so no objective can depend on either.
"""

from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.model.device import to_device
from ltune.model.speed.cross_entropy import Predictions
from ltune.types import Sequence


class Output(NamedTuple):
    """One forward pass."""

    sequences: list[Sequence]
    slots: list[NDArray[np.int64]]
    """For each sequence, where its tokens are among the predictions."""
    predictions: Predictions
    device: torch.device


class Objective(Protocol):
    weights: ClassVar[dict[str, float]]
    """Each term's weight in the loss. A term of weight 0 is only reported, in validation."""

    def counts(self, sequences: list[Sequence]) -> dict[str, int]: ...

    def sums(self, output: Output) -> dict[str, Tensor]: ...


class NextToken:
    weights: ClassVar[dict[str, float]] = {"next_token": 1.0, "token_accuracy": 0.0}

    def counts(self, sequences: list[Sequence]) -> dict[str, int]:
        return dict.fromkeys(NextToken.weights, sum(int(sequence.trained.sum()) for sequence in sequences))

    def sums(self, output: Output) -> dict[str, Tensor]:
        pairs = [
            np.stack([slots[:-1], sequence.ids[1:]])[:, sequence.trained[1:]]
            for sequence, slots in zip(output.sequences, output.slots, strict=True)
        ]
        # Sequences that share a trained prefix ask the same questions of it. Each is answered once.
        distinct, repeats = np.unique(np.concatenate(pairs, axis=1), axis=1, return_counts=True)
        slots, targets = to_device(distinct, output.device)
        loss, correct = output.predictions.cross_entropy(
            slots, targets, to_device(repeats, output.device, torch.float32)
        )
        return {"next_token": loss, "token_accuracy": correct}


EMBEDDING_TOKENS = 8
"""A Llama2Vec sequence ends in this many special tokens, which hold its embedding."""
_BRANCHES = ("summarize", "predict")


class Llama2Vec(NextToken):
    """Adds two bag-of-words losses: a passage's embedding predicts its own words, and those of the next passage."""

    weights: ClassVar[dict[str, float]] = NextToken.weights | {"summarize": 0.05, "predict": 0.05}

    def counts(self, sequences: list[Sequence]) -> dict[str, int]:
        branches = [_BRANCHES[sequence.role] for sequence in sequences if len(sequence.bag)]
        return super().counts(sequences) | {name: branches.count(name) for name in _BRANCHES}

    def sums(self, output: Output) -> dict[str, Tensor]:
        sums = super().sums(output)
        slots = to_device(np.concatenate([slots[-EMBEDDING_TOKENS:] for slots in output.slots]), output.device)
        logits = output.predictions.logits(slots).unflatten(0, (len(output.slots), -1))
        log_probs = logits.amax(1).log_softmax(-1)
        for role, name in enumerate(_BRANCHES):
            shares = np.zeros(log_probs.shape, np.float32)
            for row, sequence in enumerate(output.sequences):
                if len(sequence.bag) and sequence.role == role:
                    shares[row, sequence.bag] = 1 / len(sequence.bag)
            sums[name] = -(log_probs * to_device(shares, output.device)).sum()
        return sums


OBJECTIVES: dict[str, Objective] = {"next_token": NextToken(), "llama2vec": Llama2Vec()}


def loss_terms(objective: str) -> list[str]:
    """The parts of a loss that has several. They are logged beside it."""
    terms = [name for name, weight in OBJECTIVES[objective].weights.items() if weight]
    return terms if len(terms) > 1 else []
