"""Fitting an example's sequences into `cutoff_len`. A pair keeps the same prompt on both sides."""

import numpy as np
from numpy.typing import NDArray

from ltune.config import DataConfig
from ltune.data.reading.rows import Unusable
from ltune.types import Sequence, image_places

_LEAST_PROMPT = 2
"""Room for BOS and one more token."""
_IMAGE_OPENING = 2
"""The most markers before an image's first token."""


def as_sequence(ids: list[int], trained: list[bool], imitated: bool = True) -> Sequence:
    """Nothing of an image is trained, through the marker that closes it."""
    sequence = Sequence.of(ids, trained, imitated=imitated)
    sequence.trained[:1] = False
    for _, places in image_places(sequence.ids, sequence.images) if sequence.images else ():
        sequence.trained[places[0] : places[-1] + 2] = False
    return sequence


def _whole_images(sequence: Sequence, keep: NDArray[np.int64]) -> NDArray[np.int64]:
    """A cut on the right stops short of an image. One on the left would leave an answer to what was never shown."""
    for _, places in image_places(sequence.ids, sequence.images):
        if keep[0] and places[0] - _IMAGE_OPENING <= keep[0]:
            raise Unusable("cutoff_len would cut an image", f"{len(sequence.ids)} tokens")
        if places[-1] > keep[-1]:
            return keep[: max(places[0] - keep[0], 1)]
    return keep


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
        keep, ids = _whole_images(sequence, keep), sequence.id_list()
        if sequence.ids[0] == bos_id:
            keep[0] = 0
        short = as_sequence([ids[n] for n in keep.tolist()], sequence.trained[keep].tolist(), sequence.imitated)
        if short.trained.any():
            kept.append(short)
    if not has_each_side(kept):
        shown = sum(image.tokens for image in sequences[0].images)
        advice = f", {shown} of them in images. data.image_options can make those smaller" if shown else ""
        raise Unusable("the prompt fills cutoff_len", f"{longest + unread} tokens with the answer{advice}")
    return kept
