"""What a config comes to for one `fit` or `validate`: its folder, its checkpoint, and the choices that it inherits."""

import logging
import uuid
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ltune.atomic import writing
from ltune.config import AdapterConfig, Config, ExportConfig
from ltune.config.earlier import as_it_began
from ltune.config.files import with_absolute_paths
from ltune.data.datamodule import DataModule
from ltune.errors import require
from ltune.hub import identify_adapter
from ltune.model.loading.base import resolve_load_as
from ltune.model.rate import with_rate
from ltune.run.checkpoint_io import read_checkpoint
from ltune.run.folder import RunFolder
from ltune.run.parent import from_copy
from ltune.run.resume import find_checkpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resumed:
    """What a checkpoint says of its run. The file itself is let go, or it would stay on the disk after it is pruned."""

    path: Path
    run: dict[str, Any]
    epoch: int
    step: int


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
        options = replace(config.data, rules=config.data.rules_version)  # type: ignore[arg-type]
        optimizer = replace(config.optimizer, warmup_from_zero=config.optimizer.starts_at_zero)
        config = replace(config, model=replace(model, adapter=self.named_adapter), data=options, optimizer=optimizer)
        return _with_date(config, data.encoder.date)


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


def resolve(config: Config, trainer_options: dict[str, Any], ckpt_path: str | None, training: bool) -> Resolved:
    config = with_absolute_paths(replace(config, output_dir=_output_dir(config, ckpt_path)))
    if trainer_options.get("enable_checkpointing") is False:
        config = replace(config, checkpoint=replace(config.checkpoint, every="never"))
    assert config.output_dir
    folder, named, resumed = RunFolder(config.output_dir), config.model.adapter, None
    if path := ckpt_path and find_checkpoint(ckpt_path, folder):
        saved = read_checkpoint(path)
        resumed = Resumed(path, saved["ltune"]["run"], saved["epoch"], saved["global_step"])
        settings = resumed.run["settings"]
        if config.optimizer.lr == "auto":
            log.info(f"Rate        optimizer.lr: auto stays at the checkpoint's {settings['optimizer.lr']:g}")
        config = as_it_began(_with_date(config, settings["tokenizer.template_date"]), settings)
        if same := _same_adapter(config, settings):
            named, config = same, replace(config, model=replace(config.model, adapter=same))
            config = from_copy(config, RunFolder(path.resolve().parent.parent))
    config = with_rate(config)
    scratch = _scratch_beside(str(folder.path)) if training and trainer_options.get("fast_dev_run") else None
    if scratch:  # it goes through every stage, and must leave nothing that passes for a result
        config, folder = replace(config, output_dir=scratch.name, export=ExportConfig()), RunFolder(scratch.name)
    return Resolved(config, folder, resumed.run["id"] if resumed else uuid.uuid4().hex, resumed, named, scratch)
