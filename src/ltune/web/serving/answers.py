"""An order's tokens as they come, turned into OpenAI's bodies: whole, or as the chunks of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any

from ltune.data.shapes.records import Message
from ltune.data.tokens.template import Tools
from ltune.inference.replies import without_start_of
from ltune.web.serving.orders import Order, Token
from ltune.web.serving.protocol import Refusal

Json = dict[str, Any]

_CONTEXT = 4
"""Tokens that are decoded before a token, since a text's first loses its space and a character may span several."""
_BROKEN = "\N{REPLACEMENT CHARACTER}"


class Answer(ABC):
    id_prefix: str
    objects: tuple[str, str]
    """OpenAI's names for the whole body and for a chunk."""

    def __init__(self, order: Order, lead: list[int]) -> None:
        """The text is what the answer's tokens add to that of `lead`."""
        self._order, self._lead, self._decode = order, lead, order.model.run.encoder.tokenizer.decode
        self._head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time())}
        self._tokens: list[Token] = []
        self._text, self._finish_reason = "", "stop"
        self._reported = 0
        """The tokens whose log-probabilities have been sent."""

    async def whole(self) -> Json:
        async for _ in self._settled_texts():
            pass
        return self._body([self._whole_choice()]) | {"usage": self._usage()}

    async def events(self) -> AsyncIterator[str]:
        try:
            async for chunk in self._chunks():
                yield f"data: {json.dumps(chunk)}\n\n"
        except Refusal as refusal:
            yield f"data: {json.dumps(refusal.body)}\n\n"
        yield "data: [DONE]\n\n"

    async def _chunks(self) -> AsyncIterator[Json]:
        async for text in self._settled_texts():
            if news := self._news(text):
                yield self._body([self._choice(news, None)])
        last = self._last_news()
        yield self._body([self._choice(last, self._finish_reason)])
        if self._order.request.stream_options.include_usage:
            yield self._body([]) | {"usage": self._usage()}

    async def _settled_texts(self) -> AsyncIterator[str]:
        """After each token, the text that no later one can change or turn into a stop."""
        order, stops = self._order, self._order.request.stop
        async for token in order.tokens():
            self._tokens.append(token)
            if stops or order.request.stream:
                text = self._decoded()
                if found := [text.index(stop) for stop in stops if stop in text]:
                    order.cancel()
                    self._text = text[: min(found)]
                    return
                yield without_start_of(text.rstrip(_BROKEN), stops)
        self._text = self._decoded()
        if len(self._tokens) == order.sampling.max_new_tokens:
            self._finish_reason = "length"

    def _decoded(self) -> str:
        return self._added(self._lead, [token.id for token in self._tokens])

    def _added(self, before: list[int], ids: list[int]) -> str:
        return self._decode(before + ids)[len(self._decode(before).rstrip(_BROKEN)) :]

    def _spelled(self, place: int, token: int) -> str:
        """As it would read at that place of the answer. Part of a character reads as the replacement character."""
        before = (self._lead + [earlier.id for earlier in self._tokens[max(place - _CONTEXT, 0) : place]])[-_CONTEXT:]
        return self._decode([token]) if self._decode(before).endswith(_BROKEN) else self._added(before, [token])

    def _body(self, choices: list[Json]) -> Json:
        kind = self.objects[self._order.request.stream]
        return self._head | {"object": kind, "model": self._order.model.name, "choices": choices}

    def _choice(self, fields: Json, finish_reason: str | None) -> Json:
        places, self._reported = range(self._reported, len(self._tokens)), len(self._tokens)
        logprobs = None if self._order.top_logprobs is None else self._logprobs(places)
        return {"index": 0, **fields, "logprobs": logprobs, "finish_reason": finish_reason}

    def _usage(self) -> Json:
        prompt, answer = len(self._order.prompt), len(self._tokens)
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}

    @abstractmethod
    def _whole_choice(self) -> Json: ...

    @abstractmethod
    def _news(self, settled: str) -> Json | None:
        """The fields of a chunk, if there is anything that has not been sent."""

    @abstractmethod
    def _last_news(self) -> Json: ...

    @abstractmethod
    def _logprobs(self, places: range) -> Json: ...


class TextAnswer(Answer):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, order: Order, offset: int) -> None:
        """`offset` is the length of the prompt's text."""
        super().__init__(order, order.prompt[-_CONTEXT:])
        self._sent, self._offset = "", offset

    def _whole_choice(self) -> Json:
        return self._choice(self._last_news(), self._finish_reason)

    def _news(self, settled: str) -> Json | None:
        new = settled[len(self._sent) :]
        self._sent += new
        return {"text": new} if new else None

    def _last_news(self) -> Json:
        return self._news(self._text) or {"text": ""}

    def _logprobs(self, places: range) -> Json:
        tokens, offsets = [self._spelled(n, self._tokens[n].id) for n in places], []
        for token in tokens:
            offsets.append(self._offset)
            self._offset += len(token)
        return {
            "tokens": tokens,
            "token_logprobs": [self._tokens[n].log_prob for n in places],
            # Tokens that read alike share a key, which the likeliest of them keeps.
            "top_logprobs": [{self._spelled(n, t): p for t, p in self._tokens[n].likeliest[::-1]} for n in places],
            "text_offset": offsets,
        }


class ChatAnswer(Answer):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, order: Order, tools: Tools) -> None:
        super().__init__(order, [])
        self._replies, self._tools = order.model.replies, tools
        self._sent = dict.fromkeys(("role", "reasoning_content", "content"), "")

    def _message(self) -> Message:
        message = self._replies.message(self._order.prompt, self._text, self._tools)
        for call in message.get("tool_calls", ()):
            call["id"] = f"call{secrets.token_hex(3)[:5]}"  # Mistral's template wants nine letters and digits
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if "tool_calls" in message and self._finish_reason == "stop":
            self._finish_reason = "tool_calls"
        return message

    def _whole_choice(self) -> Json:
        message = self._message()
        content = message["content"] or (None if "tool_calls" in message else "")
        return self._choice({"message": message | {"content": content}}, self._finish_reason)

    def _delta(self, message: Message) -> Json:
        delta = {key: new for key, sent in self._sent.items() if (new := message.get(key, "")[len(sent) :])}
        for key, new in delta.items():
            self._sent[key] += new
        return delta

    def _news(self, settled: str) -> Json | None:
        delta = self._delta(self._replies.settled(self._order.prompt, settled, self._tools))
        return {"delta": delta} if delta else None

    def _last_news(self) -> Json:
        message = self._message()
        calls = [{"index": index} | call for index, call in enumerate(message.get("tool_calls", ()))]
        return {"delta": self._delta(message) | ({"tool_calls": calls} if calls else {})}

    def _logprobs(self, places: range) -> Json:
        def entry(place: int, token: int, log_prob: float) -> Json:
            text = self._spelled(place, token)
            return {"token": text, "logprob": log_prob, "bytes": None if _BROKEN in text else list(text.encode())}

        tokens = zip(places, self._tokens[places.start :], strict=True)
        return {
            "content": [
                entry(n, token.id, token.log_prob) | {"top_logprobs": [entry(n, *other) for other in token.likeliest]}
                for n, token in tokens
            ]
        }
