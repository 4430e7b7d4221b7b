"""A whole run: every check that needs no weights, then Lightning's `fit`, then the files that the run leaves."""

import logging
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LambdaCallback
from torch import Tensor

from ltune.config import Config
from ltune.config.length import count_steps
from ltune.errors import Stopped, UserError, first_line, require
from ltune.exporting.export import deliver, finish, rehearse
from ltune.exporting.push import check_access
from ltune.model.device import choose_dtype
from ltune.model.lifecycle import Lifecycle
from ltune.model.loading.quantizer import quantization_warnings
from ltune.model.module import TRAINER_KEYS, Module
from ltune.model.schedule import nothing_to_learn
from ltune.model.weights import gather_weights
from ltune.reports.card import read_notes
from ltune.run import resume
from ltune.run.checkpoint_io import read_checkpoint
from ltune.run.folder import RunRecord
from ltune.run.lineage import inherited_prompts
from ltune.run.loader import Run
from ltune.run.metrics import read_metrics
from ltune.run.ownership import inputs_of, spare_inputs
from ltune.training.checkpoints import Checkpoints
from ltune.training.metrics import MetricsLog
from ltune.training.monitor import Monitor
from ltune.training.parts import build_data, build_module, check_parts
from ltune.training.pause import Pause, Paused
from ltune.training.preview import Preview
from ltune.training.resolve import resolve
from ltune.training.startup import Opening, Papers, describe_data
from ltune.training.stopping import EarlyEnd
from ltune.training.task_score import TaskScore
from ltune.training.trainer import build_trainer, check_monitors, plain_options

log = logging.getLogger(__name__)


class Job:
    """The DataModule, Module and Trainer of one `fit` or `validate`. Building it writes nothing."""

    def __init__(
        self,
        config: Config,
        trainer_options: dict[str, Any],
        ckpt_path: str | None,
        training: bool,
        written_options: dict[str, Any] | None = None,
        pause_at: int | None = None,
    ) -> None:
        """`written_options` is the `trainer` section for config.yaml. `pause_at` ends a leg of a sweep's trial."""
        self._resolved = resolved = resolve(config, trainer_options, ckpt_path, training)
        self.config, self.folder, self._ckpt_path = resolved.config, resolved.folder, ckpt_path
        self.checkpoint = resolved.resumed.path if resolved.resumed else None
        self.data, self.module = build_data(self.config), build_module(self.config, trainer_options)
        self._options = trainer_options | {key: getattr(self.module, key) for key in TRAINER_KEYS}
        self._written_options = written_options or plain_options(self._options)
        self._weights: Mapping[str, Tensor] | None = None
        # A subclass's own callbacks would take the place of this one.
        own: list[Callback] = [Lifecycle()] * (type(self.module).configure_callbacks is not Module.configure_callbacks)
        self.task_score, self._pause_at = TaskScore(self.data) if self.config.data.val_score else None, pause_at
        own += [self.task_score] if self.task_score else []
        self.trainer = self._training_trainer(own) if training else self._validating_trainer(own)

    def _training_trainer(self, callbacks: list[Callback]) -> Trainer:
        metrics = MetricsLog(self.folder.metrics, self.module.terms)
        self._checkpoints = Checkpoints(
            self.config, self.folder, self.data, metrics, lambda: self._identity, lambda: self.monitor
        )
        opening = Opening(self.folder, self.checkpoint, lambda: self._papers, self._rehearse)
        options = self._options | self._validation_interval()
        if self.checkpoint:
            options["num_sanity_val_steps"] = 0  # the scores before training are on record
        callbacks = [Preview(self.data, self.folder, metrics.stopwatch), EarlyEnd(), self._checkpoints, *callbacks]
        callbacks += [Pause(self._pause_at, self._checkpoints)] if self._pause_at else []
        return build_trainer(
            self.config, options, callbacks, self.folder.path, [opening, metrics], self._resolved.run_id
        )

    def _validating_trainer(self, callbacks: list[Callback]) -> Trainer:
        def put_weights(*_: Any) -> None:
            if self._weights:
                self.module.load_state_dict(self._weights)

        callbacks = [*callbacks, LambdaCallback(on_validation_start=put_weights)]
        return build_trainer(self.config, self._options | {"max_steps": 0}, callbacks, None)

    @property
    def _steps_per_epoch(self) -> int | None:
        return None if self.config.data.streaming else len(self.data.epochs(self.module.step_size))

    @property
    def steps(self) -> int:
        """The updates of the whole run."""
        trainer = self.trainer
        return count_steps(trainer.max_steps, trainer.max_epochs, self._steps_per_epoch, trainer.limit_train_batches)

    @cached_property
    def monitor(self) -> Monitor:
        return Monitor.of(self.config.checkpoint, self.task_score.name if self.task_score else None)

    def _validation_interval(self) -> dict[str, None]:
        """A number of steps that no epoch reaches is counted across epochs."""
        interval = self._options.get("val_check_interval")
        require(
            not (self.config.data.streaming and isinstance(interval, float) and 0 < interval < 1),
            "A stream has no length to take a share of. Give trainer.val_check_interval in steps.",
        )
        if not isinstance(interval, int):
            return {}
        self.data.prepare_data()
        return {"check_val_every_n_epoch": None} if interval > (self._steps_per_epoch or 0) else {}

    @property
    def _dtype(self) -> torch.dtype:
        return choose_dtype(self.config.model.dtype, self.trainer.precision, self.trainer.strategy.root_device)

    @cached_property
    def _settled(self) -> Config:
        return self._resolved.settled(self.data)

    def validate(self, run: Run | None = None) -> dict[str, float]:
        """With the weights of `run`, or of the checkpoint, or else as training would find them."""
        data = self.config.data
        require(data.val or data.val_size, "There is nothing to validate on. Set data.val or data.val_size.")
        require(self.checkpoint or not self._ckpt_path, f"There is no checkpoint in {self.folder.path} to validate.")
        self._check_before_loading()
        if resumed := self._resolved.resumed:
            current = resume.describe(self._settled, {}, None, self._resolved.adapter_identity)
            resume.check_resume(resumed.run, current, resumed.path, training=False)
        elif run:
            run.check_held_out(self.data)
            self._weights = run.weights()
        (scores,) = self.trainer.validate(self.module, datamodule=self.data, ckpt_path=self.checkpoint, verbose=False)
        return dict(scores)

    def fit(self) -> Run | None:
        """Returns the finished run, on rank 0, and None for one that is paused."""
        with self._resolved.scratch or nullcontext():
            run = self._fit()
        if self._pause_at and (number := self._checkpoints.stop.number):  # too late to stop this leg, but not the next
            raise Stopped(number)
        if not self._resolved.scratch:
            return run
        log.info("The trial run went through. With trainer.fast_dev_run, nothing is kept.")
        return None

    def _fit(self) -> Run | None:
        leads = self.trainer.is_global_zero
        with self.folder.locked() if leads else nullcontext():
            if leads:
                self._check_folder()
            self.check()
            try:
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self.checkpoint)
            except Paused:
                return None
            except MisconfigurationException as error:
                raise UserError(f"trainer: {first_line(error)}") from None
            return self._export()

    def check(self) -> None:
        """All of a `fit` that needs neither the weights nor the folder."""
        self._check_before_loading()
        check_monitors(self.trainer, self.module, self.task_score.name if self.task_score else None)
        if self.monitor != Monitor() and self.config.export.weights == "best":
            log.info(f"Best step   the one with the {self.monitor.mode} of {self.monitor.name}")
        if not self.checkpoint and (reason := nothing_to_learn(self.config.optimizer, self.steps)):
            raise UserError(reason)
        self._check_resume()
        if self.trainer.is_global_zero:
            _ = self._papers  # which tells the user what will be trained
            check_access(self._settled)

    def _check_folder(self) -> None:
        folder, elsewhere = self.folder, "Choose another --output_dir."
        if folder.record.exists():
            folder.read_record()
        elif not (self.checkpoint and self.checkpoint.resolve().parent == folder.checkpoints.resolve()):
            for path in {*folder.parts} - {folder.config, folder.checkpoints, folder.last}:
                require(not path.exists(), f"{path} is not a run's, and a run would replace it. {elsewhere}")
        require(
            self._ckpt_path or not folder.holds_a_run(),
            f"{folder.path} already holds a run. Add --ckpt_path last to resume it, or choose another --output_dir.",
        )
        require(
            self.checkpoint or not (folder.adapter.exists() or folder.model.exists()),
            f"{folder.path} holds a finished run, and no checkpoint to resume from. {elsewhere} "
            "To go on from its weights, name them in model.adapter or model.name_or_path.",
        )
        inputs = {path: key for path, key in inputs_of(self.config).items() if path != folder.parent.resolve()}
        for path in {*folder.parts} - {folder.tokenizer}:
            spare_inputs(path, inputs, elsewhere)
        read_metrics(folder.metrics)

    def _check_before_loading(self) -> None:
        check_parts(self.module, self.data, self.trainer.strategy.root_device, self._dtype)
        skeleton = self.module.skeleton(self.data.vocabulary, self._dtype)
        for warning in quantization_warnings(skeleton.language_model, self.config.model):
            log.warning(warning)
        if self.task_score:
            self.task_score.check(self.trainer)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """What checkpoints say about their run."""
        adapter = self._resolved.adapter_identity
        described = resume.describe(self._settled, plain_options(self._options), self.data.fingerprint, adapter)
        return described | {"id": self._resolved.run_id}

    def _check_resume(self) -> None:
        """A resumed run must be the one that its checkpoint describes."""
        resumed, folder, epochs, identity = self._resolved.resumed, self.folder, self.trainer.max_epochs, self._identity
        if not resumed:
            if self._ckpt_path:
                log.info(f"There is no checkpoint in {folder.path} yet, so the run starts afresh.")
            return
        require(
            not (folder.holds_a_run() and folder.record.exists()) or folder.read_record().id == identity["id"],
            f"{folder.path} holds another run than the one of {resumed.path}. Choose another --output_dir.",
        )
        require(
            epochs in (None, -1) or resumed.epoch <= (epochs or 0),
            f"{resumed.path} has done {resumed.epoch} epochs, more than trainer.max_epochs. Raise it.",
        )
        resume.check_resume(resumed.run, identity, resumed.path, training=True)
        log.info(f"Resuming after step {resumed.step}, from {resumed.path}.")

    @cached_property
    def _papers(self) -> Papers:
        data, inherited = self.data, inherited_prompts(self.config)
        record = RunRecord(
            self._identity["id"],
            self._identity["identity"]["model"]["model.name_or_path"],
            str(self._dtype).removeprefix("torch."),
            data.vocabulary,
            data.is_chat,
            data.fingerprint,
            read_notes(self.config),
            output_dir=self.config.output_dir,
        )
        describe_data(record, data, self.trainer, self.module.step_size, inherited)
        return Papers(record, asdict(self._settled) | {"trainer": self._written_options}, inherited)

    def _rehearse(self) -> None:
        rehearse(Run(self.folder.path, self._settled, replace(self._papers.record)), self.module.network)

    def _export(self) -> Run | None:
        step, best, leads = self.trainer.global_step, self._checkpoints.best_step, self.trainer.is_global_zero
        weights = gather_weights(self.module.network, keep=leads)
        if not leads:
            return None
        norms = [row.get("grad_norm", 0) for row in read_metrics(self.folder.metrics)]
        require(
            len(norms) < step or any(map(math.isfinite, norms)),
            "No update was made, so there is nothing to export. In float16, an update that overflows is skipped: "
            "train for longer, or use a wider model.dtype.",
        )
        if best is not None and self.folder.checkpoint(best).exists():
            step, weights = best, read_checkpoint(self.folder.checkpoint(best))["state_dict"]
        elif self.config.export.weights == "best":
            log.warning("export.weights is best, but no step was validated. The last step is exported.")
        return finish(Run(self.folder.path, self._settled), self.module.network, weights, step)


def fit(config: Config, ckpt_path: str | Path | None = None, **trainer: Any) -> Run | None:
    """Train as `ltune fit` does, and return the finished run (None on ranks other than 0, and with `fast_dev_run`).

    Args:
        config: The run's options.
        ckpt_path: A checkpoint to resume from, or "last" for the newest in `config.output_dir`.
        trainer: The `trainer` section: any argument of Lightning's Trainer.
    """
    run = Job(config, trainer, None if ckpt_path is None else str(ckpt_path), training=True).fit()
    if run:
        deliver(run)
    return run
