"""A retriever's loss: among all the passages of an update, each query is to rank its own positive first."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ltune.config.parts import check
from ltune.data.retrieval.encode import QueryEncoder, known_positives, passage_key
from ltune.data.tokens.encode import Encoder
from ltune.hub import load_architecture
from ltune.model.device import to_device
from ltune.model.planning.dimensions import Dimensions
from ltune.objectives.objective import BatchObjective, Models, Update
from ltune.types import Example, Score, Sequence


class Contrastive(BatchObjective):
    """docs/retrieval.md has the arguments. The last four shape the tokens, so the encoder reads them."""

    weights: Mapping[str, float] = {"contrastive": 1.0, "ranked_first": 0.0}
    rows = QueryEncoder
    scores: Mapping[str, Score] = {"ranked_first": Score("Positive is first in its batch", "max", True)}

    def __init__(
        self,
        temperature: float = 0.02,
        negatives: int = 7,
        dimensions: list[int] | None = None,
        pooling: Literal["auto", "last_token", "llama2vec"] = "auto",
        instruction: str | None = None,
        suffix: str | None = None,
        query_cutoff_len: int | None = None,
    ) -> None:
        check("objective.temperature", 0 < temperature < math.inf, f"must be above 0, not {temperature}.")
        check("objective.negatives", negatives >= 0, f"must be 0 or more, not {negatives}.")
        check("objective.dimensions", min(dimensions or [1]) > 0, "must all be above 0.")
        check("objective.query_cutoff_len", query_cutoff_len is None or query_cutoff_len > 0, "must be above 0.")
        check("objective.suffix", suffix != "", "is empty, so no token would be left to pool. Remove it.")
        self.temperature, self.negatives, self.dimensions = temperature, negatives, dimensions or []

    def check(self, examples: list[Example], encoder: Encoder) -> None:
        width = Dimensions.of(load_architecture(encoder.config.model)).hidden
        check("objective.dimensions", max(self.dimensions, default=0) <= width, f"cannot exceed the model's {width}.")

    def check_step_size(self, examples: list[Example], step_size: int) -> None:
        has_negatives = self.negatives and any(not s.imitated for example in examples for s in example)
        check("data.global_batch_size", step_size > 1 or has_negatives, "is 1, so no query has a negative. Raise it.")

    def prepare(self, examples: list[Example], models: Models) -> Update:
        return Update(self.drawn(examples, models.random), dict.fromkeys(self.weights, len(examples)))

    def drawn(self, examples: list[Example], random: np.random.Generator) -> list[Example]:
        """The queries, and then each distinct passage that they have drawn."""
        known, passages, targets = defaultdict[bytes, set[int]](set), dict[int, Sequence](), []
        for example in examples:
            known[example[0].ids.tobytes()] |= known_positives(example)
        for query, *own in examples:
            positives = [passage for passage in own if passage.imitated]
            negatives = [passage for passage in own if passage_key(passage) not in known[query.ids.tobytes()]]
            chosen = [positives[random.integers(len(positives))]]
            chosen += [negatives[n] for n in random.permutation(len(negatives))[: self.negatives]]
            passages |= {passage_key(passage): passage for passage in chosen}
            targets.append(passage_key(chosen[0]))
        places, queries = {key: place for place, key in enumerate(passages)}, []
        for (query, *_), target in zip(examples, targets, strict=True):
            spared = [places[key] for key in known[query.ids.tobytes()] if key in places and key != target]
            extras = {"target": np.array(places[target]), "spared": np.array(spared, np.int64)}
            queries.append(query._replace(extras=extras))
        return [(sequence._replace(follows=False),) for sequence in (*queries, *passages.values())]

    def compare(self, embeddings: Tensor, sequences: list[Sequence]) -> dict[str, Tensor]:
        asked = [sequence.extras for sequence in sequences if "target" in sequence.extras]
        is_spared = np.zeros((len(asked), len(sequences) - len(asked)), np.bool_)
        for row, extras in enumerate(asked):
            is_spared[row, extras["spared"]] = True
        spared = to_device(is_spared, embeddings.device)
        targets = to_device(np.stack([extras["target"] for extras in asked]), embeddings.device)

        def logits(width: int) -> Tensor:
            queries, passages = functional.normalize(embeddings[:, :width]).tensor_split([len(asked)])
            return (queries @ passages.T / self.temperature).masked_fill(spared, -torch.inf)

        by_width = [logits(width) for width in sorted({*self.dimensions, embeddings.shape[1]})]
        losses = torch.stack([functional.cross_entropy(own, targets, reduction="sum") for own in by_width])
        return {"contrastive": losses.mean(), "ranked_first": (by_width[-1].argmax(1) == targets).sum().float()}
