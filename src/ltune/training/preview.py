"""Before and after: the validation scores, and held-out prompts answered."""

import logging
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from ltune.data.datamodule import DataModule
from ltune.errors import UserError, first_line
from ltune.inference.generate import Sampling, generate
from ltune.inference.prompts import Question, questions
from ltune.run.folder import RunFolder
from ltune.training.metrics import Stopwatch, validation_scores

log = logging.getLogger(__name__)

_MAX_TOKENS = 64
_SCORED_ROWS = 64


class Preview(Callback):
    def __init__(self, data: DataModule, folder: RunFolder, stopwatch: Stopwatch) -> None:
        self._data, self._folder, self._stopwatch = data, folder, stopwatch

    @cached_property
    def _questions(self) -> list[Question]:
        """Where the answers are labels, enough rows for a score. Other answers take too long for more than one."""
        corpus, count = self._data.val_set, _SCORED_ROWS if self._folder.read_record().labels else 1
        if corpus and len(corpus) > count > 1:  # a file may be sorted by label
            corpus = corpus.keep(np.random.default_rng(0).permutation(len(corpus)) < count, "not asked")
        return list(islice(questions(corpus, self._data.encoder), count)) if corpus else []

    def on_sanity_check_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero and trainer.num_sanity_val_batches == trainer.num_val_batches:
            record = self._folder.read_record()
            record.baseline = validation_scores(trainer)
            self._folder.write_record(record)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.global_step == 0:
            self._stopwatch.pause()
            self._answer(trainer, pl_module, "before")
            self._stopwatch.resume()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._answer(trainer, pl_module, "after")

    def _answer(self, trainer: Trainer, module: Any, when: str) -> None:
        # A sharded model cannot run on one rank alone.
        if not trainer.is_global_zero or isinstance(module.network, FSDPModule) or not self._questions:
            return
        asked, decode = self._questions, self._data.encoder.tokenizer.decode
        longest = max(len(question.answer) for question in asked)
        sampling = Sampling(min(2 * longest + 16, _MAX_TOKENS) if len(asked) == 1 else longest + 2)
        try:
            answers = dict(generate(module.network, [question.prompt for question in asked], sampling))
        except (UserError, RuntimeError, MemoryError) as error:  # a sample answer is not worth a run
            log.warning(f"There is no sample answer: {first_line(error)}")
            return
        texts = [decode(answers[n].ids) + ("" if answers[n].stopped else " [...]") for n in range(len(asked))]
        record = self._folder.read_record()
        record.preview |= {"prompt": asked[0].text, "expected": decode(asked[0].answer), when: texts[0]}
        record.preview[f"{when}_step"] = str(trainer.global_step)
        if len(asked) > 1:
            right = sum(text.strip() == decode(q.answer).strip() for text, q in zip(texts, asked, strict=True))
            record.preview |= {"asked": str(len(asked)), f"{when}_right": str(right)}
        self._folder.write_record(record)
