"""`data.val_score` of a retriever: each validation also searches with the validation queries, and logs how well."""

import logging
from functools import cached_property
from statistics import fmean
from typing import Any

from lightning import Callback, Trainer
from torch import Tensor
from torch.nn.functional import normalize

from ltune.data.reading.rows import counted
from ltune.data.retrieval.frames import EmbeddingEncoder, TextKind
from ltune.datamodule import DataModule
from ltune.errors import require
from ltune.evaluation.eval_rows import sample_of
from ltune.evaluation.retrieval.collection import Collection
from ltune.evaluation.retrieval.search import by_embeddings
from ltune.evaluation.retrieval.vectors import CHUNK
from ltune.model.device import without_lightning_casts
from ltune.scores.retrieval import HEADLINE, MEANS, ranking_scores

log = logging.getLogger(__name__)

_OTHER_PASSAGES = 1000


class RetrievalScore(Callback):
    def __init__(self, data: DataModule) -> None:
        self._data, self._options, choice = data, data.config.data, data.config.data.val_score or "auto"
        self._score = HEADLINE if choice == "auto" else choice
        known = (*MEANS, "hit_at_1")
        require(self._score in known, f"data.val_score: a retriever has {', '.join(known)}.", "data.val_score")
        self.name = f"val/{self._score}"

    @cached_property
    def _collection(self) -> Collection:
        data, others = self._data, self._options.val_score_passages
        assert data.val_set
        whole = Collection.of(sample_of(data.val_set, self._options.val_score_examples, data.config))
        return whole.narrowed(_OTHER_PASSAGES if others is None else others, data.config.data_seed)

    @property
    def scored_on(self) -> list[Any]:
        return [self._collection.digest, *(question.text for question in self._collection.questions)]

    def check(self, trainer: Trainer) -> None:
        queries, passages = len(self._collection.questions), counted(len(self._collection.ids), "passage")
        log.info(f"Task score  {self.name}, from searching {passages} with {queries:,} of the validation queries")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking and trainer.num_sanity_val_batches != trainer.num_val_batches:
            return  # the scores of a few batches are not kept
        encoder, runner, questions = self._data.encoder, pl_module.runner(False), self._collection.questions
        assert isinstance(encoder, EmbeddingEncoder)

        def embed(texts: list[str], kind: TextKind) -> list[Tensor]:
            chunks = (texts[start : start + CHUNK] for start in range(0, len(texts), CHUNK))
            return [normalize(runner.embed([encoder.embedded(text, kind) for text in chunk])) for chunk in chunks]

        with without_lightning_casts(pl_module.device):
            pairs = zip(by_embeddings(self._collection, embed), questions, strict=True)
        score = fmean(ranking_scores(ranking, question.grades)[self._score] for ranking, question in pairs)
        pl_module.log(self.name, score, prog_bar=True, sync_dist=True, reduce_fx="max")  # every rank has the same
