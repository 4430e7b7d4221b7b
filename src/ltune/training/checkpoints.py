"""When checkpoints are saved and which ones stay. Every one lies between two updates, after that step's validation."""

import logging
import math
import shlex
from collections.abc import Callable
from typing import Any, NoReturn

from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from ltune.atomic import link
from ltune.config import Config
from ltune.data.datamodule import DataModule
from ltune.errors import Stopped, UserError, require
from ltune.run.folder import RunFolder
from ltune.training import slurm
from ltune.training.loop_state import count_logger_steps_in_updates, place_between_updates
from ltune.training.metrics import MetricsLog, validation_scores
from ltune.training.monitor import LOSS, Monitor, Rank
from ltune.training.signals import StopRequest, requeue_signal

log = logging.getLogger(__name__)

_NO_BEST: Rank = (math.inf, math.inf)


class Checkpoints(Checkpoint):
    def __init__(
        self,
        config: Config,
        folder: RunFolder,
        data: DataModule,
        metrics: MetricsLog,
        run: Callable[[], dict[str, Any]],
        monitor: Callable[[], Monitor],
    ) -> None:
        """`run` gives what each checkpoint says about its run. See `resume.describe`."""
        self._config, self._folder, self._data, self._metrics, self._run = config, folder, data, metrics, run
        self._monitor, self.stop = monitor, StopRequest()
        self._settled = 0
        """The last step that has had its chance to be saved."""
        self._saved: int | None = None
        self.best_step: int | None = None
        self._best = _NO_BEST

    @property
    def _judged_by(self) -> list[Any]:
        """What two steps' scores must have in common, beside the validation set, to be compared."""
        monitor, data = self._monitor(), self._config.data
        return [*monitor, *[data.val_score_examples, data.val_score_tokens] * (monitor.name != LOSS)]

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        best = {"best_step": self.best_step, "best_score": self._best[0], "best_loss": self._best[1]}
        judged = {"best_by": self._judged_by, "best_on": self._data.val_fingerprint}
        checkpoint["ltune"] = checkpoint.get("ltune", {}) | {"run": self._run(), **best, **judged}
        place_between_updates(checkpoint, self._data.position)

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._settled = checkpoint["global_step"]
        saved = checkpoint["ltune"]
        if self._config.export.weights != "best" or saved["best_on"] != self._data.val_fingerprint:
            return
        if saved.get("best_by", list(Monitor())) == self._judged_by:
            self.best_step, loss = saved["best_step"], saved["best_loss"]
            self._best = saved.get("best_score", loss), loss
        else:
            log.warning("Steps are scored in another way now, so the search for the best one starts again.")

    def on_sanity_check_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop.listen(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop.listen(trainer)
        best = self.best_step
        if best is not None and not trainer.strategy.broadcast(self._folder.checkpoint(best).exists()):
            log.warning(f"The checkpoint of step {best}, the best so far, is gone. The search starts again.")
            self.best_step, self._best = None, _NO_BEST
        mine = (trainer.global_step, self._run()["identity"]["data"])
        require(
            trainer.strategy.reduce_boolean_decision(trainer.strategy.broadcast(mine) == mine),
            "The ranks see different data or checkpoints. "
            "Put the data and output_dir where every node sees the same files.",
        )

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        count_logger_steps_in_updates(trainer)
        self._between_updates(trainer, epoch_ended=False)
        if self._config.data.streaming and not trainer.strategy.reduce_boolean_decision(not batch.fault):
            if step := trainer.global_step:
                self._save(trainer)
            saved = f"\nStep {step} is saved. Resume with:\n  {self._resume_command}" * bool(step)
            raise UserError((batch.fault or "Another rank could not read the stream.") + saved)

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
        if (rank := self._monitor().rank(validation_scores(trainer))) < self._best:
            self.best_step, self._best = trainer.global_step, rank

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._metrics.collect(trainer)  # what the module logged at the end of the epoch
        self._between_updates(trainer, epoch_ended=self._data.position.step == 0)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._config.checkpoint.every != "never":
            self.save_once(trainer)

    def _between_updates(self, trainer: Trainer, epoch_ended: bool) -> None:
        step, every, number = trainer.global_step, self._config.checkpoint.every, self.stop.agreed(trainer)
        is_due = step % every == 0 if isinstance(every, int) else every == "epoch" and epoch_ended
        if (number and step) or (step > self._settled and (is_due or step == self.best_step)):
            self._metrics.stopwatch.pause()
            self._save(trainer)
            self._metrics.stopwatch.resume()
        self._settled = step
        if number:
            log.info(f"Stopped after step {step}. Resume with:\n  {self._resume_command}")
            self._end(trainer, number)

    def _end(self, trainer: Trainer, number: int) -> NoReturn:
        if number == requeue_signal(trainer):
            if trainer.is_global_zero:
                slurm.requeue()
            trainer.strategy.barrier()  # srun may end all tasks when the first one exits
        raise Stopped(number)

    def save_once(self, trainer: Trainer) -> None:
        if self._saved != trainer.global_step:
            self._save(trainer)

    def _save(self, trainer: Trainer) -> None:
        step, folder = trainer.global_step, self._folder
        trainer.save_checkpoint(folder.checkpoint(step), weights_only=False)
        self._saved = step
        if trainer.is_global_zero:
            link(folder.checkpoint(step), folder.last)
            earlier = [saved for saved in folder.saved_steps() if saved <= step]
            for old in set(earlier[: -self._config.checkpoint.keep]) - {self.best_step}:
                folder.checkpoint(old).unlink()
