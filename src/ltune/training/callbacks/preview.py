"""Before and after: the validation scores, and a held-out prompt answered."""

import logging
from functools import cached_property
from typing import Any

from lightning import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from ltune.datamodule import DataModule
from ltune.engine.coroutines import Request
from ltune.engine.generate import generate
from ltune.engine.sampling import Sampling
from ltune.errors import UserError, first_line
from ltune.evaluation.prompts import EvalRow, eval_rows
from ltune.run.folder import RunFolder
from ltune.training.callbacks.metrics import Stopwatch, validation_scores

log = logging.getLogger(__name__)

_MAX_TOKENS = 64


class Preview(Callback):
    def __init__(self, data: DataModule, folder: RunFolder, stopwatch: Stopwatch) -> None:
        self._data, self._folder, self._stopwatch = data, folder, stopwatch

    @cached_property
    def _row(self) -> EvalRow | None:
        return next(eval_rows(self._data.val_set, self._data.encoder), None) if self._data.val_set else None

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and trainer.num_sanity_val_batches == trainer.num_val_batches:
            self._folder.update_record(baseline=validation_scores(trainer))

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step == 0:
            self._stopwatch.pause()
            self._answer(trainer, pl_module, "before")
            self._stopwatch.resume()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._answer(trainer, pl_module, "after")

    def _answer(self, trainer: Trainer, module: Any, when: str) -> None:
        # A sharded model cannot run on one rank alone.
        if not trainer.is_global_zero or isinstance(module.network, FSDPModule) or not (row := self._row):
            return
        decode, sampling = self._data.encoder.tokenizer.decode, Sampling(min(2 * len(row.answer) + 16, _MAX_TOKENS))
        try:
            ((_, answer),) = generate(module.network, [Request(row.prompt, sampling)])
        except (UserError, RuntimeError, MemoryError) as error:  # a sample answer is not worth a run
            log.warning(f"There is no sample answer: {first_line(error)}")
            return
        text = decode(answer.ids) + ("" if answer.stopped else " [...]")
        preview = {"prompt": row.text, "expected": decode(row.answer), when: text}
        preview[f"{when}_step"] = str(trainer.global_step)
        self._folder.update_record(preview=self._folder.read_record().preview | preview)
