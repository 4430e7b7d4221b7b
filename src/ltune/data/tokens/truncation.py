"""Fitting an example's sequences into `cutoff_len`. A pair keeps the same prompt on both sides."""

import numpy as np

from ltune.config import DataConfig
from ltune.data.reading.rows import Unusable
from ltune.types import Sequence

_LEAST_PROMPT = 2
"""Room for BOS and one more token."""


def as_sequence(ids: list[int], trained: list[bool], imitated: bool = True) -> Sequence:
    mask = np.array(trained, np.bool_)
    mask[:1] = False
    return Sequence(np.array(ids, np.int32), mask, imitated=imitated)


def _prompt_overflow(sequences: list[Sequence], cutoff: int) -> int:
    """How many tokens a cut on the left takes from each. Where an answer alone is too long, the prompt keeps half."""
    prompt = min(int(sequence.trained.argmax()) for sequence in sequences)
    excess = max(len(sequence.ids) for sequence in sequences) - cutoff
    return excess if prompt - excess >= _LEAST_PROMPT else max(prompt - cutoff // 2, 0)


def truncate(
    sequences: list[Sequence], options: DataConfig, bos_id: int | None, is_pair: bool, unread: int
) -> list[Sequence]:
    """`unread` are the row's tokens that were never made, since no cut would keep them."""
    cutoff = options.cutoff_len

    def has_each_side(parts: list[Sequence]) -> bool:
        return len({part.imitated for part in parts}) == (2 if is_pair else 1)

    if not has_each_side(sequences):
        raise Unusable("nothing to train on")
    longest = max(len(sequence.ids) for sequence in sequences)
    if longest <= cutoff:
        return sequences
    if options.truncation == "drop":
        raise Unusable("longer than cutoff_len", f"{longest + unread} tokens")
    kept = []
    for sequence in sequences:
        overflow = _prompt_overflow(sequences, cutoff) if is_pair else max(len(sequence.ids) - cutoff, 0)
        keep = np.arange(len(sequence.ids))[overflow if options.truncation == "left" else 0 :][:cutoff]
        if sequence.ids[0] == bos_id:
            keep[0] = 0
        short = as_sequence(sequence.ids[keep].tolist(), sequence.trained[keep].tolist(), sequence.imitated)
        if short.trained.any():
            kept.append(short)
    if not has_each_side(kept):
        raise Unusable("the prompt fills cutoff_len", f"{longest + unread} tokens with the answer")
    return kept
