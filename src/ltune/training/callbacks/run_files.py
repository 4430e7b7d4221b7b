"""The start of a run: telling what will be trained, and writing the folder's first files."""

import logging
import shutil
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lightning import Callback, Trainer

from ltune.atomic import link, replacing, write_text
from ltune.config import Config
from ltune.config.files import dump_yaml, read_yaml
from ltune.data.reading.folders import some_of
from ltune.data.retrieval.frames import EmbeddingEncoder
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.export.export import dry_run
from ltune.hub import identify_adapter
from ltune.model.loading.adapter import adapter_folder
from ltune.model.loading.prequantized import effective_quantization
from ltune.reports.summary import spans, summarize, thumbnails
from ltune.run.folder import RunFolder, RunRecord, file_digests
from ltune.run.ownership import set_aside
from ltune.run.parent import Prompts, write_prompts
from ltune.run.run import Run
from ltune.training.checkpoint_io import read_checkpoint
from ltune.training.module import Module

log = logging.getLogger(__name__)

_ADAPTER_FILES = (
    *("adapter_*", "*.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.*", "merges.txt"),
)


def describe_data(data: DataModule, trainer: Trainer, step_size: int, inherited: Prompts) -> dict[str, Any]:
    """Print the summary. Returns it as the record has it, with what the report and the exports need."""
    options, tokenizer = data.config.data, data.encoder.tokenizer
    if options.streaming:
        shapes = "; ".join(dict.fromkeys(str(reader.shape(0)) for reader in data.readers("train")))
        files = [name for reader in data.readers("train") for name in reader.files]
        lines = [f"Shape       {shapes}; template: {tokenizer.template_name}"]
        if files:
            lines.append(f"Files       {some_of(files)}")
        blocks = f"streamed in blocks of {options.shuffle_buffer:,}"
        lines.append(f"Rows        {blocks}; dropped rows are reported on the way")
        facts: dict[str, Any] = {}
        warnings = []
    else:
        summary = summarize(data, step_size, inherited)
        lines, warnings = summary.lines(), summary.warnings(trainer.max_steps, trainer.max_epochs)
        labels = sorted({label.strip() for label in summary.labels})
        facts = {"labels": labels, "steps_per_epoch": summary.steps_per_epoch}
    log.info("\n".join(lines))
    for warning in warnings:
        log.warning(warning)
    sequence = data.shown_example[0]
    sample = [(trained, tokenizer.decode(ids)) for trained, ids in spans(sequence)]
    probe = sequence.ids[: int(sequence.trained.argmax()) if sequence.trained.any() else None]
    facts["asks_in_words"] = (
        any(shape.columns.keys() - {"image", "response", "system"} for shape in data.shapes) or not sequence.images
    )
    if isinstance(data.encoder, EmbeddingEncoder):
        facts["frames"] = {kind: frame._asdict() for kind, frame in data.encoder.frames.items()}
    return facts | {
        "data": lines,
        "sample": sample,
        "pictures": thumbnails(sequence),
        "probe": probe[probe >= 0].tolist(),
    }


def _copy_parent(config: Config, folder: RunFolder, inherited: Prompts) -> None:
    if not config.model.adapter or (source := Path(adapter_folder(config.model)).resolve()) == folder.parent.resolve():
        return
    with replacing(folder.parent) as partial:
        partial.mkdir()
        for path in {path for pattern in _ADAPTER_FILES for path in source.glob(pattern) if path.is_file()}:
            shutil.copyfile(path, partial / path.name)
        np.save(partial / folder.prompts.name, inherited)


def _is_as_written(config: Path) -> bool:
    try:
        return dump_yaml(read_yaml(config)) == config.read_text(encoding="utf-8")
    except UserError:
        return False


class RunMetadata(NamedTuple):
    record: RunRecord
    config: Config
    trainer: dict[str, Any]
    """That section, as it is written down."""
    inherited: Prompts
    adapter: str | None
    """What `model.adapter` was before it was loaded."""


class _Unchanged(Exception):
    """What was to replace a folder is the same as it."""


def _save_tokenizer(data: DataModule, folder: RunFolder) -> None:
    """On a resume, other commands may be reading it, so it stays in place unless it has changed."""
    with suppress(_Unchanged), replacing(folder.tokenizer) as partial:
        data.encoder.tokenizer.library.save_pretrained(partial)
        if file_digests(partial) == folder.tokenizer_digests():
            raise _Unchanged


class WriteRunFiles(Callback):
    """Until this runs, a failed start has changed nothing in the folder."""

    def __init__(self, folder: RunFolder, checkpoint: Path | None, metadata: RunMetadata | None) -> None:
        """Only the rank that writes has the `metadata`."""
        self._folder, self._checkpoint, self._metadata = folder, checkpoint, metadata

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not self._metadata:
            return
        record, config, trainer_section, inherited, adapter = self._metadata
        network, folder = pl_module.network, self._folder
        trained = sum(parameter.numel() for parameter in network.trainable().values())
        devices = f"{trainer.world_size} x {network.hardware.name}"
        quantization = effective_quantization(pl_module.config.model)
        base = f" over a base in {quantization.type}" if quantization else ""
        log.info(f"Model       {trained:,} weights train{base}; computing in {record.dtype} on {devices}")
        log.info(f"Speed-ups   {pl_module.learner.plan}")
        if type(pl_module).configure_optimizers is not Module.configure_optimizers:
            schedule = "its own scheduler" if trainer.lr_scheduler_configs else "optimizer.schedule"
            log.info(f"Optimizer   {type(trainer.optimizers[0]).__name__}, from the module, under {schedule}")
        dry_run(Run(folder.path, written=config, record=record), network)
        data = pl_module.data
        if self._checkpoint:
            record = self._inherit(record, self._checkpoint, data.val_fingerprint)
        if not folder.record.exists():
            folder.write_record(record)  # first, since it is what marks the other files as a run's
        _save_tokenizer(data, folder)
        _copy_parent(pl_module.config, folder, inherited)
        require(
            identify_adapter(pl_module.config) == adapter,
            "model.adapter was replaced while this run was starting. Start it again.",
        )
        if data.config.data.streaming:
            folder.prompts.unlink(missing_ok=True)
        else:
            write_prompts(folder.prompts, data.train_set.prompts)
        # Up to here, a finished run that is resumed on a full disk stays the finished run that it was.
        if folder.config.exists() and not _is_as_written(folder.config):
            set_aside(folder.config)
        write_text(folder.config, dump_yaml(asdict(config) | {"trainer": trainer_section}))
        if self._checkpoint:
            self._link_checkpoints(self._checkpoint)
        folder.write_record(replace(record, tokenizer=folder.tokenizer_digests()))

    def _inherit(self, record: RunRecord, checkpoint: Path, val_fingerprint: str | None) -> RunRecord:
        """A resumed run keeps what it measured before its first update, in a new folder too."""
        saved, folders = read_checkpoint(checkpoint), (self._folder, RunFolder.of_checkpoint(checkpoint))
        records = (folder.read_record() for folder in folders if folder.record.exists())
        if earlier := next((found for found in records if found.id == record.id), None):
            record = replace(record, chosen=earlier.chosen | record.chosen)
        if saved["ltune"]["best_on"] != val_fingerprint:
            return replace(record, validated_from=saved["global_step"] + 1)
        if not earlier:
            return record
        is_same = earlier.preview.get("after_step") == str(saved["global_step"])
        preview = {key: text for key, text in earlier.preview.items() if is_same or "after" not in key}
        preview.pop("closing", None)
        return replace(record, validated_from=earlier.validated_from, baseline=earlier.baseline, preview=preview)

    def _link_checkpoints(self, checkpoint: Path) -> None:
        folder, origin = self._folder, RunFolder.of_checkpoint(checkpoint)
        best = read_checkpoint(checkpoint)["ltune"]["best_step"]
        if folder.last.exists() and not folder.last.samefile(checkpoint):  # the run goes on from here, not from there
            link(checkpoint, folder.last)
        if best is not None and origin.checkpoint(best).exists() and not folder.checkpoint(best).exists():
            link(origin.checkpoint(best), folder.checkpoint(best))
