"""`data.val_score`: each validation also answers the validation rows, and logs how well.

Greedy answers draw no random numbers and leave no state, so the training is the same with and without them.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from lightning import Callback, Trainer

from ltune.config.parts import is_path
from ltune.data.datamodule import DataModule
from ltune.data.reading.rows import counted
from ltune.data.summary import summarize
from ltune.display import progress_bar
from ltune.errors import UserError, did_you_mean, require
from ltune.inference.engine.sampling import Sampling
from ltune.inference.exam import Exam
from ltune.inference.metric import Metric
from ltune.inference.outcomes import Labels, Outcome, Problem, solve
from ltune.inference.prompts import Question, questions, room_for
from ltune.model.network import Network
from ltune.training.fsdp import Fsdp

log = logging.getLogger(__name__)

_KEY = "data.val_score"
_SAY_WHAT_IS_RIGHT = ("calls_right", "json_equal", "final_number", "exact_match")
"""For `auto`: the first of these that the references give rise to."""
_TOGETHER = 128
"""The most rows that are answered at once, if memory allows."""


@contextmanager
def _under_its_key() -> Iterator[None]:
    """The exam knows the user's function by the flag of `evaluate`."""
    try:
        yield
    except UserError as error:
        raise UserError(str(error).replace("--metric", _KEY)) from error


class TaskScore(Callback):
    def __init__(self, data: DataModule) -> None:
        assert data.config.data.val_score
        self._data, self._options, self._choice = data, data.config.data, data.config.data.val_score

    @cached_property
    def asked(self) -> list[Question]:
        data = self._data
        assert data.val_set
        corpus = data.val_set.cap(self._options.val_score_examples, "val_score_examples", data.config)
        asked = list(questions(corpus, data.encoder))
        require(asked, f"{_KEY} scores answers, and the validation rows have no prompts to answer. Remove it.")
        return asked

    @cached_property
    def _exam(self) -> Exam:
        data, no_parent = self._data, np.empty(0, np.uint64)
        labels = {} if self._options.streaming else summarize(data, self._options.global_batch_size, no_parent).labels
        own = [Metric(self._choice)] if is_path(self._choice) else []
        return Exam(self.asked, data.encoder, [label.strip() for label in labels], own)

    @cached_property
    def name(self) -> str:
        """As it is logged. Which scores these rows can have shows when the references themselves sit the exam."""
        with _under_its_key():
            exam, choice = self._exam, self._choice
        if is_path(choice):
            return f"val/{choice.rpartition('.')[2]}"
        label = next(iter(exam.label_spans()), None)
        scores = exam.sit("tuned", lambda asked: [Outcome(ids=q.answer, stopped=True, label=label) for q in asked])
        names = [name for name, value in scores.items() if isinstance(value, float)]
        require(
            choice in ("auto", *names),
            f"{_KEY}: these rows have no score {choice}.{did_you_mean(choice, names)} They have: {', '.join(names)}. "
            "Your own function goes by its dotted path, such as mine.score.",
        )
        return f"val/{next(name for name in (choice, *_SAY_WHAT_IS_RIGHT) if name in names)}"

    @cached_property
    def _labels(self) -> Labels:
        """Ranking them takes further passes, so only the score that needs it pays for it."""
        return self._exam.label_spans() if self._choice == "likeliest_label" else {}

    def check(self, trainer: Trainer) -> None:
        require(
            not isinstance(trainer.strategy, Fsdp),
            f"{_KEY}: a model that trainer.strategy: fsdp has sharded cannot generate. Use ddp, or remove "
            f"{_KEY} and score the run with `ltune evaluate`.",
        )
        log.info(f"Task score  {self.name}, from the answers to {counted(len(self.asked), 'validation row')}")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_batches != trainer.num_val_batches:
            return  # the scores of a few batches are not kept
        with _under_its_key():
            scores = self._exam.sit("tuned", partial(self._answer, trainer, pl_module.network))
        score = scores[self.name.removeprefix("val/")]
        pl_module.log(self.name, score, prog_bar=True, sync_dist=True, reduce_fx="max")  # every rank has the same

    def _answer(self, trainer: Trainer, network: Network, asked: list[Question]) -> list[Outcome]:
        """Each rank answers its share, and gets all the answers."""
        sampling, ranks = Sampling(self._options.val_score_tokens or room_for(asked)), trainer.world_size
        problems = [Problem(q.example, q.prompt, self._labels) for q in asked[trainer.global_rank :: ranks]]
        stream = solve(network, problems, sampling, _TOGETHER, self._options.micro_batch_size)
        is_shown = trainer.is_global_zero and trainer.progress_bar_callback
        bar = progress_bar(
            "Answering", len(problems), "row", iterable=stream, leave=False, delay=2, disable=not is_shown
        )
        shares = [dict(iter(bar))] * ranks
        if ranks > 1:
            torch.distributed.all_gather_object(shares, shares[0])
        return [shares[index % ranks][index // ranks] for index in range(len(asked))]
