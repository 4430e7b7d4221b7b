"""Telling that a run has broken down although its numbers are finite, and ending it.

The evidence is the training loss. Overfitting lowers it, and so does preference training that ruins the perplexity.
It is a mean over all ranks, so they come to the same result at the same update.
"""

import math
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

from lightning import Callback, Trainer

from ltune.datamodule import DataModule
from ltune.run.folder import RunFolder
from ltune.training.callbacks.metrics import validation_scores
from ltune.training.module import Diverged
from ltune.training.monitor import LOSS

_FEW, _MANY = 5, 50
"""Updates in a row that must show a gross fault, and a lesser one."""
_FAIR_SAMPLE = 8
"""The fewest examples whose loss can stand for that of the data."""


@dataclass
class LossHistory:
    """The losses of a run so far, and what they say."""

    chance: float
    """The loss of guessing among all tokens."""
    steps_are_alike: bool
    """Whether each update's rows are a fair sample of the data. If not, harder ones may just come later."""
    first: float | None = None
    """The first update's loss, which is that of the untrained model."""
    baseline: float | None = None
    """Its validation loss."""
    validated: float | None = None
    """The latest validation loss."""
    losses: list[float] = field(default_factory=list)
    """Of the latest updates after the first."""
    flat: int = 0
    """How many of them in a row had loss left, but no gradient."""

    def record(self, loss: float, grad_norm: float) -> None:
        if self.first is None:
            self.first = loss
            return
        self.losses = [*self.losses, loss][-_MANY:]
        self.flat = self.flat + 1 if grad_norm == 0 and loss > 0.01 * abs(self.first) else 0

    @property
    def _initial_loss(self) -> float:
        return max(self.first or 0, self.baseline or 0)

    @property
    def _diverged_loss(self) -> float:
        return max(self.chance, 2 * self._initial_loss)

    @property
    def _high_loss(self) -> float:
        return 2 * self._initial_loss + 2 if self.steps_are_alike else math.inf

    @property
    def looks_bad(self) -> bool:
        return bool(self.flat or (self.losses and self.losses[-1] > min(self._diverged_loss, self._high_loss)))

    def problem(self, at_end: bool = False) -> str | None:
        """A run that ends within a few updates is judged by those that it has made."""
        recent, first = self.losses[-_FEW:], self.first
        if first is None or (len(recent) < _FEW and not at_end):
            return None
        if recent and self.flat >= len(recent):
            return f"the gradient has become exactly 0, with the loss at {recent[-1]:.3g}"
        # One hard batch is no breakdown, unless its loss is far beyond any that rows could explain.
        if recent and min(recent) > first and sum(recent) > self._diverged_loss * max(len(recent), 2):
            return f"the training loss has risen from {first:.3g} to {fmean(recent):.3g}"
        if len(self.losses) == _MANY and min(self.losses) > self._high_loss:
            return f"the training loss has risen from {first:.3g}, and stays at about {fmean(self.losses):.3g}"
        if at_end and self.baseline is not None and self.validated is not None:
            has_fitted = recent and fmean(recent) < first
            if not (self.validated <= self._diverged_loss or has_fitted):
                return f"the validation loss has risen from {self.baseline:.3g} to {self.validated:.3g}"
        return None


class Breakdown(Callback):
    def __init__(self, data: DataModule, folder: RunFolder, step_size: int) -> None:
        self._data, self._folder, options = data, folder, data.config.data
        is_shuffled = options.shuffle and not options.streaming and type(data).order is DataModule.order
        self.history = LossHistory(math.log(data.vocabulary.size), is_shuffled and step_size >= _FAIR_SAMPLE)

    @property
    def _measured_by(self) -> list[str | None]:
        """Under another objective or validation set, earlier losses are on another scale."""
        return [repr(self._data.config.objective_part), self._data.val_fingerprint]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        state = {"vitals": asdict(self.history), "vitals_by": self._measured_by}
        checkpoint["ltune"] = checkpoint.get("ltune", {}) | state

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if checkpoint["ltune"].get("vitals_by") == self._measured_by:
            self.history = LossHistory(**checkpoint["ltune"]["vitals"])

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        loss = validation_scores(trainer).get(LOSS)
        if not trainer.sanity_checking:
            self.history.validated = loss
        elif loss is not None and math.isfinite(loss):
            self.history.baseline = loss

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        if pl_module.terms.objective.headline != "loss":  # a policy's loss says nothing of how good it is
            return
        self.history.record(pl_module.results["train/loss"], pl_module.results["grad_norm"])
        self._end_on(self.history.problem(), trainer, pl_module)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        """Unlike `on_train_end`, this also runs when a resume has nothing left to train."""
        self._end_on(self.history.problem(at_end=True), trainer, pl_module)

    def _end_on(self, problem: str | None, trainer: Trainer, module: Any) -> None:
        if not problem:
            return
        message = (
            f"Training has broken down by step {trainer.global_step:,}: {problem}. "
            f"The likely cause is too high a learning rate: optimizer.lr is {module.config.optimizer.lr:g}. "
            "Train again with a lower one and another --output_dir, "
            "or give --ckpt_path a checkpoint from before the loss changed."
        )
        if trainer.is_global_zero:
            self._folder.update_record(breakdown=message)
        trainer.strategy.barrier()  # a launcher may end all ranks when the first one exits
        raise Diverged(message)
