"""Parts that keep a classifier from learning its rows by heart. docs/tutorial.md trains with them.

They expect the template of intents.yaml: one token, the message, one more token, and then the label.
"""

from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import ltune
from ltune.types import Example, Ids, Sequence, Step

NOISE = 0.07
"""The chance that a token of a message is dropped, and also that a stranger is put before it."""
MESSAGE_WEIGHT = 0.05


class Balanced(ltune.DataModule):
    """An epoch has each label equally often."""

    def order(self, epoch: int) -> list[int]:
        shuffled = np.array(super().order(epoch))
        labels = [s.ids[s.trained].tobytes() for index in shuffled for s in self.train_examples[index]]
        counts = Counter(labels)
        # The rows lie end to end, the longer the rarer their label, and are picked at even distances.
        ends = np.cumsum([1 / counts[label] for label in labels])
        chosen = shuffled[np.searchsorted(ends, (np.arange(len(ends)) + 0.5) * ends[-1] / len(ends))]
        return np.random.default_rng([self.config.data_seed, epoch]).permutation(chosen).tolist()


def noisy(sequence: Sequence, strangers: Ids, random: np.random.Generator) -> Sequence:
    """The message's own tokens are trained too."""
    (first, *message, last), label = sequence.ids[~sequence.trained], sequence.ids[sequence.trained]
    tokens = [(first, False)]
    for token in message:
        tokens += [(random.choice(strangers), False)] * (random.random() < NOISE)
        tokens += [(token, True)] * (random.random() >= NOISE)
    ids, trained = zip(*tokens, (last, False), *((token, True) for token in label), strict=True)
    return sequence._replace(ids=np.array(ids), trained=np.array(trained))


class Noisy(ltune.Module):
    """Each message loses a few tokens, and gains a few from the others of its update."""

    def training_step(self, step: Step, batch_idx: int = 0) -> dict[str, Any]:
        random = np.random.default_rng([self.config.seed_everything, self.global_step])  # the same after a resume
        strangers = np.concatenate([s.ids[~s.trained][1:-1] for s in step.sequences])
        examples = tuple((noisy(sequence, strangers, random),) for sequence in step.sequences)
        return super().training_step(step._replace(examples=examples), batch_idx)


def in_label(sequence: Sequence) -> NDArray[np.bool_]:
    """For each trained token, whether only trained ones follow it."""
    return np.logical_and.accumulate(sequence.trained[::-1])[::-1][sequence.trained]


class MostlyLabel(ltune.Objective):
    """Cross-entropy in which a token of the message counts far less than one of the label."""

    def counts(self, examples: list[Example]) -> dict[str, float]:
        return {"loss": sum(int(in_label(sequence).sum()) for (sequence,) in examples)}

    def sums(self, output: ltune.Output) -> dict[str, Tensor]:
        is_label = torch.from_numpy(np.concatenate([in_label(s) for s in output.sequences])).to(output.device)
        return {"loss": -(torch.where(is_label, 1, MESSAGE_WEIGHT) * output.token_log_probs).sum()}
