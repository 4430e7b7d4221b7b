"""A whole run: every check that needs no weights, then Lightning's `fit`, then the files that the run leaves."""

import logging
import math
import uuid
from contextlib import nullcontext
from dataclasses import asdict, replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from lightning import Callback, Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException

from ltune.atomic import writing
from ltune.config import AdapterConfig, Config, ExportConfig
from ltune.config.earlier import as_it_began
from ltune.config.files import with_absolute_paths
from ltune.config.length import count_steps
from ltune.data.datamodule import DataModule
from ltune.errors import UserError, first_line, require
from ltune.exporting.export import deliver, finish, rehearse
from ltune.exporting.push import check_access
from ltune.model.device import choose_dtype
from ltune.model.loading.adapter import check_readable
from ltune.model.loading.base import resolve_load_as
from ltune.model.loading.quantizer import quantization_warnings
from ltune.model.module import Module
from ltune.model.network import Network
from ltune.model.objectives.objective import loss_terms
from ltune.model.optim import build_schedule, nothing_to_learn
from ltune.model.weights import gather_weights
from ltune.reports.card import read_notes
from ltune.run import resume
from ltune.run.checkpoint_io import read_checkpoint
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.lineage import inherited_prompts
from ltune.run.loader import Run
from ltune.run.metrics import read_metrics
from ltune.run.ownership import inputs_of, spare_inputs
from ltune.run.parent import from_copy
from ltune.training.checkpoints import Checkpoints
from ltune.training.metrics import MetricsLog, Stopwatch
from ltune.training.preview import Preview
from ltune.training.startup import Opening, describe_data
from ltune.training.trainer import MODULE_OPTIONS, build_trainer, plain_options

log = logging.getLogger(__name__)


def _output_dir(config: Config, ckpt_path: str | None) -> str:
    if config.output_dir:
        return config.output_dir
    require(ckpt_path != "last", "--ckpt_path last looks in output_dir, which is not set. Set it to the run's folder.")
    if ckpt_path and (home := RunFolder(Path(ckpt_path).resolve().parent.parent)).record.exists():
        return str(home.path)
    return f"runs/{Path(config.model.name_or_path).name}-{datetime.now():%Y%m%d-%H%M%S}"


def _with_date(config: Config, date: str | None) -> Config:
    return replace(config, tokenizer=replace(config.tokenizer, template_date=config.tokenizer.template_date or date))


def _same_adapter(config: Config, settings: dict[str, Any]) -> AdapterConfig | None:
    """The one that the run began with, if the config still names it. A path that is gone has stayed relative."""
    adapter, before = config.model.adapter, settings.get("model.adapter.name_or_path")
    if adapter and before in (adapter.name_or_path, str(Path(adapter.name_or_path).absolute())):
        return replace(adapter, name_or_path=str(before))
    return None


def _scratch_beside(output_dir: str) -> TemporaryDirectory[str]:
    """On the run's disk, which has room for a run."""
    nearby = next(path for path in Path(output_dir).parents if path.is_dir())
    with writing(nearby):
        return TemporaryDirectory(prefix=".ltune-", dir=nearby)


class Job:
    """The DataModule, Module and Trainer of one `fit` or `validate`. Building it writes nothing."""

    def __init__(self, config: Config, trainer_options: dict[str, Any], ckpt_path: str | None, training: bool) -> None:
        config = with_absolute_paths(replace(config, output_dir=_output_dir(config, ckpt_path)))
        if trainer_options.get("enable_checkpointing") is False:
            config = replace(config, checkpoint=replace(config.checkpoint, every="never"))
        assert config.output_dir
        self.checkpoint = resume.find_checkpoint(ckpt_path, RunFolder(config.output_dir)) if ckpt_path else None
        self._scratch = _scratch_beside(config.output_dir) if training and trainer_options.get("fast_dev_run") else None
        if self._scratch:  # it goes through every stage, and must leave nothing that passes for a result
            config = replace(config, output_dir=self._scratch.name, export=ExportConfig())
        assert config.output_dir
        self.folder, self._ckpt_path = RunFolder(config.output_dir), ckpt_path
        self._options = MODULE_OPTIONS | trainer_options
        self._options["gradient_clip_algorithm"] = self._options["gradient_clip_algorithm"] or "norm"

        self._saved = read_checkpoint(self.checkpoint) if self.checkpoint else {}
        if self._saved:
            settings = self._saved["ltune"]["run"]["settings"]
            config = as_it_began(_with_date(config, settings["tokenizer.template_date"]), settings)
        self._named_adapter = config.model.adapter
        if self.checkpoint and (named := _same_adapter(config, settings)):
            self._named_adapter, config = named, replace(config, model=replace(config.model, adapter=named))
            config = from_copy(config, RunFolder(self.checkpoint.resolve().parent.parent))
        self.config, self.data = config, DataModule(config)
        self.module = Module(config, **{key: self._options[key] for key in MODULE_OPTIONS})
        self.trainer = (
            self._training_trainer() if training else build_trainer(config, self._options | {"max_steps": 0}, [], None)
        )

    def _training_trainer(self) -> Trainer:
        stopwatch = Stopwatch()
        self._checkpoints = Checkpoints(self.config, self.folder, self.data, stopwatch)
        metrics = MetricsLog(self.folder.metrics, loss_terms(self.config.objective), stopwatch)
        callbacks: list[Callback] = [Preview(self.data, self.folder), metrics, self._checkpoints]
        return build_trainer(self.config, self._options, callbacks, self.folder.path)

    def validate(self) -> dict[str, float]:
        data = self.config.data
        require(data.val or data.val_size, "There is nothing to validate on. Set data.val or data.val_size.")
        require(self.checkpoint or not self._ckpt_path, f"There is no checkpoint in {self.folder.path} to validate.")
        self._check_before_loading()
        if self.checkpoint:
            current = resume.describe(self._settled(), {}, None, self._adapter_identity())
            resume.check_resume(self._saved["ltune"]["run"], current, self.checkpoint, training=False)
        (scores,) = self.trainer.validate(self.module, datamodule=self.data, ckpt_path=self.checkpoint, verbose=False)
        return dict(scores)

    def fit(self, written_options: dict[str, Any] | None = None) -> Run | None:
        """Returns the finished run, on rank 0. `written_options` is the `trainer` section for config.yaml."""
        with self._scratch or nullcontext():
            run = self._fit(written_options)
        if not self._scratch:
            return run
        log.info("The trial run went through. With trainer.fast_dev_run, nothing is kept.")
        return None

    def _fit(self, written_options: dict[str, Any] | None) -> Run | None:
        leads = self.trainer.is_global_zero
        with self.folder.locked() if leads else nullcontext():
            if leads:
                self._check_folder()
            self._check_before_loading()
            self._check_learning()
            self._check_validation_interval()
            config = self._settled()
            run = self._checkpoints.run = self._identify(config)
            if leads:
                self._open(run, config, written_options or plain_options(self._options))
                check_access(config)
            self._saved = {}  # or the file would stay mapped, and on the disk after it is pruned
            try:
                self.trainer.fit(self.module, datamodule=self.data, ckpt_path=self.checkpoint)
            except MisconfigurationException as error:
                raise UserError(f"trainer: {first_line(error)}") from None
            return self._export(config)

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

    def _check_learning(self) -> None:
        trainer, data = self.trainer, self.data
        length = None if self.config.data.streaming else len(data.epochs(self.module.accumulate_grad_batches))
        steps = count_steps(trainer.max_steps, trainer.max_epochs, length, trainer.limit_train_batches)
        if not self.checkpoint and (reason := nothing_to_learn(self.config.optimizer, steps)):
            raise UserError(reason)

    def _adapter_identity(self) -> str | None:
        """The run's own copy is what it started from, whatever has become of the original."""
        if self.config.model.adapter != self._named_adapter:
            return self._saved["ltune"]["run"]["identity"]["model"]["model.adapter"]
        return resume.identify_adapter(self.config)

    def _settled(self) -> Config:
        """The config with the choices made that must hold for the whole run."""
        config, model = self.config, resolve_load_as(self.config.model, self.data.vocabulary)
        if quantization := model.quantization:
            model = replace(model, quantization=replace(quantization, experts=quantization.packs_experts))
        data = replace(config.data, rules=config.data.rules_version)  # type: ignore[arg-type]
        optimizer = replace(config.optimizer, warmup_from_zero=config.optimizer.starts_at_zero)
        config = replace(config, model=replace(model, adapter=self._named_adapter), data=data, optimizer=optimizer)
        return _with_date(config, self.data.encoder.date)

    def _check_before_loading(self) -> None:
        self.data.prepare_data()
        build_schedule(self.config.optimizer, 1_000_000)
        skeleton = Network.load(self.config, self.data.vocabulary, torch.device("meta"), torch.float32)
        check_readable(skeleton.model)
        for warning in quantization_warnings(skeleton.language_model, self.config.model):
            log.warning(warning)

    def _check_validation_interval(self) -> None:
        trainer, streaming = self.trainer, self.config.data.streaming
        interval = trainer.val_check_interval
        if isinstance(interval, int) and (
            streaming or interval > len(self.data.epochs(self.module.accumulate_grad_batches))
        ):
            trainer.check_val_every_n_epoch = None  # count across epochs
        require(
            not (streaming and isinstance(interval, float) and interval < 1),
            "A stream has no length to take a share of. Give trainer.val_check_interval in steps.",
        )

    def _identify(self, config: Config) -> dict[str, Any]:
        """What checkpoints say about their run. A resumed run must be the one that its checkpoint describes."""
        trainer, folder = self.trainer, self.folder
        run = resume.describe(config, plain_options(self._options), self.data.fingerprint, self._adapter_identity())
        if not self.checkpoint:
            if self._ckpt_path:
                log.info(f"There is no checkpoint in {folder.path} yet, so the run starts afresh.")
            return run | {"id": uuid.uuid4().hex}
        saved, epoch = self._saved["ltune"]["run"], self._saved["epoch"]
        require(
            not (folder.holds_a_run() and folder.record.exists()) or folder.read_record().id == saved["id"],
            f"{folder.path} holds another run than the one of {self.checkpoint}. Choose another --output_dir.",
        )
        require(
            trainer.max_epochs in (None, -1) or epoch <= (trainer.max_epochs or 0),
            f"{self.checkpoint} has done {epoch} epochs, more than trainer.max_epochs. Raise it.",
        )
        resume.check_resume(saved, run, self.checkpoint, training=True)
        trainer.num_sanity_val_steps = 0  # the scores before training are on record
        log.info(f"Resuming after step {self._saved['global_step']}, from {self.checkpoint}.")
        return run | {"id": saved["id"]}

    def _open(self, run: dict[str, Any], config: Config, trainer_section: dict[str, Any]) -> None:
        data, trainer = self.data, self.trainer
        dtype = choose_dtype(self.config.model.dtype, trainer.precision, trainer.strategy.root_device)
        base = run["identity"]["model"]["model.name_or_path"]
        record = RunRecord(
            run["id"],
            base,
            str(dtype).removeprefix("torch."),
            data.vocabulary,
            data.is_chat,
            data.fingerprint,
            read_notes(self.config),
            output_dir=config.output_dir,
        )
        inherited = inherited_prompts(self.config)
        describe_data(record, data, trainer, self.module.accumulate_grad_batches, inherited)
        opening = Opening(
            self.folder,
            record,
            asdict(config) | {"trainer": trainer_section},
            inherited,
            self.checkpoint,
            lambda network: rehearse(Run(self.folder.path, config, replace(record)), network),
        )
        trainer.callbacks.insert(0, opening)  # type: ignore[attr-defined]

    def _export(self, config: Config) -> Run | None:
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
        return finish(Run(self.folder.path, config), self.module.network, weights, step)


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
