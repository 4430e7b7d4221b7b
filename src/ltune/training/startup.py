"""The start of a run: telling what will be trained, and writing the folder's first files."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lightning import Callback, Trainer

from ltune.atomic import link, replacing, write_text
from ltune.config.files import dump_yaml, read_yaml
from ltune.data.datamodule import DataModule
from ltune.data.reading.folders import some_of
from ltune.data.summary import spans, summarize
from ltune.errors import UserError
from ltune.model.loading.prequantized import effective_quantization
from ltune.model.module import Module
from ltune.run.checkpoint_io import read_checkpoint
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.ownership import set_aside
from ltune.run.parent import Prompts, keep_copy, write_prompts

log = logging.getLogger(__name__)


def describe_data(record: RunRecord, data: DataModule, trainer: Trainer, step_size: int, inherited: Prompts) -> None:
    """Print the summary, and keep it in the record, with what the report and the exports need."""
    options, tokenizer = data.config.data, data.encoder.tokenizer
    if options.streaming:
        shapes = "; ".join(dict.fromkeys(str(reader.shape(0)) for reader in data.readers("train")))
        files = [name for reader in data.readers("train") for name in reader.files]
        record.data = [
            f"Shape       {shapes}; template: {tokenizer.template_name}",
            *[f"Files       {some_of(files)}"] * bool(files),
            f"Rows        streamed in blocks of {options.shuffle_buffer:,}; dropped rows are reported on the way",
        ]
        warnings, sequence = [], data.first_example[0]
        if data.config.checkpoint.every == "epoch":
            warnings.append("A stream's epoch may outlast the run. Set checkpoint.every to a number of steps.")
    else:
        summary = summarize(data, step_size, inherited)
        record.data, record.labels = summary.lines(), sorted({label.strip() for label in summary.labels})
        warnings, sequence = summary.warnings(trainer.max_steps, trainer.max_epochs), data.train_set[0][0]
    record.sample = [(trained, tokenizer.decode(ids)) for trained, ids in spans(sequence)]
    record.probe = sequence.ids[: max(int(sequence.trained.argmax()), 1)].tolist()
    log.info("\n".join(record.data))
    for warning in warnings:
        log.warning(warning)


def _is_as_written(config: Path) -> bool:
    try:
        return dump_yaml(read_yaml(config)) == config.read_text(encoding="utf-8")
    except UserError:
        return False


class Papers(NamedTuple):
    record: RunRecord
    config: dict[str, Any]
    inherited: Prompts


class Opening(Callback):
    """Until this runs, a failed start has changed nothing in the folder."""

    def __init__(
        self, folder: RunFolder, checkpoint: Path | None, papers: Callable[[], Papers], rehearse: Callable[[], None]
    ) -> None:
        self._folder, self._checkpoint, self._papers, self._rehearse = folder, checkpoint, papers, rehearse

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        network, folder, (record, config, inherited) = pl_module.network, self._folder, self._papers()
        trained = sum(parameter.numel() for parameter in network.trainable().values())
        devices = f"{trainer.world_size} x {network.device.type}"
        quantization = effective_quantization(pl_module.config.model)
        base = f" over a base in {quantization.type}" if quantization else ""
        log.info(f"Model       {trained:,} weights train{base}; computing in {record.dtype} on {devices}")
        log.info(f"Speed-ups   {pl_module.plan}")
        if type(pl_module).configure_optimizers is not Module.configure_optimizers:
            schedule = "its own scheduler" if trainer.lr_scheduler_configs else "optimizer.schedule"
            log.info(f"Optimizer   {type(trainer.optimizers[0]).__name__}, from the module, under {schedule}")
        self._rehearse()
        data = trainer.datamodule  # type: ignore[attr-defined]
        if self._checkpoint:
            self._inherit(record, self._checkpoint, data.val_fingerprint)
        folder.write_record(record)  # first, since it is what marks the other files as a run's
        if folder.config.exists() and not _is_as_written(folder.config):
            set_aside(folder.config)
        write_text(folder.config, dump_yaml(config))
        with replacing(folder.tokenizer) as partial:
            data.encoder.tokenizer.library.save_pretrained(partial)
        record.tokenizer = folder.tokenizer_digests()
        folder.write_record(record)
        keep_copy(pl_module.config, folder, inherited)
        if data.config.data.streaming:
            folder.prompts.unlink(missing_ok=True)
        else:
            write_prompts(folder.prompts, data.train_set.prompts)

    def _inherit(self, record: RunRecord, checkpoint: Path, val_fingerprint: str | None) -> None:
        """A resumed run keeps what it measured before its first update, and its best step, in a new folder too."""
        folder, origin = self._folder, RunFolder(checkpoint.resolve().parent.parent)
        saved = read_checkpoint(checkpoint)
        best = saved["ltune"]["best_step"]
        records = (home.read_record() for home in (folder, origin) if home.record.exists())
        if saved["ltune"]["best_on"] != val_fingerprint:
            record.validated_from = saved["global_step"] + 1
        elif earlier := next((found for found in records if found.id == record.id), None):
            record.validated_from = earlier.validated_from
            is_same = earlier.preview.get("after_step") == str(saved["global_step"])
            record.baseline = earlier.baseline
            record.preview = {key: text for key, text in earlier.preview.items() if is_same or "after" not in key}
        if folder.last.exists() and not folder.last.samefile(checkpoint):  # the run goes on from here, not from there
            link(checkpoint, folder.last)
        if best is not None and origin.checkpoint(best).exists() and not folder.checkpoint(best).exists():
            link(origin.checkpoint(best), folder.checkpoint(best))
