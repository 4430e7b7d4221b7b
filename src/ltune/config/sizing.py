"""Held-out rows, a batch size and epochs that suit a file's size. benchmarks/first_run.py checks them by a sweep."""

import math
from typing import NamedTuple

_UPDATES = 800
"""A task that is new to the model still gains at this many, however few the rows."""
_MOST_EPOCHS = 8
_SMALL_BATCHES = ((1000, 4), (2000, 8))
"""Up to this many training rows, this batch size."""


class Sizes(NamedTuple):
    held_out: int
    batch_size: int
    epochs: int


def sizes_for(rows: int, largest_batch: int = 16) -> Sizes:
    """A fifth is held out, until 200 rows tell an accuracy to within 7 points. Then a twentieth, up to 1,000."""
    held_out = min(math.ceil(rows / 5), max(200, rows // 20), 1000) if rows > 1 else 0
    trained = max(rows - held_out, 1)
    batch_size = min([largest_batch, *(size for most, size in _SMALL_BATCHES if trained <= most)])
    return Sizes(held_out, batch_size, min(math.ceil(_UPDATES / math.ceil(trained / batch_size)), _MOST_EPOCHS))
