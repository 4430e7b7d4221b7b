"""An answer's text as a message: its reasoning, its content and its tool calls.

A tokenizer that says how its answers are written, in a `response_template`, is parsed by transformers. Otherwise
reasoning stands in `<think>`, and how a call opens is seen from one that the run's own template writes.
"""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Message
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.template import Tools
from ltune.inference.tool_calls import calls_in

_THINK, _THOUGHT = "<think>", "</think>"


def without_start_of(text: str, endings: list[str]) -> str:
    """Less its last characters, if they may yet grow into one of the endings."""
    starts = (n for end in endings for n in range(min(len(end) - 1, len(text)), 0, -1) if text.endswith(end[:n]))
    return text[: len(text) - max(starts, default=0)]


def _as_call(name: str, arguments: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


class Replies:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._library = encoder, encoder.tokenizer.library
        self._is_described = bool(getattr(self._library, "response_template", None))

    @cached_property
    def _call_opening(self) -> str | None:
        """What starts a call, such as <tool_call> or a brace. None if the template writes no calls as JSON."""
        with suppress(BadRow):
            text = self._encoder.template.sample_call() if self._encoder.template else ""
            if calls_in(text):
                lead = text.rpartition(_THOUGHT)[2].partition("{")[0]
                return lead.split()[0] if lead.strip() else "{"
        return None

    @property
    def reads_calls(self) -> bool:
        return self._is_described or self._call_opening is not None

    def message(self, prompt: list[int], text: str, tools: Tools) -> Message:
        """Text with neither reasoning nor calls is the content as it stands. A call that does not parse stays text."""
        if self._is_described:
            with suppress(ValueError, TypeError, KeyError):
                parsed = self._library.parse_response(text, prefix=self._encoder.tokenizer.decode(prompt), tools=tools)
                calls = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
                reasoning = parsed.get("reasoning_content") or parsed.get("thinking")
                return _message(reasoning, parsed.get("content"), [_as_call(c["name"], c["arguments"]) for c in calls])
            return _message(None, text, [])
        reasoning, content = self._parted(prompt, text)
        before, opening, rest = content.partition(self._call_opening) if tools and self._call_opening else ("", "", "")
        if found := calls_in(opening + rest, json.JSONDecoder()):
            return _message(reasoning, before.rstrip(), [_as_call(*call) for call in found])
        return _message(reasoning, content, [])

    def settled(self, prompt: list[int], text: str, tools: Tools) -> Message:
        """What the reasoning and the content are sure to start with, however `text` goes on."""
        if self._is_described:
            return self._settled_by_library(prompt, text)
        if _THINK.startswith(text.lstrip()):
            return _message(None, "", [])
        reasoning, content = self._parted(prompt, without_start_of(text, [_THOUGHT]))
        if tools and self._call_opening:
            content = without_start_of(content.partition(self._call_opening)[0], [self._call_opening]).rstrip()
        return _message(reasoning, content, [])

    def _settled_by_library(self, prompt: list[int], text: str) -> Message:
        parts = dict.fromkeys(("reasoning_content", "thinking", "content"), "")
        with suppress(ValueError, TypeError, KeyError):
            parser = self._library.get_response_parser(prefix=self._encoder.tokenizer.decode(prompt))
            for event in parser.feed(text):
                if event["type"] == "region_chunk" and event["field"] in parts and not event["dirty"]:
                    parts[event["field"]] += event["text"]
        return _message((parts["reasoning_content"] or parts["thinking"]).strip(), parts["content"].strip(), [])

    def _parted(self, prompt: list[int], text: str) -> tuple[str | None, str]:
        """The prompt itself may have opened the reasoning."""
        is_open = self._encoder.tokenizer.decode(prompt[-8:]).rstrip().endswith(_THINK)
        if not (is_open or text.lstrip().startswith(_THINK)):
            return None, text
        reasoning, _, content = text.lstrip().removeprefix(_THINK).partition(_THOUGHT)
        return reasoning.strip(), content.lstrip()


def _message(reasoning: str | None, content: str | None, calls: list[dict[str, Any]]) -> Message:
    extras = {"reasoning_content": reasoning, "tool_calls": calls}
    return {"role": "assistant", "content": content or ""} | {key: value for key, value in extras.items() if value}
