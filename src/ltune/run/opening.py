"""The start of a run: telling what will be trained, and writing the folder's first files."""

import logging
from pathlib import Path
from typing import Any

from lightning import Callback, Trainer

from ltune.config.files import dump_yaml
from ltune.data.module import DataModule
from ltune.data.summary import spans, summarize
from ltune.model.prequantized import effective_quantization
from ltune.run.atomic import link, replacing, write_text
from ltune.run.folder import Record, RunFolder

log = logging.getLogger(__name__)


def describe_data(record: Record, data: DataModule, trainer: Trainer, accumulate_grad_batches: int) -> None:
    """Print the summary, and keep it in the record, with what the report and the exports need."""
    options, tokenizer = data.config.data, data.encoder.tokenizer
    if options.streaming:
        shapes = "; ".join(dict.fromkeys(str(reader.shape(0)) for reader in data.readers("train")))
        record.data = [
            f"Shape       {shapes}; template: {tokenizer.template_name}",
            f"Rows        streamed in blocks of {options.shuffle_buffer:,}; dropped rows are reported on the way",
        ]
        warnings, sequence = [], data.first_example[0]
        if data.config.checkpoint.every == "epoch":
            warnings.append("A stream's epoch may outlast the run. Set checkpoint.every to a number of steps.")
    else:
        summary = summarize(data, accumulate_grad_batches)
        record.data, record.labels = summary.lines(), sorted({label.strip() for label in summary.labels})
        warnings, sequence = summary.warnings(trainer.max_steps, trainer.max_epochs), data.train_set[0][0]
    record.sample = [(trained, tokenizer.decode(ids)) for trained, ids in spans(sequence)]
    record.probe = sequence.ids[: max(int(sequence.trained.argmax()), 1)].tolist()
    log.info("\n".join(record.data))
    for warning in warnings:
        log.warning(warning)


class Opening(Callback):
    """Until this runs, a failed start has changed nothing in the folder."""

    def __init__(
        self, folder: RunFolder, record: Record, config: dict[str, Any], checkpoint: Path | None, best_step: int | None
    ) -> None:
        self._folder, self._record, self._config = folder, record, config
        self._origin = RunFolder(checkpoint.resolve().parent.parent) if checkpoint else None
        self._best_step = best_step

    def on_fit_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        network, folder = pl_module.network, self._folder
        trained = sum(parameter.numel() for parameter in network.trainable().values())
        devices = f"{trainer.world_size} x {network.device.type}"
        quantization = effective_quantization(pl_module.config.model)
        base = f" over a base in {quantization.type}" if quantization else ""
        log.info(f"Model       {trained:,} weights train{base}; computing in {self._record.dtype} on {devices}")
        log.info(f"Speed-ups   {pl_module.plan}")
        if self._origin:
            self._inherit(self._origin)
        write_text(folder.config, dump_yaml(self._config))
        with replacing(folder.tokenizer) as partial:
            trainer.datamodule.encoder.tokenizer.library.save_pretrained(partial)  # type: ignore[attr-defined]
        folder.write_record(self._record)

    def _inherit(self, origin: RunFolder) -> None:
        """A resumed run keeps what it measured before its first update, and its best step, in a new folder too."""
        folder, record, best = self._folder, self._record, self._best_step
        records = (home.read_record() for home in (folder, origin) if home.record.exists())
        if earlier := next((found for found in records if found.id == record.id), None):
            record.baseline, record.preview = earlier.baseline, earlier.preview
        if best is not None and origin.checkpoint(best).exists() and not folder.checkpoint(best).exists():
            link(origin.checkpoint(best), folder.checkpoint(best))
