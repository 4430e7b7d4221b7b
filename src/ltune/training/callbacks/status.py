"""The step in the run's `status.json`."""

from time import monotonic
from typing import Any

from lightning import Callback, Trainer

from ltune.run.folder import RunFolder
from ltune.run.status import update_status

_SECONDS = 10
"""Each write waits for the disk."""


class NoteStep(Callback):
    def __init__(self, folder: RunFolder, resumed_step: int) -> None:
        self._folder, self._resumed_step = folder, resumed_step
        self._noted_at = 0.0

    def _note(self, trainer: Trainer, pl_module: Any = None) -> None:
        update_status(self._folder, step=max(trainer.global_step, self._resumed_step))  # Lightning restores it late
        self._noted_at = monotonic()

    on_fit_start = on_train_end = _note

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if monotonic() - self._noted_at > _SECONDS:
            self._note(trainer)

    def on_exception(self, trainer: Trainer, *_: Any) -> None:
        if self._noted_at:  # or else the run's files have not been written
            self._note(trainer)
