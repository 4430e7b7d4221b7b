"""Before and after: the validation scores, and one held-out prompt answered."""

import logging
from functools import cached_property
from typing import Any

from lightning import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from ltune.data.module import DataModule
from ltune.errors import UserError
from ltune.run.folder import RunFolder
from ltune.run.metrics import validation_scores
from ltune.ship.generate import Sampling, complete
from ltune.ship.questions import Question, questions

log = logging.getLogger(__name__)

_MAX_TOKENS = 64


class Preview(Callback):
    def __init__(self, data: DataModule, folder: RunFolder) -> None:
        self._data, self._folder = data, folder

    @cached_property
    def _question(self) -> Question | None:
        corpus = self._data.val_set
        return next(questions(corpus, self._data.encoder), None) if corpus else None

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and trainer.num_sanity_val_batches == trainer.num_val_batches:
            record = self._folder.read_record()
            record.baseline = validation_scores(trainer)
            self._folder.write_record(record)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step == 0:
            self._answer(trainer, pl_module, "before")

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._answer(trainer, pl_module, "after")

    def _answer(self, trainer: Trainer, module: Any, when: str) -> None:
        # A sharded model cannot run on one rank alone.
        if not trainer.is_global_zero or isinstance(module.network, FSDPModule) or not self._question:
            return
        question, decode = self._question, self._data.encoder.tokenizer.decode
        sampling = Sampling(min(2 * len(question.answer) + 16, _MAX_TOKENS))
        try:
            completion = complete(module.network, question.prompt, sampling)
        except UserError as error:  # a sample answer is not worth a run
            log.warning(f"There is no sample answer: {error}")
            return
        record = self._folder.read_record()
        record.preview |= {
            "prompt": question.text,
            "expected": decode(question.answer),
            f"{when}_step": str(trainer.global_step),
        }
        record.preview[when] = decode(completion.ids) + ("" if completion.stopped else " [...]")
        self._folder.write_record(record)
