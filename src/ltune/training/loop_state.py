"""Lightning's loop counters, derived from the data's position. This is the one place that touches them.

What Lightning saves depends on the hook that saved it, and several of those states resume a step or an epoch off.
A checkpoint here always lies between two updates, so one clean state serves for all.
"""

from typing import Any

from lightning import Trainer

from ltune.types import Position


def _counters(done: int, begun: int | None = None) -> dict[str, int]:
    begun = done if begun is None else begun
    return {"ready": begun, "started": begun, "processed": done, "completed": done}


def place_between_updates(checkpoint: dict[str, Any], position: Position) -> None:
    loop, updates = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    epochs = _counters(position.epoch, position.epoch + bool(position.step))
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    batches = {"total": _counters(updates), "current": _counters(position.step), "is_last_batch": False}
    loop["epoch_loop.batch_progress"] = batches
    loop["epoch_loop.val_loop.batch_progress"] = {
        "total": _counters(0),
        "current": _counters(0),
        "is_last_batch": False,
    }
    checkpoint["epoch"] = position.epoch


def count_logger_steps_in_updates(trainer: Trainer) -> None:
    """After a resume Lightning may count an idle turn of its loop, which would shift every logger by a step."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def validate_now(trainer: Trainer) -> None:
    """Between two updates, with all the hooks of a validation that is due."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
