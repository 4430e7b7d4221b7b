"""A run that ends before its last step says why, and says so again instead of training on when it is resumed."""

import logging
from typing import Any

from lightning import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer
from lightning.pytorch.callbacks.early_stopping import EarlyStoppingReason

from ltune.run.folder import RunFolder

log = logging.getLogger(__name__)


def _callbacks(trainer: Trainer, kind: type) -> list[Any]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def _reason(trainer: Trainer) -> str | None:
    """With what would let the run go on."""
    for stopper in _callbacks(trainer, EarlyStopping):
        if stopper.stopping_reason is not EarlyStoppingReason.NOT_STOPPED:
            is_patience = stopper.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED
            why = " ".join(str(stopper.stopping_reason_message).removesuffix("Signaling Trainer to stop.").split())
            remedy = "raise its patience or remove it" if is_patience else "remove it"
            return f"EarlyStopping: {why} To go on, {remedy}, and resume."
    if any((left := timer.time_remaining()) is not None and left <= 0 for timer in _callbacks(trainer, Timer)):
        return "trainer.max_time is up. It counts the whole run, so to go on, raise it and resume."
    return None


class EarlyEnd(Callback):
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        self._patience = {stopper: stopper.patience for stopper in _callbacks(trainer, EarlyStopping)}

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        for stopper, patience in self._patience.items():
            stopper.patience = patience  # a checkpoint brings back the old one
            if stopper.stopping_reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and stopper.wait_count < patience:
                stopper.stopping_reason = EarlyStoppingReason.NOT_STOPPED
        if reason := trainer.strategy.broadcast(trainer.ckpt_path and _reason(trainer)):
            log.warning(f"This run has ended, so nothing more is trained. {reason}")
            trainer.should_stop = True

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        step, total = trainer.global_step, pl_module.total_steps
        if step < total:
            other = "A callback or the module asked for that." if trainer.should_stop else "The data has ended."
            reason = _reason(trainer) or other
            log.info(f"Stopped after step {step:,} of {total:,}. {reason}")
            if trainer.is_global_zero:
                self._folder.update_record(early_end=reason)
