"""An answer's text as a message: its reasoning, its content and its tool calls. What is served is what is scored.

A tokenizer that says how its answers are written, in a `response_template`, is parsed by transformers. Otherwise the
tags around reasoning, content and calls are seen from answers that the run's own template writes.
"""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import regex

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.template import Tools
from ltune.engine.text import without_prefix_of
from ltune.engine.tool_calls import NAME, Call, CallSyntax, learn_syntax

REASONING, CONTENT = "ltunereasoning", "ltunecontent"
_THINK, _THOUGHT = "<think>", "</think>"
_CALL_LINE = regex.compile(r'^\{"name": .*, "arguments": .*\}$', regex.MULTILINE)
_NOT_PARSED = (ValueError, TypeError, KeyError, AttributeError)


class Reply(NamedTuple):
    """An answer or a reference, as it is scored."""

    content: str
    """Without outer white space."""
    reasoning: str
    calls: list[Call]

    @property
    def text(self) -> str:
        """All but the reasoning: the content, and a line of JSON for each call."""
        calls = (json.dumps(call._asdict(), ensure_ascii=False) for call in self.calls)
        return "\n".join([self.content, *calls]).strip()


class Tags(NamedTuple):
    """What a template writes around the parts of an answer."""

    before_reasoning: str = _THINK
    after_reasoning: str = _THOUGHT
    before_content: str = ""
    after_content: str = ""


def sample_calls(arguments: list[dict[str, Any]]) -> list[dict[str, Any]]:
    functions = ({"name": NAME, "arguments": values} for values in arguments)
    return [{"id": "call00001", "type": "function", "function": function} for function in functions]


class Replies:
    def __init__(self, encoder: Encoder) -> None:
        self.encoder, self._library = encoder, encoder.tokenizer.library
        self._is_described = bool(getattr(self._library, "response_template", None))

    def sample(self, variables: dict[str, Any] | None = None, **parts: Any) -> str:
        """An answer with these parts as it would be trained. Empty if the template cannot write it."""
        question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "", **parts}
        parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
        tool = {"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": parameters}}
        for tools in ([tool], None) if "tool_calls" in parts else (None,):  # some show calls, but no definitions
            with suppress(BadRow):
                chat = Conversation([question, answer], tools, variables=variables)
                _, span = self.encoder.dialogue(chat).turn([question], answer)
                return self.encoder.tokenizer.decode(span[:-1])
        return ""

    def _thinking(self, **parts: Any) -> str:
        return self.sample({"enable_thinking": True}, **parts)

    @cached_property
    def tags(self) -> Tags:
        before, _, after = self._thinking(content=CONTENT).partition(CONTENT)
        opening, found, rest = self._thinking(content=CONTENT, reasoning_content=REASONING).partition(REASONING)
        between = rest.partition(CONTENT)[0].strip()
        if not found and (call := self._thinking(tool_calls=sample_calls([{}]))):  # some show it only before a call
            reasoned = self._thinking(tool_calls=sample_calls([{}]), reasoning_content=REASONING)
            opening, found, rest = reasoned.partition(REASONING)
            between = rest.removesuffix(call).strip()
        if not (found and opening.strip() and between) or _THOUGHT in between:
            return Tags(_THINK, _THOUGHT, before.rpartition(_THOUGHT)[2], after)
        before = before.rpartition(between)[2]  # after an empty block of reasoning, if it writes one
        return Tags(opening.strip(), between.removesuffix(before.strip()).strip() or between, before, after)

    def _block(self, arguments: list[dict[str, Any]]) -> str:
        """Sample calls, without the empty reasoning that the template may put before them."""
        lead, name, rest = self._thinking(tool_calls=sample_calls(arguments)).partition(NAME)
        return lead.rpartition(self.tags.after_reasoning)[2] + name + rest

    @cached_property
    def syntax(self) -> CallSyntax | None:
        return learn_syntax(self._block) if self.encoder.template else None

    @cached_property
    def _frames(self) -> list[tuple[str, str]]:
        """What stands before and after content: on its own, and beside a call."""
        frames = [(self.tags.before_content, self.tags.after_content)]
        if self.syntax:
            before, found, after = self._thinking(tool_calls=sample_calls([{}]), content=CONTENT).partition(CONTENT)
            if found and self.syntax.sample.strip() in after and self.tags.before_reasoning not in before:
                lead = before.rpartition(self.tags.after_reasoning)[2]
                frames.append((lead.strip(), after.partition(self.syntax.sample.strip())[0].strip()))
        return frames

    @property
    def reads_calls(self) -> bool:
        return self._is_described or self.syntax is not None

    def message(self, prompt: list[int], text: str, tools: Tools) -> Message:
        """Text with neither reasoning nor calls is the content as it stands. A call that does not parse stays text."""
        return _message(*self._parse(prompt, text, tools, may_call=bool(tools)))

    def reply(self, prompt: list[int], text: str, chat: Conversation | None) -> Reply:
        """The same message. A row may show calls without defining its tools, unless a call is bare JSON."""
        tools = chat.tools if chat else None
        shows_calls = bool(chat and any("tool_calls" in message for message in chat.messages))
        may_call = bool(tools) or (shows_calls and not (self.syntax and self.syntax.is_bare))
        reasoning, content, calls = self._parse(prompt, text, tools, may_call)
        if may_call:  # text that only looks like a call is quoted, so that it never equals one
            content = _CALL_LINE.sub(lambda line: json.dumps(line[0], ensure_ascii=False), content.strip())
        return Reply(content.strip(), reasoning.strip(), calls)

    def _parse(self, prompt: list[int], text: str, tools: Tools, may_call: bool) -> tuple[str, str, list[Call]]:
        if self._is_described:
            return self._parsed_by_library(prompt, text, tools)
        reasoning, body = self._parted(prompt, text)
        pieces, calls = self._split(body, tools) if may_call else ([body], [])
        if not calls:
            return reasoning, _unframed(body, self._frames[:1]), []
        pieces = [_unframed(piece.strip(), self._frames).strip() for piece in pieces]
        return reasoning, "\n".join(filter(None, pieces)), calls

    def _split(self, body: str, tools: Tools) -> tuple[list[str], list[Call]]:
        """The texts around the blocks of calls, and those calls."""
        syntax, pieces, calls, done = self.syntax, list[str](), list[Call](), 0
        for opened in regex.finditer(syntax.opening_pattern(), body) if syntax else ():
            if syntax and opened.start() >= done and (block := syntax.read(body, opened, tools)):
                pieces.append(body[done : opened.start()])
                calls += block[0]
                done = block[1]
        return [*pieces, body[done:]], calls

    def settled(self, prompt: list[int], text: str, tools: Tools) -> Message:
        """What the reasoning and the content are sure to start with, however `text` goes on."""
        if self._is_described:
            return self._settled_by_library(prompt, text)
        tags, frames = self.tags, self._frames if tools else self._frames[:1]
        if _THINK.startswith(text.lstrip()) or tags.before_reasoning.startswith(text.lstrip()):
            return _message("", "", [])
        reasoning, body = self._parted(prompt, without_prefix_of(text, [_THOUGHT, tags.after_reasoning]))
        if any(before.strip().startswith(body.lstrip()) for before, _ in frames):
            return _message(reasoning, "", [])
        if tools and self.syntax:
            start = next((before.strip() for before, _ in frames if body.lstrip().startswith(before.strip())), "")
            opened = regex.search(self.syntax.opening_pattern(), body, pos=body.index(start) + len(start), partial=True)
            body = body[: opened.start() if opened else None].rstrip()
        content = without_prefix_of(_unframed(body, frames), [after for _, after in frames])
        if tools:  # beside a call, the content has no outer white space
            content = "" if content[:1].isspace() else content.rstrip()
        return _message(reasoning, content, [])

    def _parted(self, prompt: list[int], text: str) -> tuple[str, str]:
        """The prompt itself may have opened the reasoning. Rows may hold <think> under any template."""
        tags, ending = self.tags, self.encoder.tokenizer.decode(prompt[-8:]).rstrip()
        for opening, closing in ((tags.before_reasoning, tags.after_reasoning), (_THINK, _THOUGHT)):
            if ending.endswith(opening) or text.lstrip().startswith(opening):
                reasoning, _, body = text.lstrip().removeprefix(opening).partition(closing)
                return reasoning.strip(), body.lstrip()
        return "", text

    def _library_parser(self, prompt: list[int], tools: Tools = None) -> Any:
        return self._library.get_response_parser(prefix=self.encoder.tokenizer.decode(prompt), tools=tools)

    def _parsed_by_library(self, prompt: list[int], text: str, tools: Tools) -> tuple[str, str, list[Call]]:
        """Its message has only the last piece of content, so the pieces are taken from its events."""
        with suppress(*_NOT_PARSED):
            parser = self._library_parser(prompt, tools)
            events = parser.feed(text)
            parsed, last_events = parser.finalize()
            closed = (event for event in events + last_events if event["type"] == "region_close")
            pieces = [event["value"] for event in closed if event["field"] == "content"]
            functions = (call.get("function", call) for call in parsed.get("tool_calls") or ())
            calls = [Call(function["name"], function["arguments"]) for function in functions]
            json.dumps(calls, ensure_ascii=False).encode()  # no half of a surrogate pair
            return (
                parsed.get("reasoning_content") or parsed.get("thinking") or "",
                "\n".join(filter(None, pieces)),
                calls,
            )
        return "", text, []

    def _settled_by_library(self, prompt: list[int], text: str) -> Message:
        parts = dict.fromkeys(("reasoning_content", "thinking", "content"), "")
        with suppress(*_NOT_PARSED):
            for event in self._library_parser(prompt).feed(text):
                if event["type"] == "region_chunk" and event["field"] in parts and not event["dirty"]:
                    parts[event["field"]] += event["text"]
                elif event["type"] == "region_close" and event["field"] == "content" and event["value"]:
                    break
        return _message((parts["reasoning_content"] or parts["thinking"]).strip(), parts["content"].strip(), [])


def _unframed(text: str, frames: list[tuple[str, str]]) -> str:
    for before, after in frames:
        if before.strip() and text.lstrip().startswith(before.strip()):
            text = text.lstrip().removeprefix(before.strip())
        text = text.removeprefix(before).removesuffix(after) if not before.strip() else text.removesuffix(after)
    return text


def _message(reasoning: str, content: str, calls: list[Call]) -> Message:
    wrapped: list[dict[str, Any]] = [{"type": "function", "function": call._asdict()} for call in calls]
    extras = {"reasoning_content": reasoning, "tool_calls": wrapped}
    return {"role": "assistant", "content": content} | {key: value for key, value in extras.items() if value}
