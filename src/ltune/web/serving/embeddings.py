"""`/v1/embeddings`: a request's texts, embedded a micro-batch in each of the worker's turns."""

import base64
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from ltune.data.retrieval.frames import EmbeddingEncoder, TextKind
from ltune.errors import UserError
from ltune.evaluation.retrieval.embed import unit_vectors, width_of
from ltune.loading.data import load_encoder
from ltune.model import batches
from ltune.objectives.reference import key_of
from ltune.web.serving.models import Model
from ltune.web.serving.protocol import EmbeddingsBody, Refusal


class Embedding:
    def __init__(self, model: Model, body: EmbeddingsBody) -> None:
        """It tokenizes, which is slow."""
        if not isinstance(encoder := load_encoder(model.run), EmbeddingEncoder):
            raise Refusal(400, f"{model.name} was not trained to give embeddings.", "model")
        try:
            self._width = width_of(model.run, body.dimensions)
        except UserError as error:
            raise Refusal(400, str(error), "dimensions") from None
        kind: TextKind = "query" if body.input_type == "query" else "passage"
        self.model, self._body, self._found = model, body, dict[bytes, Tensor]()
        self._sequences = [encoder.embedded(text, kind) for text in body.texts]
        distinct = {key_of(sequence): (sequence,) for sequence in self._sequences}
        # The engine has the model without its flat rows, so these are padded.
        budget, limit = model.network.scoring_budget(), model.batch_length_limit
        self._waiting = batches.split(list(distinct.values()), budget, False, False, max_batchable_length=limit)
        self.outcome = Future[dict[str, Any] | Refusal]()

    def end(self, outcome: dict[str, Any] | Refusal) -> None:
        """The first one counts, from whichever thread."""
        with suppress(InvalidStateError):
            self.outcome.set_result(outcome)

    def cancel(self) -> None:
        self.end(Refusal(499, "The client has gone."))

    @torch.no_grad()
    def step(self) -> None:
        batch = self._waiting.pop()
        self._found |= zip(map(key_of, batch), self.model.network.embed(batch).cpu(), strict=True)
        if not self._waiting:
            self.end(self._response())

    def _response(self) -> dict[str, Any]:
        vectors = unit_vectors(torch.stack([self._found[key_of(s)] for s in self._sequences]), self._width).numpy()
        is_packed, tokens = self._body.encoding_format == "base64", sum(len(s.ids) for s in self._sequences)
        values = (
            base64.b64encode(row.astype("<f4").tobytes()).decode() if is_packed else row.tolist() for row in vectors
        )
        data = [{"object": "embedding", "index": index, "embedding": value} for index, value in enumerate(values)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": self.model.name, "usage": usage}
