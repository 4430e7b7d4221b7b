"""A whole run: every check that needs no weights, then Lightning's `fit`, then the files that the run leaves."""

import logging
import uuid
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from typing import Any

import torch
from lightning import Callback

from ltune.config import Config
from ltune.config.files import dump_yaml, with_absolute_paths
from ltune.data.module import DataModule
from ltune.data.summary import label_set, spans, summarize
from ltune.errors import require
from ltune.model.module import Module
from ltune.model.network import Network
from ltune.model.objectives import OBJECTIVES
from ltune.model.optim import build_schedule
from ltune.model.precision import choose_dtype
from ltune.model.weights import gather_weights
from ltune.run import resume
from ltune.run.atomic import link, replacing, write_text
from ltune.run.checkpoint_io import read_checkpoint
from ltune.run.checkpoints import Checkpoints
from ltune.run.folder import Record, RunFolder
from ltune.run.metrics import MetricsLog, Stopwatch
from ltune.run.trainer import MODULE_OPTIONS, build_trainer
from ltune.ship.card import read_notes
from ltune.ship.export import deliver, finish
from ltune.ship.preview import Preview
from ltune.ship.push import check_access
from ltune.ship.run import Run

log = logging.getLogger(__name__)


def _output_dir(config: Config, ckpt_path: str | None) -> str:
    if config.output_dir:
        return config.output_dir
    require(
        ckpt_path != "last",
        "--ckpt_path last looks in output_dir, which is not set. Set it to the run's folder.",
    )
    if ckpt_path and (home := RunFolder(Path(ckpt_path).resolve().parent.parent)).record.exists():
        return str(home.path)
    return f"runs/{Path(config.model.name_or_path).name}-{datetime.now():%Y%m%d-%H%M%S}"


class Job:
    """The DataModule, Module and Trainer of one `fit` or `validate`. Building it writes nothing."""

    def __init__(self, config: Config, trainer_options: dict[str, Any], ckpt_path: str | None, training: bool) -> None:
        config = with_absolute_paths(replace(config, output_dir=_output_dir(config, ckpt_path)))
        if trainer_options.get("enable_checkpointing") is False:
            config = replace(config, checkpoint=replace(config.checkpoint, every="never"))
        assert config.output_dir
        self.folder, self._ckpt_path = RunFolder(config.output_dir), ckpt_path
        self._options = MODULE_OPTIONS | trainer_options
        self._options["gradient_clip_algorithm"] = self._options["gradient_clip_algorithm"] or "norm"

        self.checkpoint = resume.find_checkpoint(ckpt_path, self.folder) if ckpt_path else None
        self._saved = read_checkpoint(self.checkpoint) if self.checkpoint else None
        if self._saved and not config.tokenizer.template_date:
            date = self._saved["ltune"]["run"]["settings"]["tokenizer.template_date"]
            config = replace(config, tokenizer=replace(config.tokenizer, template_date=date))
        self.config = config
        self.data = DataModule(config)
        self.module = Module(config, **{key: self._options[key] for key in MODULE_OPTIONS})

        stopwatch = Stopwatch()
        terms = [name for name, weight in OBJECTIVES[config.objective].weights.items() if weight]
        self._checkpoints = Checkpoints(config, self.folder, self.data, stopwatch)
        self._preview = Preview(self.data, self.folder)
        callbacks: list[Callback] = [
            _Opening(self),
            MetricsLog(self.folder.metrics, terms if len(terms) > 1 else [], stopwatch),
            self._preview,
            self._checkpoints,
        ]
        if training:
            self.trainer = build_trainer(config, self._options, callbacks, self.folder.path)
        else:
            self.trainer = build_trainer(config, self._options | {"max_steps": 0}, [], None)

    def validate(self) -> dict[str, float]:
        require(
            self.config.data.val or self.config.data.val_size,
            "There is nothing to validate on. Set data.val or data.val_size.",
        )
        require(
            self.checkpoint or not self._ckpt_path,
            f"There is no checkpoint in {self.folder.path} to validate.",
        )
        self._check_before_loading()
        if self._saved and self.checkpoint:
            current = resume.describe(self.config, self._options, None)
            resume.check_resume(self._saved["ltune"]["run"], current, self.checkpoint, training=False)
        return dict(
            self.trainer.validate(self.module, datamodule=self.data, ckpt_path=self.checkpoint, verbose=False)[0]
        )

    def fit(self, written_options: dict[str, Any] | None = None) -> Run | None:
        """Returns the finished run, on rank 0. `written_options` is the `trainer` section as config.yaml should hold it."""
        leads = self.trainer.is_global_zero
        with self.folder.locked() if leads else nullcontext():
            require(
                not leads or self._ckpt_path or not self.folder.holds_a_run(),
                f"{self.folder.path} already holds a run. Add --ckpt_path last to resume it, or choose another --output_dir.",
            )
            self._check_before_loading()
            self._prepare_run(written_options)
            if leads:
                read_notes(self.config)
                check_access(self.config.export)
            self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self.checkpoint)

            step, best = self.trainer.global_step, self._checkpoints.best_step
            weights = gather_weights(self.module.network, keep=leads)
            if not leads:
                return None
            if best is not None:
                step, weights = best, read_checkpoint(self.folder.checkpoint(best))["state_dict"]
            elif self.config.export.weights == "best":
                log.warning("export.weights is best, but no step was validated. The last step is exported.")
            return finish(self.folder, self.module.network, weights, step)

    def _check_before_loading(self) -> None:
        self.data.prepare_data()
        build_schedule(self.config.optimizer, 1_000_000)
        Network.load(self.config, self.data.vocabulary, torch.device("meta"), torch.float32)

    def _prepare_run(self, written_options: dict[str, Any] | None) -> None:
        data, trainer, folder = self.data, self.trainer, self.folder
        config = replace(self.config, tokenizer=replace(self.config.tokenizer, template_date=data.encoder.date))
        run = resume.describe(config, self._options, data.fingerprint) | {"id": uuid.uuid4().hex}
        if self._saved and self.checkpoint:
            saved = self._saved["ltune"]["run"]
            resume.check_resume(saved, run, self.checkpoint, training=True)
            run["id"], trainer.num_sanity_val_steps = saved["id"], 0
            require(
                not (folder.holds_a_run() and folder.record.exists()) or folder.read_record().id == run["id"],
                f"{folder.path} holds another run than the one of {self.checkpoint}. Choose another --output_dir.",
            )
            epoch = self._saved["epoch"]
            require(
                trainer.max_epochs in (None, -1) or epoch <= (trainer.max_epochs or 0),
                f"{self.checkpoint} has done {epoch} epochs, more than trainer.max_epochs. Raise it.",
            )
            log.info(f"Resuming after step {self._saved['global_step']}, from {self.checkpoint}.")
        elif self._ckpt_path:
            log.info(f"There is no checkpoint in {folder.path} yet, so the run starts afresh.")
        self._checkpoints.run = run

        interval = trainer.val_check_interval
        if isinstance(interval, int) and (
            config.data.streaming or interval > len(data.epochs(self.module.accumulate_grad_batches))
        ):
            trainer.check_val_every_n_epoch = None  # count across epochs
        require(
            not config.data.streaming
            or isinstance(interval, int)
            or interval == 1
            or isinstance(self._options.get("val_check_interval"), str | dict),
            "A stream has no length to take a share of. Give trainer.val_check_interval in steps.",
        )
        if written_options is None:
            written_options = {k: v for k, v in self._options.items() if isinstance(v, int | float | str | None)}
        self._resolved = asdict(config) | {"trainer": written_options}
        self._record = self._describe(run)

    def _describe(self, run: dict[str, Any]) -> Record:
        """Tell what will be trained on, and keep it for the report and the exports."""
        data = self.data
        dtype = choose_dtype(self.config.model.dtype, self.trainer.precision, self.trainer.strategy.root_device)
        base = run["identity"]["model"]["model.name_or_path"]
        record = Record(run["id"], base, str(dtype).removeprefix("torch."), data.vocabulary, data.is_chat)
        if self.config.data.streaming:
            shapes = "; ".join(dict.fromkeys(str(reader.shape(0)) for reader in data.readers("train")))
            record.data = [
                f"Shape       {shapes}; template: {data.encoder.tokenizer.template_name}",
                f"Rows        streamed in blocks of {self.config.data.shuffle_buffer:,}; dropped rows are reported as they are met",
            ]
            warnings, sequence = [], data.first_step.examples[0][0]
        else:
            summary = summarize(data, self.module.accumulate_grad_batches)
            record.data, record.labels = summary.lines(), label_set(data)
            warnings, sequence = summary.warnings(), data.train_set[0][0]
        record.sample = [(trained, data.encoder.tokenizer.decode(ids)) for trained, ids in spans(sequence)]
        record.probe = sequence.ids[: max(int(sequence.trained.argmax()), 1)].tolist()
        log.info("\n".join(record.data))
        for warning in warnings:
            log.warning(warning)
        return record

    def open_folder(self) -> None:
        """Write the run's first files. Up to here, a failed start has changed nothing in the folder."""
        folder, record = self.folder, self._record
        if self._saved and self.checkpoint:
            origin = RunFolder(self.checkpoint.resolve().parent.parent)
            homes = (home.read_record() for home in (folder, origin) if home.record.exists())
            if earlier := next((found for found in homes if found.id == record.id), None):
                record.baseline, record.preview = earlier.baseline, earlier.preview
            best = self._saved["ltune"]["best_step"]
            if best is not None and origin.checkpoint(best).exists() and not folder.checkpoint(best).exists():
                link(origin.checkpoint(best), folder.checkpoint(best))
        write_text(folder.config, dump_yaml(self._resolved))
        with replacing(folder.tokenizer) as partial:
            self.data.encoder.tokenizer.library.save_pretrained(partial)
        folder.write_record(record)


class _Opening(Callback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if trainer.is_global_zero:
            self._job.open_folder()

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        network = pl_module.network
        trained = sum(parameter.numel() for parameter in network.trainable().values())
        dtype, devices = (
            str(network.dtype).removeprefix("torch."),
            f"{trainer.world_size} x {network.device.type}",
        )
        log.info(f"Model       {trained:,} weights train, in {dtype} on {devices}; {pl_module.plan}")


def fit(config: Config, ckpt_path: str | Path | None = None, **trainer: Any) -> Run | None:
    """Train as `ltune fit` does, and return the finished run (None on ranks other than 0).

    Args:
        config: The run's options.
        ckpt_path: A checkpoint to resume from, or "last" for the newest in `config.output_dir`.
        trainer: The `trainer` section: any argument of Lightning's Trainer.
    """
    run = Job(config, trainer, None if ckpt_path is None else str(ckpt_path), training=True).fit()
    if run:
        deliver(run)
    return run
