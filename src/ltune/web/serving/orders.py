"""One answer that is wanted: how its tokens are drawn on the worker's thread, and how they reach the event loop."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple

import torch

from ltune.inference.engine.programs import Program, Read
from ltune.inference.engine.sampling import Sampling, chooser
from ltune.web.serving.models import Model
from ltune.web.serving.protocol import Refusal, Request


class Token(NamedTuple):
    id: int
    log_prob: float
    """The model's own, before any sampling setting."""
    likeliest: list[tuple[int, float]]


class Order:
    """Made on the event loop. `max_tokens` is cut to what the prompt leaves room for."""

    def __init__(
        self, model: Model, request: Request, prompt: list[int], max_tokens: int | None, top_logprobs: int | None
    ) -> None:
        if (room := model.max_length - len(prompt)) < 1:
            limit = f"{model.name} takes {model.max_length:,} with the answer"
            raise Refusal(400, f"The prompt has {len(prompt):,} tokens, and {limit}.", None, "context_length_exceeded")
        if not all(0 <= token < model.network.vocabulary.size for token in request.logit_bias):
            raise Refusal(400, f"logit_bias: token ids are below {model.network.vocabulary.size}.", "logit_bias")
        self.model, self.request, self.prompt, self.top_logprobs = model, request, prompt, top_logprobs
        narrowing = (request.top_p, request.top_k) if request.temperature else (1.0, 0)  # the likeliest is always left
        count = min(max_tokens or room, room)
        self.sampling = Sampling(count, request.temperature, *narrowing, request.repetition_penalty, request.seed)
        self.is_cancelled = False
        self._loop, self._events = asyncio.get_running_loop(), asyncio.Queue[Token | Refusal | None]()

    def program(self) -> Program[None]:
        request, choose, ids = self.request, chooser(self.sampling), list[int]()
        bias = None
        while len(ids) < self.sampling.max_new_tokens:
            (logits,) = yield Read(self.prompt + ids)
            if bias is None:
                bias = torch.zeros_like(logits)
                bias[list(request.logit_bias)] = logits.new_tensor(list(request.logit_bias.values()))
            token = choose(self.prompt + ids, logits + bias)
            if token in self.model.network.vocabulary.stop_ids:
                break
            bias[token] -= request.frequency_penalty + request.presence_penalty * (token not in ids)
            ids.append(token)
            self.tell(self._described(token, logits))
        self.tell(None)

    def _described(self, token: int, logits: torch.Tensor) -> Token:
        if self.top_logprobs is None:
            return Token(token, 0.0, [])
        log_probs = logits.log_softmax(0).clamp(min=-9999.0)  # JSON has no infinity, and this is OpenAI's floor
        values, indices = log_probs.topk(self.top_logprobs)
        return Token(token, float(log_probs[token]), list(zip(indices.tolist(), values.tolist(), strict=True)))

    def tell(self, event: Token | Refusal | None) -> None:
        """From any thread. None is the end."""
        with suppress(RuntimeError):  # the server has shut down
            self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    def cancel(self) -> None:
        self.is_cancelled = True
        self.tell(None)

    async def tokens(self) -> AsyncIterator[Token]:
        while (event := await self._events.get()) is not None:
            if isinstance(event, Refusal):
                raise event
            yield event
