"""A whole run: every check that needs no weights, then Lightning's `fit`, then the files that the run leaves."""

import logging
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from lightning import Callback
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import LambdaCallback

from ltune.atomic import short_of_space
from ltune.config import Config
from ltune.datamodule import DataModule
from ltune.errors import Stopped, UserError, first_line, require
from ltune.export.export import deliver, finish
from ltune.export.push import check_access
from ltune.hub import identify_adapter
from ltune.loading.data import restore_split
from ltune.loading.lineage import inherited_prompts
from ltune.loading.networks import tuned_weights
from ltune.model.device import choose_dtype
from ltune.model.loading.quantizer import quantization_warnings
from ltune.model.weights import gather_weights
from ltune.objectives.grpo import GRPO
from ltune.reports.card import read_notes
from ltune.reports.results import with_common_scores
from ltune.run.folder import RunRecord
from ltune.run.locks import turn
from ltune.run.metrics import read_metrics
from ltune.run.ownership import inputs_of, spare_inputs
from ltune.run.run import Run
from ltune.run.status import tracking, update_status
from ltune.training import resume
from ltune.training.callbacks.agreement import Agreement
from ltune.training.callbacks.breakdown import Breakdown
from ltune.training.callbacks.checkpoints import Checkpoints
from ltune.training.callbacks.closing_score import ClosingScore
from ltune.training.callbacks.metrics import MetricsLog
from ltune.training.callbacks.pause import Pause, Paused
from ltune.training.callbacks.preview import Preview
from ltune.training.callbacks.retrieval_score import RetrievalScore
from ltune.training.callbacks.rollouts import Rollouts
from ltune.training.callbacks.run_files import RunMetadata, WriteRunFiles, describe_data
from ltune.training.callbacks.status import NoteStep
from ltune.training.callbacks.stopping import EarlyEnd
from ltune.training.callbacks.task_score import TaskScore
from ltune.training.checkpoint_io import read_checkpoint
from ltune.training.distributed.fsdp import Fsdp
from ltune.training.learner import refuse_sampling
from ltune.training.module import TRAINER_KEYS, Diverged
from ltune.training.monitor import Monitor
from ltune.training.optim.schedules import nothing_to_learn
from ltune.training.parts import build_module, check_parts
from ltune.training.pinning import at_commits, latest_commits
from ltune.training.resolve import choices, resolve
from ltune.training.trainer import add_callbacks, build_trainer, check_monitors, plain_options

log = logging.getLogger(__name__)


def _task_score(data: DataModule) -> TaskScore | RetrievalScore | None:
    """A retriever's loss depends on its batch, so its validation always searches too."""
    options = data.config.data
    if data.config.is_retriever:
        return RetrievalScore(data) if options.val or options.val_size else None
    return TaskScore(data) if options.val_score else None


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
        """`written_options` is the `trainer` section for config.yaml. `pause_at` ends a segment of a sweep's trial."""
        self._given, resolved = config, resolve(config, trainer_options, ckpt_path, training)
        self._commits = resolved.resumed.run["commits"] if resolved.resumed else latest_commits(resolved.config)
        self._resolved = resolved = replace(resolved, config=at_commits(resolved.config, self._commits))
        self.config, self.folder, self._ckpt_path = resolved.config, resolved.folder, ckpt_path
        self.checkpoint = resolved.resumed.path if resolved.resumed else None
        self.data, self.module = resolved.build_data(), build_module(self.config, trainer_options)
        self._options = trainer_options | {key: getattr(self.module, key) for key in TRAINER_KEYS}
        self._written_options = written_options or plain_options(self._options)
        self.task_score, self._pause_at = _task_score(self.data), pause_at
        self.scores = with_common_scores(self.module.terms.scores)
        options = self._options | resolved.kept_precision(trainer_options)
        if training:
            options |= self._validation_interval()
            if self.checkpoint:
                options["num_sanity_val_steps"] = 0  # the scores before training are on record
            self.trainer = build_trainer(self.config, options, self.folder.path, resolved.run_id)
        else:
            self.trainer = build_trainer(self.config, options | {"max_steps": 0}, None)

    @property
    def steps(self) -> int:
        """The updates of the whole run."""
        return self.data.count_steps(self.trainer, self.module.step_size)

    @property
    def _task_score_name(self) -> str | None:
        return self.task_score.name if self.task_score else None

    @cached_property
    def monitor(self) -> Monitor:
        return Monitor.of(
            self.config.checkpoint, self._task_score_name, self.scores, self.module.terms.objective.headline
        )

    def _validation_interval(self) -> dict[str, None]:
        """A number of steps that no epoch reaches is counted across epochs."""
        interval = self._options.get("val_check_interval")
        require(
            not (self.config.data.streaming and isinstance(interval, float) and 0 < interval < 1),
            "A stream has no length to take a fraction of. Give trainer.val_check_interval in steps.",
        )
        if not isinstance(interval, int):
            return {}
        self.data.prepare_data()
        is_reached = not self.config.data.streaming and interval <= len(self.data.epochs(self.module.step_size))
        return {} if is_reached else {"check_val_every_n_epoch": None}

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
        if run and not self._resolved.resumed:
            restore_split(self.data, run)
        self._check_before_loading()
        callbacks: list[Callback] = [self.task_score] if self.task_score else []
        if resumed := self._resolved.resumed:
            current = resume.describe(self._settled, {}, None, self._resolved.adapter_identity)
            resume.check_resume(resumed.run, current, resumed.path, training=False)
        elif run:
            weights, module = tuned_weights(run), self.module
            callbacks.append(LambdaCallback(on_validation_start=lambda *_: module.load_state_dict(weights)))
        add_callbacks(self.trainer, [self._agreement()], callbacks)
        (scores,) = self.trainer.validate(self.module, datamodule=self.data, ckpt_path=self.checkpoint, verbose=False)
        return dict(scores)

    def fit(self) -> Run | None:
        """Returns the finished run, on rank 0, and None for one that is paused."""
        with self._resolved.scratch or nullcontext(), short_of_space(f"to {self.folder.path}"):
            run = self._fit()
        if not self._resolved.scratch:
            return run
        log.info("The trial run went through. With trainer.fast_dev_run, nothing is kept.")
        return None

    def _fit(self) -> Run | None:
        with ExitStack() as stack:
            if self.trainer.is_global_zero:
                stack.enter_context(self.folder.locked())
                self._check_folder()
                stack.enter_context(tracking(self.folder, "fit"))
            self.check()
            checkpoints = self._add_training_callbacks()
            try:
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self.checkpoint)
                run = self._export(checkpoints.best_step)
            except Paused:
                update_status(self.folder, state="stopped")
                run = None
            except Diverged as error:
                self._note_divergence(error)
                raise
            except MisconfigurationException as error:
                raise UserError(f"trainer: {first_line(error)}") from None
        if self._pause_at and checkpoints.stop.number:  # too late to stop this segment, but not the next
            raise Stopped(checkpoints.stop.number)
        return run

    def _note_divergence(self, error: Diverged) -> None:
        """The status is only the latest command's, and an evaluation may follow."""
        with suppress(UserError):
            if self.trainer.is_global_zero and not self.folder.read_record().breakdown:
                self.folder.update_record(divergence=str(error))

    def _agreement(self) -> Agreement:
        settings = resume.settings_of(self._settled, plain_options(self._options))
        return Agreement(self.data, self.checkpoint, settings, self._dtype)

    def _add_training_callbacks(self) -> Checkpoints:
        data, folder = self.data, self.folder
        metrics = MetricsLog(folder.metrics, self.module.terms)
        breakdown = Breakdown(data, folder, self.module.step_size)
        checkpoints = Checkpoints(self.config, folder, data, metrics, breakdown, self._identity, self.monitor)
        run_files = WriteRunFiles(folder, self.checkpoint, self._metadata if self.trainer.is_global_zero else None)
        last = [breakdown, Preview(data, folder, metrics.stopwatch), EarlyEnd(folder), checkpoints]
        if isinstance(objective := self.module.terms.objective, GRPO):
            last.insert(0, Rollouts(objective, data, folder, metrics.stopwatch))
        last.append(ClosingScore(data, folder, checkpoints))
        if self.task_score:
            last.append(self.task_score)
        if self._pause_at:
            last.append(Pause(self._pause_at, checkpoints))
        status = NoteStep(folder, self._resolved.resumed.step if self._resolved.resumed else 0)
        add_callbacks(self.trainer, [self._agreement(), run_files, status, metrics], last)
        return checkpoints

    def check(self) -> None:
        """All of a `fit` that needs neither the weights nor the folder."""
        self._check_before_loading()
        check_monitors(self.trainer, self.module, self._task_score_name, self.scores)
        require(
            self.config.export.weights != "best" or self.trainer.limit_val_batches,
            "export.weights: best needs validation, and trainer.limit_val_batches is 0. Remove one of them.",
        )
        if self.monitor != Monitor() and self.config.export.weights == "best":
            log.info(f"Best step   the one with the {self.monitor.mode} of {self.monitor.name}")
        if not self.checkpoint and (reason := nothing_to_learn(self.config.optimizer, self.steps)):
            raise UserError(reason)
        self._check_resume()
        if self.trainer.is_global_zero:
            _ = self._metadata  # which tells the user what will be trained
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
            self.checkpoint or not (self._ckpt_path and folder.find_checkpoint(self._ckpt_path)),
            f"Another run has saved a checkpoint in {folder.path} while this one was starting. Start it again.",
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
        if isinstance(self.trainer.strategy, Fsdp):
            refuse_sampling(self.module.terms.objective)
        check_parts(self.module, self.data, self.trainer.strategy.root_device, self._dtype)
        skeleton = self.module.skeleton(self.data.vocabulary, self._dtype)
        for warning in quantization_warnings(skeleton.language_model, self.config.model):
            log.warning(warning)
        if self.task_score:
            self.task_score.check(self.trainer)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """What checkpoints say about their run."""
        described = self._resolved.describe(self._settled, plain_options(self._options), self.data)
        return described | {"commits": self._commits}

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
        self._resolved.check_resume(identity, self.data)
        log.info(f"Resuming after step {resumed.step}, from {resumed.path}.")

    @cached_property
    def _metadata(self) -> RunMetadata:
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
            held_out=data.held_out,
            scores=self.module.terms.scores,
            chosen=choices(self._given, self._settled),
            **describe_data(data, self.trainer, self.module.step_size, inherited),
        )
        return RunMetadata(record, self._settled, self._written_options, inherited, identify_adapter(self.config))

    def _export(self, best: int | None) -> Run | None:
        step, leads = self.trainer.global_step, self.trainer.is_global_zero
        weights = gather_weights(self.module.network, keep=leads)
        if not leads:
            return None
        if self.config.export.weights == "best":
            require(
                best is not None,
                f"export.weights is best, but no step has been validated in this search. Step {step:,} is saved: "
                "resume with --export.weights last, or train on to a validation.",
            )
            assert best is not None
            step, weights = best, read_checkpoint(self.folder.checkpoint(best))["state_dict"]
        with turn(self.folder):
            return finish(Run(self.folder.path, written=self._settled), self.module.network, weights, step)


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
