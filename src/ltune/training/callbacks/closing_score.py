"""What `fit` ends on: the task's own score, with the weights that it exports, on prompts that it has not seen."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from lightning import Callback, Trainer
from torch.distributed.fsdp import FSDPModule

from ltune.datamodule import DataModule
from ltune.display import progress_bar
from ltune.engine.sampling import Sampling
from ltune.errors import UserError, first_line
from ltune.evaluation.eval_rows import sample_of, unseen_rows
from ltune.evaluation.outcomes import Problem, solve
from ltune.evaluation.prompts import EvalRow, eval_rows, one_for_each_prompt, room_for
from ltune.evaluation.scorer import Answer, Scorer
from ltune.model.network import Network
from ltune.model.weights import gather_weights, restore_weights
from ltune.run.folder import RunFolder
from ltune.run.run import Run
from ltune.training.callbacks.checkpoints import Checkpoints
from ltune.training.checkpoint_io import read_checkpoint

log = logging.getLogger(__name__)

_TRAINED_FOR_EACH = 8
"""Examples trained on, for each prompt that is answered."""
_FEWEST, _MOST = 32, 256
_TOKENS_FOR_EACH_UPDATE, _FREE_TOKENS = 4, 128
"""Each token of the longest answer takes a pass of its own, however few the prompts are."""
_UNSCORED = "`ltune evaluate` scores the answers, which token accuracy does not."


class ClosingScore(Callback):
    def __init__(self, data: DataModule, folder: RunFolder, checkpoints: Checkpoints) -> None:
        self._data, self._folder, self._checkpoints = data, folder, checkpoints

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._checkpoints.on_train_end(trainer, pl_module)  # first, in case the machine does not outlast this
        data, network = self._data, pl_module.network
        if not (trainer.is_global_zero and trainer.limit_val_batches and data.val_set and data.encoder.has_answers):
            return
        step = self._checkpoints.best_step or trainer.global_step
        try:
            found = self._score(network, step, trainer.global_step, pl_module.step_size)
        except (UserError, RuntimeError, MemoryError) as error:  # it is not worth a run
            log.warning(f"There is no closing score: {first_line(error)} {_UNSCORED}")
            return
        self._folder.update_record(preview=self._folder.read_record().preview | {"closing": found})

    def _score(self, network: Network, step: int, updates: int, step_size: int) -> dict[str, Any]:
        data, run = self._data, Run(self._folder.path, written=self._data.config)
        unseen, described = unseen_rows(run, data, None)
        count = int(np.clip(updates * step_size // _TRAINED_FOR_EACH, _FEWEST, _MOST))
        sample = sample_of(unseen, count, replace(data.config, data=replace(data.config.data, shuffle=True)))
        if not (rows := one_for_each_prompt(eval_rows(sample, data.encoder))):
            return {}
        if isinstance(network, FSDPModule):
            log.info(f"A sharded model cannot generate. {_UNSCORED}")
            return {}
        if (room := room_for(rows)) > max(_TOKENS_FOR_EACH_UPDATE * updates, _FREE_TOKENS):
            log.info(f"Answers of up to {room:,} tokens would take too long beside so short a run. {_UNSCORED}")
            return {}
        scorer = Scorer(rows, data.encoder, run.record.labels, [])

        def generate(asked: list[EvalRow]) -> list[Answer]:
            problems = [Problem(row.example, row.prompt) for row in asked]
            stream = solve(network, problems, Sampling(room))
            found = dict(iter(progress_bar("Answering", len(problems), "row", iterable=stream, leave=False, delay=2)))
            return scorer.parsed(asked, [found[number] for number in range(len(asked))])

        with self._weights_of(network, None if step == updates else step):
            scores = scorer.headline_score(generate)
        counts = {"answered": len(rows), "of": len(rows) if sample is unseen else len(np.unique(unseen.prompts))}
        return {"step": step, **counts, "is_trained_on": bool(described["trained_on"]), "scores": scores}

    @contextmanager
    def _weights_of(self, network: Network, step: int | None) -> Iterator[None]:
        """None is the last."""
        if step is None:
            yield
            return
        last = {name: tensor.clone() for name, tensor in gather_weights(network).items()}
        restore_weights(network, read_checkpoint(self._folder.checkpoint(step))["state_dict"])
        try:
            yield
        finally:
            restore_weights(network, last)
