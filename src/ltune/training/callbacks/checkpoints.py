"""When checkpoints are saved and which ones stay. Every one lies between two updates, after that step's validation."""

import logging
import math
import shlex
from pathlib import Path
from time import monotonic
from typing import Any, NoReturn

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from ltune.atomic import link, writing
from ltune.config import Config
from ltune.datamodule import DataModule
from ltune.errors import Stopped, UserError, require
from ltune.run.folder import Kind, RunFolder
from ltune.training.callbacks.breakdown import Breakdown
from ltune.training.callbacks.loop_state import count_logger_steps_in_updates, place_between_updates
from ltune.training.callbacks.metrics import MetricsLog, validation_scores
from ltune.training.distributed import slurm
from ltune.training.distributed.signals import StopRequest, requeue_signal
from ltune.training.monitor import LOSS, Monitor, Rank

log = logging.getLogger(__name__)

_NO_BEST: Rank = (math.inf, math.inf)


class Checkpoints(Checkpoint):
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        data: DataModule,
        metrics: MetricsLog,
        breakdown: Breakdown,
        run: dict[str, Any],
        monitor: Monitor,
    ) -> None:
        """`run` gives what each checkpoint says about its run. See `resume.describe`."""
        self._config, self._folder, self._data, self._metrics, self._run = config, folder, data, metrics, run
        self._breakdown, self._monitor, self.stop = breakdown, monitor, StopRequest()
        self._saved_at = monotonic()
        self._considered = 0
        """The last step that has had its chance to be saved."""
        self._saved: int | None = None
        self.best_step: int | None = None
        self._best = _NO_BEST

    @property
    def _scored_by(self) -> list[Any]:
        """What two steps' scores must have in common, beside the validation set, to be compared."""
        monitor, data = self._monitor, self._config.data
        limit = data.val_score_passages if self._config.is_retriever else data.val_score_tokens
        return [*monitor] if monitor.name == LOSS else [*monitor, data.val_score_examples, limit]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        best = {"best_step": self.best_step, "best_score": self._best[0], "best_loss": self._best[1]}
        scored = {"best_by": self._scored_by, "best_on": self._data.val_fingerprint}
        checkpoint["ltune"] = checkpoint.get("ltune", {}) | {"run": self._run, **best, **scored}
        place_between_updates(checkpoint, self._data.position)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._considered = checkpoint["global_step"]
        saved = checkpoint["ltune"]
        if self._config.export.weights != "best" or (best := saved["best_step"]) is None:
            return
        if (saved["best_on"], saved["best_by"]) != (self._data.val_fingerprint, self._scored_by):
            log.info("Steps are scored on other rows or in another way now, so the search for the best starts again.")
            return
        folders = self._folder, RunFolder.of_checkpoint(Path(str(trainer.ckpt_path)))
        require(
            trainer.strategy.broadcast(any(folder.checkpoint(best).exists() for folder in folders)),
            f"export.weights is best, and the best step up to this checkpoint is gone: {folders[1].checkpoint(best)}. "
            "Restore it, resume from a later checkpoint, or add --export.weights last.",
        )
        self.best_step, self._best = best, (saved["best_score"], saved["best_loss"])

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop.listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop.listen(trainer)
        self._saved_at = monotonic()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        count_logger_steps_in_updates(trainer)
        self._between_updates(trainer, epoch_ended=False)
        if self._config.data.streaming and not trainer.strategy.reduce_boolean_decision(not batch.fault):
            message = batch.fault or "Another rank could not read the stream."
            if step := trainer.global_step:
                self._save(trainer)
                message += f"\nStep {step} is saved. Resume with:\n  {self._resume_command}"
            raise UserError(message)

    @property
    def _resume_command(self) -> str:
        return f"ltune fit --config {shlex.quote(str(self._folder.config))} --ckpt_path last"

    def on_validation_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if number := self.stop.agreed(trainer):
            if trainer.sanity_checking:
                self._end(trainer, number)
            # The validation is finished so that the run stays exact, but it may outlast the time that is left.
            self.save_once(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._config.export.weights != "best" or trainer.sanity_checking:
            return
        if (rank := self._monitor.rank(validation_scores(trainer))) < self._best:
            self.best_step, self._best = trainer.global_step, rank
            self._considered = trainer.global_step - 1  # also the step that was resumed from must now be kept

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics.collect(trainer)  # what the module logged at the end of the epoch
        self._between_updates(trainer, epoch_ended=self._data.position.step == 0)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._config.checkpoint.every != "never":
            self.save_once(trainer)

    def _between_updates(self, trainer: Trainer, epoch_ended: bool) -> None:
        step, every, number = trainer.global_step, self._config.checkpoint.every, self.stop.agreed(trainer)
        is_due = step % every == 0 if isinstance(every, int) else every == "epoch" and epoch_ended
        is_due = bool(number and step) or (step > self._considered and (is_due or step == self.best_step))
        if is_due or (step > self._considered and self._is_time(trainer)):
            self._metrics.stopwatch.pause()
            self._save(trainer, "step" if is_due else "clock")
            self._metrics.stopwatch.resume()
        self._considered = step
        if number:
            log.info(f"Stopped after step {step}. Resume with:\n  {self._resume_command}")
            self._end(trainer, number)

    def _is_time(self, trainer: Trainer) -> bool:
        """By any rank's clock. A run that is about to end is saved anyway."""
        options = self._config.checkpoint
        if options.every == "never" or not options.minutes:
            return False
        is_time = monotonic() - self._saved_at >= 60 * options.minutes and not trainer.should_stop
        return trainer.strategy.reduce_boolean_decision(is_time, all=False)

    def _end(self, trainer: Trainer, number: int) -> NoReturn:
        if number == requeue_signal(trainer):
            if trainer.is_global_zero:
                slurm.requeue()
            trainer.strategy.barrier()  # srun may end all tasks when the first one exits
        raise Stopped(number)

    def save_once(self, trainer: Trainer) -> None:
        if self._saved != trainer.global_step:
            self._save(trainer)

    def _save(self, trainer: Trainer, kind: Kind = "step") -> None:
        step, folder = trainer.global_step, self._folder
        trainer.save_checkpoint(folder.checkpoint(step, kind), weights_only=False)
        if kind == "step":
            self._saved = step
        if trainer.is_global_zero:
            link(folder.checkpoint(step, kind), folder.last)
            self._prune(step, kind)
        self._saved_at = monotonic()

    def _prune(self, step: int, kind: Kind) -> None:
        """Saves by the clock take no part in `keep`, so how fast a machine is does not decide what stays."""
        if self._breakdown.history.looks_bad:  # the earlier ones may be all that is left of the run
            return
        folder = self._folder
        old = {folder.checkpoint(saved, "clock") for saved in folder.saved_steps("clock")}
        if kind == "step":
            earlier = [saved for saved in folder.saved_steps() if saved <= step]
            old |= {folder.checkpoint(n) for n in earlier[: -self._config.checkpoint.keep] if n != self.best_step}
        with writing(folder.checkpoints):
            for path in old - {folder.checkpoint(step, kind)}:
                path.unlink()
