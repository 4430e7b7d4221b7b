"""Leaving a run at a given step, saved and scored, so that it can go on later as if it had never stopped."""

from typing import Any

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from ltune.training.callbacks.checkpoints import Checkpoints
from ltune.training.callbacks.loop_state import validate_now


class Paused(Exception):
    """Ends `fit` without the hooks and the export of a finished run."""


class Pause(Checkpoint):
    """A validation that the run would not have made comes after the checkpoint.

    So neither early stopping nor the search for the best step remembers it. As a `Checkpoint`, this runs last.
    """

    def __init__(self, step: int, checkpoints: Checkpoints) -> None:
        self._step, self._checkpoints = step, checkpoints
        self._validated: int | None = None

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._validated = trainer.global_step

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step >= self._step:
            self._checkpoints.save_once(trainer)
            self._score(trainer)
            raise Paused

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """The run has ended before any pause. The weights that it exports need a score, and a best step has one."""
        if self._checkpoints.best_step is None:
            self._score(trainer)

    def _score(self, trainer: Trainer) -> None:
        if self._validated != trainer.global_step:
            validate_now(trainer)
