"""What a config comes to for one `fit` or `validate`: its folder, its checkpoint, and the choices that it inherits."""

import logging
import uuid
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ltune.atomic import writing
from ltune.config import AdapterConfig, Config, DataConfig, ExportConfig
from ltune.config.files import with_absolute_paths
from ltune.config.schema import flatten
from ltune.datamodule import DataModule
from ltune.errors import require
from ltune.hub import identify_adapter
from ltune.loading import migrations
from ltune.model.hardware import HOST
from ltune.model.loading.base import resolve_load_as
from ltune.run.checkpoints import Resumed
from ltune.run.folder import RunFolder
from ltune.run.parent import from_copy
from ltune.training import resume
from ltune.training.checkpoint_io import read_checkpoint
from ltune.training.optim.auto_lr import with_learning_rate
from ltune.training.parts import build_data
from ltune.training.trainer import device_kind
from ltune.version import __version__

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolved:
    config: Config
    folder: RunFolder
    run_id: str
    resumed: Resumed | None
    named_adapter: AdapterConfig | None
    """As the user wrote it. `config` may name the run's own copy instead."""
    scratch: TemporaryDirectory[str] | None
    """Holds the folder of a trial run."""
    named_data: DataConfig
    """As the user wrote it. `config` may spell out what an earlier release took unasked."""

    def build_data(self) -> DataModule:
        """A resumed run holds out the rows that it always has."""
        data, resumed, size = build_data(self.config), self.resumed, self.config.data.val_size
        if resumed and size and size == resumed.run["settings"]["data.val_size"]:
            data.restore_held_out(migrations.held_out_before(resumed, data))
        return data

    def kept_precision(self, trainer_options: dict[str, Any]) -> dict[str, int]:
        """On a CPU, a run that began in float32 goes on in it, even if this one is faster in bfloat16."""
        is_auto = self.config.model.dtype == "auto" and trainer_options.get("precision") is None
        on_cpu = device_kind(trainer_options.get("accelerator", "auto")) == HOST
        return {"precision": 32} if is_auto and on_cpu and self.resumed and self.resumed.dtype == "float32" else {}

    def describe(self, settled: Config, trainer_options: dict[str, Any], data: DataModule) -> dict[str, Any]:
        """What checkpoints say about their run."""
        described = resume.describe(settled, trainer_options, data.fingerprint, self.adapter_identity)
        began_with = self.resumed.run["began_with"] if self.resumed else __version__
        return described | {"id": self.run_id, "held_out": data.held_out, "began_with": began_with}

    def check_resume(self, described: dict[str, Any], data: DataModule) -> None:
        resumed = self.resumed
        assert resumed
        fingerprint, misread = migrations.resumed_fingerprint(resumed, data, self.named_data)
        described = described | {"identity": described["identity"] | {"data": fingerprint}}
        resume.check_resume(resumed.run, described, resumed.path, training=True, misread=misread)

    @property
    def adapter_identity(self) -> str | None:
        """The run's own copy is what it started from, whatever has become of the original."""
        if self.resumed and self.config.model.adapter != self.named_adapter:
            return self.resumed.run["identity"]["model"]["model.adapter"]
        return identify_adapter(self.config)

    def settled(self, data: DataModule) -> Config:
        """The config as the run writes it down, with the choices made that must hold for the whole run."""
        config, model = self.config, resolve_load_as(self.config.model, data.vocabulary)
        if quantization := model.quantization:
            model = replace(model, quantization=replace(quantization, experts=quantization.packs_experts))
        return _with_date(replace(config, model=replace(model, adapter=self.named_adapter)), data.encoder.date)


def choices(given: Config, settled: Config) -> dict[str, Any]:
    """What the keys that were left to ltune have come to."""
    before, after = flatten(asdict(given)), flatten(asdict(settled))
    left = [
        key for key, value in before.items() if value == "auto" or (key, value) == ("tokenizer.template_date", None)
    ]
    return {key: after[key] for key in left if after.get(key, before[key]) != before[key]}


def _output_dir(config: Config, ckpt_path: str | None) -> str:
    if config.output_dir:
        return config.output_dir
    require(ckpt_path != "last", "--ckpt_path last looks in output_dir, which is not set. Set it to the run's folder.")
    if ckpt_path and (home := RunFolder.of_checkpoint(Path(ckpt_path))).record.exists():
        return str(home.path)
    return f"runs/{Path(config.model.name_or_path).name}-{datetime.now():%Y%m%d-%H%M%S}"


def _with_date(config: Config, date: str | None) -> Config:
    return replace(config, tokenizer=replace(config.tokenizer, template_date=config.tokenizer.template_date or date))


def _with_choices(config: Config, settings: dict[str, Any]) -> Config:
    """Where the config says auto, a resumed run keeps what that came to."""
    model, optimizer = config.model, config.optimizer
    if model.load_as == "auto":
        model = replace(model, load_as=settings["model.load_as"])
    if (quantization := model.quantization) and quantization.experts == "auto":
        experts = quantization.packs_experts and settings.get("model.quantization.experts", False)
        model = replace(model, quantization=replace(quantization, experts=experts))
    if optimizer.lr == "auto":
        optimizer = replace(optimizer, lr=settings["optimizer.lr"])
        log.info(f"LR          optimizer.lr: auto stays at the checkpoint's {optimizer.lr:g}")
    return _with_date(replace(config, model=model, optimizer=optimizer), settings["tokenizer.template_date"])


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


def resolve(config: Config, trainer_options: dict[str, Any], ckpt_path: str | None, training: bool) -> Resolved:
    config = with_absolute_paths(replace(config, output_dir=_output_dir(config, ckpt_path)))
    if trainer_options.get("enable_checkpointing") is False:
        config = replace(config, checkpoint=replace(config.checkpoint, every="never"))
    assert config.output_dir
    folder, named, named_data, resumed = RunFolder(config.output_dir), config.model.adapter, config.data, None
    if path := ckpt_path and folder.find_checkpoint(ckpt_path):
        saved = read_checkpoint(path)
        resumed = Resumed(
            path, saved["ltune"]["run"], saved["epoch"], saved["global_step"], saved["ltune"].get("dtype")
        )
        settings = resumed.run["settings"]
        config, resumed = migrations.resumed_config(_with_choices(config, settings), resumed)
        if same := _same_adapter(config, settings):
            named, config = same, replace(config, model=replace(config.model, adapter=same))
            config = from_copy(config, resumed.folder)
    config = with_learning_rate(config)
    scratch = _scratch_beside(str(folder.path)) if training and trainer_options.get("fast_dev_run") else None
    if scratch:  # it goes through every stage, and must leave nothing that passes for a result
        config, folder = replace(config, output_dir=scratch.name, export=ExportConfig()), RunFolder(scratch.name)
    run_id = resumed.run["id"] if resumed else uuid.uuid4().hex
    return Resolved(config, folder, run_id, resumed, named, scratch, named_data)
