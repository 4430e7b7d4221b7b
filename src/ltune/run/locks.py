"""The rule for commands that use one run at the same time.

1. Readers take no lock. Each works on one `Snapshot` of the weights, whatever is trained meanwhile.
2. One `fit` at a time trains. Checkpoints, metrics and the record are its alone: see `RunFolder.locked`.
3. Exports, cards, scores and the report are written in turns, and only of weights that have not been replaced.
"""

import os
from contextlib import AbstractContextManager, nullcontext

from ltune.atomic import claimed
from ltune.run.folder import RunFolder


def turn(folder: RunFolder) -> AbstractContextManager[None]:
    """Wait until no other command writes the run's results. One that cannot write there needs no turn."""
    return claimed(folder.path / "results", folder.path) if os.access(folder.path, os.W_OK) else nullcontext()
