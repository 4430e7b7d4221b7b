"""Tokens as they come, turned into OpenAI's bodies: whole, or as the chunks of a stream."""

import json
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from fastapi.sse import format_sse_event

from ltune.data.shapes.records import Message
from ltune.data.tokens.template import Tools
from ltune.engine.coroutines import Completion
from ltune.engine.reads import Token
from ltune.engine.text import BROKEN, Detokenizer, without_prefix_of
from ltune.web.serving.choices import Choice, Event
from ltune.web.serving.protocol import Body, ChatBody, Refusal, TextBody

Json = dict[str, Any]

_LEAST_LOG_PROB = -9999.0
"""JSON has no infinity, and this is OpenAI's floor."""


class _Entry(NamedTuple):
    """A token with its log-probabilities, as text."""

    text: str
    offset: int
    log_prob: float | None
    likeliest: list[tuple[str, float]]


def _entry(token: Token, detokenizer: Detokenizer, offset: int) -> _Entry:
    likeliest = [(detokenizer.spelled(other), max(_LEAST_LOG_PROB, log_prob)) for other, log_prob in token.likeliest]
    return _Entry(detokenizer.spelled(token.id), offset, max(_LEAST_LOG_PROB, token.log_prob), likeliest)


class Writer(ABC):
    """The text of one choice, and its part of the response."""

    id_prefix: str
    objects: tuple[str, str]
    """OpenAI's names for the whole body and for a chunk."""

    def __init__(self, choice: Choice, body: Body, context: Sequence[int], has_log_probs: bool) -> None:
        """The text is what the answer's tokens add to that of `context`."""
        self.choice, self._stops, self._has_log_probs = choice, body.stop, has_log_probs
        self._detokenizer = Detokenizer(choice.model.decode, context)
        self._text, self.tokens = "", 0
        self.finish_reason: str | None = None
        self._entries: list[_Entry] = []
        """Those that have not been sent."""

    def take(self, event: Event) -> None:
        if isinstance(event, Refusal):
            raise event
        if isinstance(event, Completion):
            self._append(self._detokenizer.rest())
            self.finish_reason = self.finish_reason or event.finish_reason
        elif isinstance(event, Token) and event.id not in self.choice.model.network.vocabulary.stop_ids:
            self.tokens += 1
            self._note(event)
            self._append(self._detokenizer.add(event.id))

    def _note(self, token: Token) -> None:
        if self._has_log_probs:
            self._entries.append(_entry(token, self._detokenizer, len(self._text)))

    def _append(self, text: str) -> None:
        self._text += text
        if found := [self._text.index(stop) for stop in self._stops if stop in self._text]:
            self._text = self._text[: min(found)]
            self._stop()

    def _stop(self) -> None:
        self.finish_reason, self.choice.is_over = "stop", True

    def _choice(self, fields: Json) -> Json:
        entries, self._entries = self._entries, []
        log_probs = self._log_probs(entries) if self._has_log_probs else None
        return fields | {"logprobs": log_probs, "finish_reason": self.finish_reason}

    def whole(self) -> Json:
        return self._choice(self._whole())

    def chunk(self) -> Json | None:
        """What has not been sent, as far as no later token can change it or turn it into a stop."""
        fields = self._last_news() if self.finish_reason else self._news(without_prefix_of(self._text, self._stops))
        return fields and self._choice(fields)

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _news(self, settled: str) -> Json | None: ...

    @abstractmethod
    def _last_news(self) -> Json: ...

    @abstractmethod
    def _log_probs(self, entries: list[_Entry]) -> Json: ...


class TextWriter(Writer):
    id_prefix, objects = "cmpl-", ("text_completion", "text_completion")

    def __init__(self, choice: Choice, body: TextBody, text: str) -> None:
        """`text` is the prompt's."""
        super().__init__(choice, body, choice.request.prompt, body.logprobs is not None)
        self._prompt_text, self._echoes = text, body.echo
        self._sent = 0 if body.echo else len(text)

    def take(self, event: Event) -> None:
        if isinstance(event, list):
            self._note_prompt(event)
        elif isinstance(event, Token) and self._echoes and event.id in self.choice.model.network.vocabulary.stop_ids:
            self._note(event)  # lm-eval takes the last entry for the one token that it asked for, and drops it
        else:
            super().take(event)

    def _note_prompt(self, tokens: list[Token]) -> None:
        """Nothing predicts the first token. If it is a BOS that the text lacks, it has no width."""
        first, decode = self.choice.request.prompt[0], self.choice.model.decode
        detokenizer, offset = Detokenizer(decode), -len(self._prompt_text)
        self._entries.append(_Entry(decode([first]), offset, None, []))
        if self._prompt_text.startswith(decode([first]).rstrip(BROKEN)):
            offset += len(detokenizer.add(first))
        for token in tokens:
            self._entries.append(_entry(token, detokenizer, offset))
            offset += len(detokenizer.add(token.id))

    def _news(self, settled: str) -> Json | None:
        new = (self._prompt_text + settled)[self._sent :]
        self._sent += len(new)
        return {"text": new} if new else None

    def _last_news(self) -> Json:
        return self._news(self._text) or {"text": ""}

    def _whole(self) -> Json:
        return self._last_news()

    def _log_probs(self, entries: list[_Entry]) -> Json:
        return {
            "tokens": [entry.text for entry in entries],
            "token_logprobs": [entry.log_prob for entry in entries],
            # Tokens that read alike share a key, which the likeliest of them keeps.
            "top_logprobs": [None if entry.log_prob is None else dict(entry.likeliest[::-1]) for entry in entries],
            "text_offset": [len(self._prompt_text) + entry.offset for entry in entries],
        }


class ChatWriter(Writer):
    id_prefix, objects = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, choice: Choice, body: ChatBody, tools: Tools) -> None:
        super().__init__(choice, body, [], body.logprobs)
        self._replies, self._prompt, self._tools = choice.model.replies, choice.request.prompt, tools
        self._most_calls = None if body.parallel_tool_calls else 1
        self._sent = dict.fromkeys(("role", "reasoning_content", "content"), "")

    def _append(self, text: str) -> None:
        super()._append(text)
        if self._most_calls and "tool_calls" in self._replies.message(self._prompt, self._text, self._tools):
            self._stop()

    def _message(self) -> Message:
        message = self._replies.message(self._prompt, self._text, self._tools)
        if "tool_calls" in message:
            message["tool_calls"] = message["tool_calls"][: self._most_calls]
            self.finish_reason = "tool_calls" if self.finish_reason == "stop" else self.finish_reason
        for call in message.get("tool_calls", ()):
            call["id"] = f"call{secrets.token_hex(3)[:5]}"  # Mistral's template wants nine letters and digits
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return message

    def _whole(self) -> Json:
        message = self._message()
        return {"message": message | {"content": message["content"] or (None if "tool_calls" in message else "")}}

    def _delta(self, message: Message) -> Json:
        delta = {key: new for key, sent in self._sent.items() if (new := message.get(key, "")[len(sent) :])}
        for key, new in delta.items():
            self._sent[key] += new
        return delta

    def _news(self, settled: str) -> Json | None:
        delta = self._delta(self._replies.settled(self._prompt, settled, self._tools))
        return {"delta": delta} if delta else None

    def _last_news(self) -> Json:
        message = self._message()
        calls = [{"index": index} | call for index, call in enumerate(message.get("tool_calls", ()))]
        return {"delta": self._delta(message) | ({"tool_calls": calls} if calls else {})}

    def _log_probs(self, entries: list[_Entry]) -> Json:
        def described(text: str, log_prob: float | None) -> Json:
            return {"token": text, "logprob": log_prob, "bytes": None if BROKEN in text else list(text.encode())}

        return {
            "content": [
                described(entry.text, entry.log_prob) | {"top_logprobs": [described(*top) for top in entry.likeliest]}
                for entry in entries
            ]
        }


class Answer:
    """The response to one HTTP request."""

    def __init__(self, body: Body, writers: Sequence[Writer]) -> None:
        self.body, self._writers, self.choices = body, writers, [writer.choice for writer in writers]
        first = writers[0]
        self._head = {
            "id": first.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "object": first.objects[body.stream],
            "model": first.choice.model.name,
        }

    def cancel(self) -> None:
        for choice in self.choices:
            choice.end(Refusal(499, "The client has gone."))

    async def _updated(self) -> AsyncIterator[tuple[int, Writer]]:
        """Each writer and its index, after each of its events."""
        running = {writer.choice: (index, writer) for index, writer in enumerate(self._writers)}
        while running:
            choice, event = await self.choices[0].events.get()
            if choice in running:
                index, writer = running[choice]
                writer.take(event)
                yield index, writer
                if writer.finish_reason:
                    del running[choice]

    async def whole(self) -> Json:
        async for _ in self._updated():
            pass
        choices = [{"index": index} | writer.whole() for index, writer in enumerate(self._writers)]
        return self._head | {"choices": choices, "usage": self._usage()}

    async def _chunks(self) -> AsyncIterator[Json]:
        async for index, writer in self._updated():
            if chunk := writer.chunk():
                yield self._head | {"choices": [{"index": index} | chunk]}
        if self.body.stream_options.include_usage:
            yield self._head | {"choices": [], "usage": self._usage()}

    async def events(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._chunks():
                yield format_sse_event(data_str=json.dumps(chunk))
        except Refusal as refusal:
            yield format_sse_event(data_str=json.dumps(refusal.body))
        yield format_sse_event(data_str="[DONE]")

    def _usage(self) -> Json:
        prompt = sum(len(choice.request.prompt) for choice in self.choices if not choice.request.number)
        answer = sum(writer.tokens for writer in self._writers)
        return {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
