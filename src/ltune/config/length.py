"""How many updates a run makes."""

from ltune.errors import require


def count_steps(
    max_steps: int, max_epochs: int | None, steps_per_epoch: int | None, batches: float | None = None
) -> int:
    """The limits are the Trainer's, where -1 is none. With neither set, it is one epoch. A stream's epoch is None.

    `batches` is its `limit_train_batches`.
    """
    key = "trainer.max_steps"
    if batches == 0:
        return 0
    if batches is not None and steps_per_epoch is not None:
        steps_per_epoch = min(batches, steps_per_epoch) if isinstance(batches, int) else int(batches * steps_per_epoch)
    if steps_per_epoch is None:
        require(max_steps >= 0, "data.streaming needs trainer.max_steps: a stream's length is unknown.", key)
        return max_steps
    if max_epochs is None:
        return max_steps if max_steps >= 0 else steps_per_epoch
    limits = [limit * size for limit, size in ((max_steps, 1), (max_epochs, steps_per_epoch)) if limit >= 0]
    require(limits, "The schedule needs an end. Set trainer.max_steps or trainer.max_epochs.", key)
    return min(limits)
