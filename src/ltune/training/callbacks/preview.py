"""Before and after: the validation scores, and held-out prompts answered."""

import logging
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from ltune.datamodule import DataModule
from ltune.engine.coroutines import Request
from ltune.engine.generate import generate
from ltune.engine.replies import Replies
from ltune.engine.sampling import Sampling
from ltune.errors import UserError, first_line
from ltune.evaluation.prompts import EvalRow, eval_rows
from ltune.run.folder import RunFolder
from ltune.training.callbacks.metrics import Stopwatch, validation_scores

log = logging.getLogger(__name__)

_MAX_TOKENS = 64
_SCORED_ROWS = 64


class Preview(Callback):
    def __init__(self, data: DataModule, folder: RunFolder, stopwatch: Stopwatch) -> None:
        self._data, self._folder, self._stopwatch = data, folder, stopwatch

    @cached_property
    def _rows(self) -> list[EvalRow]:
        """Where the answers are labels, enough rows for a score. Other answers take too long for more than one."""
        corpus, count = self._data.val_set, _SCORED_ROWS if self._folder.read_record().labels else 1
        if corpus and len(corpus) > count > 1:  # a file may be sorted by label
            corpus = corpus.keep(np.random.default_rng(0).permutation(len(corpus)) < count, "not scored")
        return list(islice(eval_rows(corpus, self._data.encoder), count)) if corpus else []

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
        if not trainer.is_global_zero or isinstance(module.network, FSDPModule) or not self._rows:
            return
        rows, decode = self._rows, self._data.encoder.tokenizer.decode
        longest = max(len(row.answer) for row in rows)
        sampling = Sampling(min(2 * longest + 16, _MAX_TOKENS) if len(rows) == 1 else longest + 2)
        try:
            answers = dict(generate(module.network, [Request(row.prompt, sampling) for row in rows]))
        except (UserError, RuntimeError, MemoryError) as error:  # a sample answer is not worth a run
            log.warning(f"There is no sample answer: {first_line(error)}")
            return
        texts = [decode(answers[n].ids) + ("" if answers[n].stopped else " [...]") for n in range(len(rows))]
        preview = {"prompt": rows[0].text, "expected": decode(rows[0].answer), when: texts[0]}
        preview[f"{when}_step"] = str(trainer.global_step)
        if len(rows) > 1:
            replies = Replies(self._data.encoder)
            right = 0
            for row, text in zip(rows, texts, strict=True):
                answer, reference = (replies.reply(row.prompt, t, row.conversation) for t in (text, decode(row.answer)))
                right += answer.text == reference.text
            preview |= {"asked": str(len(rows)), f"{when}_right": str(right)}
        self._folder.update_record(preview=self._folder.read_record().preview | preview)
