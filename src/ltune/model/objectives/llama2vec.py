"""Llama2Vec's loss (arXiv 2312.15503)."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from ltune.config.parts import Rows
from ltune.model.device import to_device
from ltune.model.objectives.objective import Objective
from ltune.model.objectives.output import Output
from ltune.types import Example

EMBEDDING_TOKENS = 8
"""A Llama2Vec sequence ends in this many special tokens, which hold its embedding."""
_BRANCHES = ("summarize", "predict")


class Llama2Vec(Objective):
    """Adds two bag-of-words losses: a passage's embedding predicts its own words, and those of the next passage."""

    weights: Mapping[str, float] = {"next_token": 1.0, "summarize": 0.05, "predict": 0.05}
    rows: Rows = "passages"

    def counts(self, examples: list[Example]) -> dict[str, float]:
        branches = [_BRANCHES[sequence.role] for example in examples for sequence in example if len(sequence.bag)]
        return {name: branches.count(name) for name in _BRANCHES}

    def sums(self, output: Output) -> dict[str, Tensor]:
        slots = to_device(np.concatenate([slots[-EMBEDDING_TOKENS:] for slots in output.slots]), output.device)
        logits = output.predictions.logits(slots).unflatten(0, (len(output.slots), -1))
        log_probs, sums = logits.amax(1).log_softmax(-1), {}
        for role, name in enumerate(_BRANCHES):
            shares = np.zeros(log_probs.shape, np.float32)
            for row, sequence in enumerate(output.sequences):
                if len(sequence.bag) and sequence.role == role:
                    shares[row, sequence.bag] = 1 / len(sequence.bag)
            sums[name] = -(log_probs * to_device(shares, output.device)).sum()
        return sums
