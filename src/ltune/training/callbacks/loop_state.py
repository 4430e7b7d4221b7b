"""Lightning's loop counters, derived from the data's position. This is the one place that touches them.

What Lightning saves depends on the hook that saved it, and several of those states resume a step or an epoch off.
A checkpoint here always lies between two updates, so one clean state serves for all.
"""

from typing import Any

from lightning import Trainer

from ltune.types import Position


def _counters(done: int, under_way: bool = False) -> dict[str, int]:
    begun = done + 1 if under_way else done
    return {"ready": begun, "started": begun, "processed": done, "completed": done}


def place_between_updates(checkpoint: dict[str, Any], position: Position) -> None:
    loop, updates = checkpoint["loops"]["fit_loop"], checkpoint["global_step"]
    epochs = _counters(position.epoch, under_way=position.step > 0)
    loop["epoch_progress"] = {"total": epochs, "current": dict(epochs)}
    for name, total, current in (("epoch_loop", updates, position.step), ("epoch_loop.val_loop", 0, 0)):
        batches = {"total": _counters(total), "current": _counters(current), "is_last_batch": False}
        loop[f"{name}.batch_progress"] = batches
    checkpoint["epoch"] = position.epoch


def count_logger_steps_in_updates(trainer: Trainer) -> None:
    """After a resume Lightning may count an idle turn of its loop, which would shift every logger by a step."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step


def validate_now(trainer: Trainer) -> None:
    """Between two updates, with all the hooks of a validation that is due."""
    trainer.validating = True
    trainer.fit_loop.epoch_loop.val_loop.run()
    trainer.training = True
