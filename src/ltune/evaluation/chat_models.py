"""Models that are asked in messages rather than in the run's tokens: here, or behind an endpoint."""

import json
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

import xxhash

from ltune.data.reading.rows import BadRow, counted
from ltune.data.shapes.images import as_parts, asking, pictures_in
from ltune.data.shapes.records import Conversation, Message
from ltune.data.tokens.encode import Encoder
from ltune.display import progress_bar
from ltune.endpoint import Answer as ServedAnswer
from ltune.endpoint import Client, Endpoint, is_endpoint
from ltune.engine.grammars import Schema
from ltune.engine.replies import Replies, Reply
from ltune.engine.tool_calls import Call
from ltune.errors import UserError, require
from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.outcomes import Problem
from ltune.evaluation.prompting import without_system
from ltune.evaluation.prompts import Constraint
from ltune.evaluation.scorer import Answer
from ltune.hub import cache_folder
from ltune.loading.data import load_encoder
from ltune.loading.pretrained import open_model
from ltune.memo import Memo
from ltune.reports.snippet import public_name
from ltune.run.run import Run

log = logging.getLogger(__name__)

Versions = Iterable[Conversation]
"""Ways to ask one question, the best first."""
_SPEAKERS = {"user": "Input", "assistant": "Answer", "tool": "Result"}
_NEXT_INPUT = f"\n\n{_SPEAKERS['user']}:"
_NO_ANSWER = Answer(Reply("", "", []), False)


def _layouts(chat: Conversation) -> Iterator[list[Message]]:
    """As it is; for a template without system messages; and for one that takes a single message."""
    system, (first, *rest) = without_system(chat.messages)
    yield chat.messages
    if system and first["role"] == "user":
        yield [first | {"content": f"{system}\n\n{first['content']}"}, *rest]
    if rest:
        turns = (f"{_SPEAKERS.get(m['role'], 'Note')}: {m['content']}" for m in (first, *rest))
        yield [asking("\n\n".join([system, *turns, f"{_SPEAKERS['assistant']}:"]).lstrip(), list(pictures_in(chat)))]


def _prompt(encoder: Encoder, chat: Conversation) -> tuple[list[int], bool]:
    """In the first layout of which the template drops nothing, and whether that is a transcript in one message."""
    parts = (part for message in chat.messages if message["role"] in ("system", "user") for part in as_parts(message))
    told = [part.strip() for part in parts if isinstance(part, str)]
    rendered = []
    for messages in _layouts(chat):
        with suppress(BadRow):
            text, ids = encoder.prompt(chat._replace(messages=messages))
            rendered.append((ids, len(messages) == 1 and len(chat.messages) > 2))
            if all(content in text for content in told):
                return rendered[-1]
    return rendered[0] if rendered else ([], False)


def base_encoder(run: Run) -> Encoder:
    """With the base model's own template, if the run has replaced that by one that the base never saw."""
    written = run.written
    if (
        written.tokenizer.chat_template in (None, "", "processor")
        or written.tokenizer.name_or_path
        or written.model.adapter
    ):
        return load_encoder(run)
    tokenizer = replace(written.tokenizer, chat_template=None, add_tokens=[], pad_token=None)
    with suppress(UserError):  # the stored answers need no base model
        own = Encoder(replace(run.config, tokenizer=tokenizer, data=replace(written.data, remove_stop_words=False)))
        if own.tokenizer.has_own_template:
            return own
    return load_encoder(run)


class LocalModel:
    def __init__(self, model: EvaluatedModel, encoder: Encoder, source: str, schema: Schema | None) -> None:
        self.model, self.name, self.source = model, model.title, source
        self._encoder, self._replies, self._constraint = encoder, Replies(encoder), Constraint(model.run, schema)

    def _fitting(self, versions: Versions, max_tokens: int) -> tuple[int, Conversation, list[int], bool] | None:
        """The first version that leaves room for the answer, with its number. Failing that, the first that fits."""
        limit, tight = self._encoder.max_positions, None
        for number, chat in enumerate(versions):
            ids, is_transcript = _prompt(self._encoder, chat)
            if ids and (not limit or len(ids) + max_tokens <= limit):
                return number, chat, ids, is_transcript
            if ids and limit and len(ids) < limit:
                tight = tight or (number, chat, ids, is_transcript)
        return tight

    def answer(self, questions: list[Versions], max_tokens: int) -> list[Answer]:
        fitting = [self._fitting(versions, max_tokens) for versions in questions]
        asked = {index: found for index, found in enumerate(fitting) if found}
        if lost := len(fitting) - len(asked):
            log.warning(f"The {self.name} model's context or template cannot take {counted(lost, 'prompt')}.")
        if fewer := sum(number > 0 for number, *_ in asked.values()):
            log.warning(f"The {self.name} model has no room for all the examples before {counted(fewer, 'prompt')}.")
        problems = [Problem((), ids, None, self._constraint.grammar(chat)) for _, chat, ids, _ in asked.values()]
        answers, outcomes = [_NO_ANSWER] * len(fitting), self.model.outcomes(problems, max_tokens, "prompts")
        for (index, (_, chat, ids, is_transcript)), outcome in zip(asked.items(), outcomes, strict=True):
            text = whole = self._encoder.tokenizer.decode(outcome.ids)
            if is_transcript:  # which a model goes on writing
                text = whole.partition(_NEXT_INPUT)[0]
            answers[index] = Answer(self._replies.reply(ids, text, chat), outcome.stopped or text != whole)
        return answers

    def unload(self) -> None:
        self.model.unload()


def _in_protocol(message: Message) -> Message:
    """There, arguments are text, and reasoning is not sent back."""
    sent: Message = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
    if "images" in message:
        sent["content"] = [
            {"type": "text", "text": p}
            if isinstance(p, str)
            else {"type": "image_url", "image_url": {"url": p.data_url()}}
            for p in as_parts(message)
        ]
    for call in message.get("tool_calls", ()):
        function = call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}
        sent.setdefault("tool_calls", []).append(call | {"function": function})
    return sent


def read_calls(message: Mapping[str, Any]) -> list[Call]:
    """Arguments that are not JSON stay text, and so are wrong."""
    calls = []
    for call in message.get("tool_calls") or ():
        function = call.get("function", call)
        arguments = function.get("arguments")
        with suppress(ValueError, TypeError):
            arguments = json.loads(arguments)
        calls.append(Call(str(function.get("name")), arguments))
    return calls


class ServedModel:
    """Its answers are stored under what the server lists for it, since its weights cannot be seen."""

    def __init__(self, endpoint: Endpoint, flag: str, run: Run, schema: Schema | None) -> None:
        self._client, self._schema, self._was_asked = Client(endpoint, flag), schema, False
        self.name, self.source = public_name(self._client.model), f"{endpoint.url}#{self._client.model}"
        self._identity = xxhash.xxh3_128_digest(json.dumps([self.source, self._client.listing()]).encode())
        self._cache = Memo(cache_folder(run.config) / "answers-of-endpoints.sqlite", "answers", "an endpoint's answers")

    def _request(self, chat: Conversation) -> dict[str, Any]:
        shape = self._schema is not None and {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": self._schema},
        }
        optional = {"tools": chat.tools, "chat_template_kwargs": chat.variables, "response_format": shape}
        return {"messages": list(map(_in_protocol, chat.messages))} | {k: v for k, v in optional.items() if v}

    def answer(self, questions: list[Versions], max_tokens: int) -> list[Answer]:
        requests = [self._request(next(iter(versions))) for versions in questions]
        keys = [self._identity + xxhash.xxh3_128_digest(json.dumps([each, max_tokens]).encode()) for each in requests]
        found = {key: text for key, text in zip(keys, self._cache.recall(keys), strict=True) if text}
        missing = {key: request for key, request in zip(keys, requests, strict=True) if key not in found}
        if found and not self._was_asked:
            stored = f"{counted(len(found), 'stored answer')} of {self.source}"
            log.info(f"Using {stored}. If its weights have changed, delete {self._cache.path}.")
        self._was_asked = True
        if missing:
            log.info(f"Sending {counted(len(missing), 'request')} to {self.source}.")
            stream, missing_keys = self._client.answers(list(missing.values()), max_tokens), list(missing)
            with closing(stream), progress_bar(f"Asking {self.name}", len(missing), "row", leave=False) as bar:
                for number, served in stream:
                    self._cache.remember(new := {missing_keys[number]: json.dumps(served)})
                    found |= new
                    bar.update()
        return [self._parsed(ServedAnswer(*json.loads(found[key]))) for key in keys]

    @staticmethod
    def _parsed(served: ServedAnswer) -> Answer:
        reasoning = served.message.get("reasoning_content") or served.message.get("reasoning") or ""
        return Answer(Reply(served.content, str(reasoning).strip(), read_calls(served.message)), served.stopped)

    def unload(self) -> None:
        pass


ChatModel = LocalModel | ServedModel


def open_chat_model(named: Any, flag: str, beside: Run, batch_size: int, schema: Schema | None = None) -> ChatModel:
    """An endpoint, a run, a model or an adapter. It loads no weights, and sends no rows."""
    if is_endpoint(named):
        return ServedModel(Endpoint.parse(named, flag), flag, beside, schema)
    try:
        if not isinstance(named, str):
            raise UserError("a mapping needs a url, for an endpoint, or a path, for a file of answers.")
        require(not named.endswith(".gguf"), "a GGUF file needs a server. Start llama-server, and name its url.")
        run = open_model(named, trust_code=beside.trust_code)
        model = EvaluatedModel(run, "tuned", batch_size, title=public_name(named.rstrip("/")) or named)
        return LocalModel(model, load_encoder(run), named, schema)
    except UserError as error:
        raise UserError(f"{flag}: {error}") from None
