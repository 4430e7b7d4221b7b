"""A judge by its name: an OpenAI-compatible endpoint, or a run, a model or an adapter that answers here."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch

from ltune.data.shapes.records import Conversation
from ltune.endpoint import Client, Endpoint, is_endpoint
from ltune.engine.coroutines import Request
from ltune.engine.generate import generate
from ltune.engine.replies import Replies
from ltune.engine.sampling import Sampling
from ltune.errors import UserError, require
from ltune.evaluation.prompts import prompt_ids
from ltune.loading.data import load_encoder
from ltune.loading.networks import load_fast
from ltune.loading.pretrained import open_model
from ltune.model.network import Network
from ltune.run.run import Run
from ltune.scores.judge import MAX_TOKENS, Ask, Chat, Judge


def _asking(run: Run) -> Ask:
    replies = Replies(load_encoder(run))

    @cache
    def network() -> Network:
        # Lightning validates in inference mode, and the start-up check needs gradients.
        with torch.inference_mode(False):
            return load_fast(run)

    def ask(chats: list[Chat]) -> list[str | None]:
        requests = [Request(prompt_ids(run, Conversation(chat)), Sampling(MAX_TOKENS)) for chat in chats]
        answers, decode = dict(generate(network(), requests)), replies.encoder.tokenizer.decode
        return [
            replies.reply(request.prompt, decode(answers[n].ids), None).text if answers[n].stopped else None
            for n, request in enumerate(requests)
        ]

    return ask


def open_judge(named: str | Mapping[str, Any], rubric: str, key: str) -> Judge:
    """`key` is the flag or config key that named it. Its weights load when it is first asked."""
    if is_endpoint(named):
        return Judge(partial(Client(Endpoint.parse(named, key), key).ask, max_tokens=MAX_TOKENS), rubric)
    try:
        run = open_model(str(named))
    except UserError as error:
        raise UserError(f"{key}: {error}", key) from None
    require(run.record.is_chat, f"{key}: {named} has no chat template, so it cannot follow a rubric.", key)
    return Judge(_asking(run), rubric)
