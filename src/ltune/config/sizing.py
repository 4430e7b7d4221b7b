"""Held-out rows, a batch size and epochs that suit a file's size. benchmarks/first_run.py checks them by a sweep."""

import math
from typing import NamedTuple

_OF_EXACT_ANSWERS = 1600, 16
"""The updates to aim for, and the most epochs. A new task still gains from these after its training loss is near 0."""
_OF_FREE_TEXT = 200, 3
"""Further epochs learn the rows' wording by heart."""
_SMALL_BATCHES = ((1000, 4), (2000, 8))
"""Up to this many training rows, this batch size."""


class Sizes(NamedTuple):
    held_out: int
    batch_size: int
    epochs: int


def sizes_for(rows: int, is_exact: bool, largest_batch: int) -> Sizes:
    """A fifth is held out, until 200 rows tell an accuracy to within 7 points. Then a twentieth, up to 1,000."""
    held_out = min(math.ceil(rows / 5), max(200, rows // 20), 1000) if rows > 1 else 0
    trained = max(rows - held_out, 1)
    batch_size = min([largest_batch, *(size for most, size in _SMALL_BATCHES if trained <= most)])
    updates, most_epochs = _OF_EXACT_ANSWERS if is_exact else _OF_FREE_TEXT
    return Sizes(held_out, batch_size, min(math.ceil(updates / math.ceil(trained / batch_size)), most_epochs))
