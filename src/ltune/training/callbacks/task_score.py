"""`data.val_score`: each validation also answers the validation rows, and logs how well.

Greedy answers draw no random numbers and leave no state, so the training is the same with and without them.
"""

import logging
import math
from functools import cached_property, partial
from typing import Any

import torch
from lightning import Callback, Trainer

from ltune.config.parts import is_path
from ltune.data.reading.rows import counted
from ltune.datamodule import DataModule
from ltune.display import progress_bar
from ltune.engine.sampling import Sampling
from ltune.errors import did_you_mean, require
from ltune.evaluation.eval_rows import sample_of
from ltune.evaluation.outcomes import Labels, Outcome, Problem, solve
from ltune.evaluation.prompts import EvalRow, eval_rows, one_for_each_prompt, room_for
from ltune.evaluation.scorer import Answer, Scorer
from ltune.model.network import Network
from ltune.reports.summary import summarize
from ltune.run.parent import NO_PROMPTS
from ltune.scores.custom import Metric
from ltune.training.distributed.fsdp import Fsdp

log = logging.getLogger(__name__)

_KEY = "data.val_score"
_AUTO_SCORES = ("calls_right", "json_equal", "final_number", "exact_match")
"""For `auto`: the first of these that the references give rise to."""
_BATCH_SIZE = 128
"""The most rows that are answered at once, if memory allows."""


class TaskScore(Callback):
    def __init__(self, data: DataModule) -> None:
        assert data.config.data.val_score
        self._data, self._options, self._choice = data, data.config.data, data.config.data.val_score

    @cached_property
    def rows(self) -> list[EvalRow]:
        data = self._data
        assert data.val_set
        corpus = sample_of(data.val_set, self._options.val_score_examples, data.config)
        rows = one_for_each_prompt(eval_rows(corpus, data.encoder))
        require(rows, f"{_KEY} scores answers, and the validation rows have no prompts to answer. Remove it.")
        return rows

    @property
    def scored_on(self) -> list[Any]:
        return [(row.source, row.line) for row in self.rows]

    @cached_property
    def _scorer(self) -> Scorer:
        data = self._data
        labels = {} if self._options.streaming else summarize(data, self._options.global_batch_size, NO_PROMPTS).labels
        custom = [Metric(self._choice, _KEY)] if is_path(self._choice) else []
        return Scorer(self.rows, data.encoder, [label.strip() for label in labels], custom)

    @cached_property
    def name(self) -> str:
        """As it is logged. Which scores these rows can have shows when the references themselves are scored."""
        scorer, choice = self._scorer, self._choice
        label = next(iter(scorer.label_spans()), None)
        scores = scorer.score(
            "tuned", lambda rows: scorer.parsed(rows, [Outcome(ids=r.answer, stopped=True, label=label) for r in rows])
        )
        names = [name for name, value in scores.items() if isinstance(value, float)]
        if is_path(choice):  # of several numbers, the first is followed
            own = choice.rpartition(".")[2]
            return f"val/{next((name for name in names if name.startswith(f'{own}.')), own)}"
        require(
            choice in ("auto", *names),
            f"{_KEY}: these rows have no score {choice}.{did_you_mean(choice, names)} They have: {', '.join(names)}. "
            "Your own function goes by its dotted path, such as mine.score.",
        )
        return f"val/{next(name for name in (choice, *_AUTO_SCORES) if name in names)}"

    @cached_property
    def _labels(self) -> Labels:
        """Ranking them takes further passes, so only the score that needs it pays for it."""
        return self._scorer.label_spans() if self._choice == "likeliest_label" else {}

    def check(self, trainer: Trainer) -> None:
        require(
            not isinstance(trainer.strategy, Fsdp),
            f"{_KEY}: a model that trainer.strategy: fsdp has sharded cannot generate. Use ddp, or remove "
            f"{_KEY} and score the run with `ltune evaluate`.",
        )
        log.info(f"Task score  {self.name}, from the answers to {counted(len(self.rows), 'validation row')}")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_batches != trainer.num_val_batches:
            return  # the scores of a few batches are not kept
        scores = self._scorer.score("tuned", partial(self._answer, trainer, pl_module.network))
        score = scores.get(self.name.removeprefix("val/"), math.nan)  # a metric may score no answer
        pl_module.log(self.name, score, prog_bar=True, sync_dist=True, reduce_fx="max")  # every rank has the same

    def _answer(self, trainer: Trainer, network: Network, rows: list[EvalRow]) -> list[Answer]:
        """Each rank answers its part, and gets all the answers."""
        sampling, ranks = Sampling(self._options.val_score_tokens or room_for(rows)), trainer.world_size
        problems = [Problem(row.example, row.prompt, self._labels) for row in rows[trainer.global_rank :: ranks]]
        stream = solve(network, problems, sampling, _BATCH_SIZE, self._options.micro_batch_size)
        hidden = not (trainer.is_global_zero and trainer.progress_bar_callback)
        bar = progress_bar("Answering", len(problems), "row", iterable=stream, leave=False, delay=2, disable=hidden)
        per_rank = [dict(iter(bar))] * ranks
        if ranks > 1:
            torch.distributed.all_gather_object(per_rank, per_rank[0])
        return self._scorer.parsed(rows, [per_rank[index % ranks][index // ranks] for index in range(len(rows))])
