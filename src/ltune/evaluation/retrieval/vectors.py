"""A model's embeddings, stored under its weights. It is loaded only for a text that it has not seen."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ltune.data.retrieval.frames import TextKind
from ltune.display import progress_bar
from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.retrieval.embed import embedding_encoder, embeddings, unit_vectors
from ltune.hub import cache_folder
from ltune.memo import Memo
from ltune.objectives.reference import key_of

CHUNK = 2048


@dataclass(frozen=True)
class StoredVectors:
    model: EvaluatedModel
    dimensions: int | None = None

    def __call__(self, texts: list[str], kind: TextKind) -> Iterator[Tensor]:
        """Each micro-batch is saved as it is done, so that an interruption loses no other."""
        model, run = self.model, self.model.run
        store = Memo(cache_folder(run.config) / f"embeddings-{model.identity}.sqlite", "vectors", "embeddings")
        encoder, title = embedding_encoder(run), f"Embedding with the {model.title} model"
        with progress_bar(title, len(texts), kind, leave=False, delay=2) as bar:
            for start in range(0, len(texts), CHUNK):
                sequences = [encoder.embedded(text, kind) for text in texts[start : start + CHUNK]]
                keys = list(map(key_of, sequences))
                found = dict(zip(keys, store.recall(keys), strict=True))
                missing = {key: sequence for key, sequence in zip(keys, sequences, strict=True) if not found[key]}
                bar.update(len(keys) - len(missing))
                for part in embeddings(model.network, [*missing.values()], model.batch_size) if missing else ():
                    store.remember(new := {key: own.numpy().tobytes() for key, own in part.items()})
                    found |= new
                    bar.update(len(new))
                rows = np.stack([np.frombuffer(found[key], np.float32) for key in keys])
                yield unit_vectors(torch.from_numpy(rows), self.dimensions)
