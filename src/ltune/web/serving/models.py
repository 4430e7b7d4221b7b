"""The runs that are served, each under its id, and the prompts that they were trained to get."""

import logging
import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.messages import read_conversation
from ltune.data.shapes.records import Conversation
from ltune.errors import UserError, require
from ltune.inference.engine.engine import shared_start
from ltune.inference.generate import positions_of
from ltune.inference.prompts import prompt_ids
from ltune.inference.replies import Replies
from ltune.model.loading.sharing import SharedBases
from ltune.model.network import Network
from ltune.model.speed.dense import Kept
from ltune.run.loader import Run
from ltune.web.serving.protocol import ChatRequest, Refusal

log = logging.getLogger(__name__)

BASE = "base"


@dataclass(eq=False)
class Model:
    name: str
    run: Run
    network: Network = field(repr=False)
    max_length: int
    """Of a prompt and its answer together."""

    @cached_property
    def replies(self) -> Replies:
        return Replies(self.run.encoder)

    def start(self) -> list[int]:
        """What its prompts begin with, unless they bring their own system prompt."""
        chats = [Conversation([{"role": "user", "content": text}]) for text in "ab"]
        try:
            return shared_start([prompt_ids(self.run, chat) for chat in chats])
        except UserError:  # the template needs more than a message
            return []

    def chat_prompt(self, request: ChatRequest) -> tuple[list[int], Conversation]:
        try:
            chat = read_conversation(request.messages, request.tools if request.tool_choice == "auto" else None)
            chat = chat._replace(variables=request.chat_template_kwargs or None)
            require(
                self.run.record.is_chat or (len(chat.messages) == 1 and not chat.variables),
                "This run was trained on plain text, so it continues a single message. Use /v1/completions.",
            )
            prompt = prompt_ids(self.run, chat)
        except (BadRow, UserError) as fault:
            raise Refusal(400, f"{str(fault).rstrip('.')}.", "messages") from None
        if chat.tools and not self.replies.reads_calls:
            problem = "This run's template does not write calls as JSON, so they cannot be parsed. Remove the tools."
            raise Refusal(400, problem, "tools", "unsupported_parameter")
        return prompt, chat


def open_runs(paths: list[str]) -> dict[str, Run]:
    """By their ids. It loads no weights."""
    runs, bases = dict[str, Run](), SharedBases()
    for path in paths:
        run = Run(path, bases=bases)
        name = Path(os.path.normpath(Path.cwd() / path)).name  # a link keeps its own name
        require(
            name not in (BASE, *runs),
            f"{path} would be served as {name}, and that id is taken. Rename the folder, or link to it by another.",
        )
        _ = run.encoder, run.checkpoint  # each says what the folder lacks
        runs[name] = run
    return runs


def load_models(runs: dict[str, Run], max_length: int) -> dict[str, Model]:
    """`base` is the first run before training, with that run's prompt."""
    (first_name, first), kept = next(iter(runs.items())), Kept()
    if len(runs) > 1:
        log.info(f"{BASE} is the model that {first_name} started from, with that run's template and system prompt.")
    models = {}
    for name, run in (runs | {BASE: first}).items():
        network = run.load_fast(tuned=name != BASE)
        models[name] = Model(name, run, network, min(max_length, positions_of(network)))
    for model in models.values():  # last, so that dense copies take no room that a model needs
        model.network.keep_dense(kept)
    return models
