"""Cutting a pair, so that both answers keep the same prompt."""

import numpy as np

from ltune.types import Sequence

_LEAST_PROMPT = 2
"""Room for BOS and one more token."""


def prompt_overflow(sequences: list[Sequence], cutoff: int) -> int:
    """How many tokens a cut on the left takes from each. Where an answer alone is too long, the prompt keeps half."""
    prompt = min(int(sequence.trained.argmax()) for sequence in sequences)
    excess = max(len(sequence.ids) for sequence in sequences) - cutoff
    return excess if prompt - excess >= _LEAST_PROMPT else max(prompt - cutoff // 2, 0)


def are_equal(first: list[Sequence], second: list[Sequence]) -> bool:
    return len(first) == len(second) and all(np.array_equal(a.ids, b.ids) for a, b in zip(first, second, strict=True))
