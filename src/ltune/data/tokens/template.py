"""The masking rule, on text: the prompt that an answer gets at inference, and the span that follows it.

Nothing here knows a model family. A template's habits are found by rendering conversations of marker words.
"""

import copy
import re
from collections.abc import Collection
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from inspect import signature
from os.path import commonprefix
from typing import Any, NamedTuple

from jinja2 import TemplateError

from ltune.compat import sanitizes_control_tokens
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.images import as_parts
from ltune.data.shapes.records import Message
from ltune.data.tokens.images import ImageTokens
from ltune.data.tokens.tokenizer import Tokenizer
from ltune.errors import UserError, first_line, require

Tools = list[dict[str, Any]] | None

_MARK, _SEAM = "ltunemark", "ltuneseam"
_TAG = re.compile(r"<[^<>\s]+>")
_OPEN_TAG_AT_END = re.compile(r"<(\w+)>\s*$")
_OTHER_TEMPLATE = "tokenizer.chat_template: chatml can show it"


def _probe_tools() -> Tools:
    schema = {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}}
    return [{"type": "function", "function": {"name": f"{_MARK}tools", "description": "A tool.", "parameters": schema}}]


def _probe_call(mark: str) -> dict[str, Any]:
    return {"id": "call00001", "type": "function", "function": {"name": "look", "arguments": {"key": mark}}}


def common_prefix(first: str, second: str) -> str:
    """It never ends inside a tag."""
    return re.sub(r"<[^<>\s]*$", "", commonprefix([first, second]))


def stopped_clock(today: datetime) -> str:
    """Jinja that shadows `strftime_now`. transformers passes no functions to a template, so it has to be a macro."""
    codes = [f"%{code}" for code in (*"aAbBcdDeFHIjmMpSTuwxXyYzZ", "-d", "-m")]
    filters = "".join(f" | replace({code!r}, {today.strftime(code)!r})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}"


class _Ending(NamedTuple):
    """How a turn ends."""

    stop: str
    trailer: str = ""
    """What the template writes after the stop token."""
    missing: str = ""
    """What it leaves out, up to and including the stop token."""

    def close(self, text: str) -> str:
        text = text.removesuffix(self.trailer) + self.missing
        if self.stop not in text:
            raise BadRow("the template gives the answer no stop token", _OTHER_TEMPLATE)
        return text[: text.rindex(self.stop) + len(self.stop)]


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Tokenizer,
        variables: dict[str, Any],
        today: datetime,
        known_stops: Collection[int],
        images: ImageTokens,
    ) -> None:
        self._tokenizer, self._images = tokenizer, images
        self._variables, self._source = variables, str(tokenizer.library.chat_template)
        self._clock = stopped_clock(today) if "strftime_now" in self._source else ""
        self._checked: set[Any] = set()
        self._needs_parts = False
        self._needs_parts = not self._shows(_MARK) and self._shows([{"type": "text", "text": _MARK}])
        try:
            self._text_ending = self._find_text_ending({tokenizer.markers.get(token) for token in known_stops})
        except BadRow as fault:
            raise UserError(
                f"tokenizer.chat_template fails on a plain chat ({fault}). Fix it, or use chatml.",
                "tokenizer.chat_template",
            ) from None
        self._call_ending = self._find_call_ending()

    @property
    def stop_ids(self) -> list[int]:
        """The token that ends an answer, then the one that ends a tool call."""
        return self._tokenizer.library.convert_tokens_to_ids([self._text_ending.stop, self._call_ending.stop])

    @property
    def marker_ids(self) -> list[int]:
        """The special tokens that the template writes."""
        chat = self.render([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}])
        return [token for token, text in self._tokenizer.markers.items() if text in self._source or text in chat]

    @property
    def control_tokens(self) -> list[str]:
        """The markers that frame a turn. Reasoning tags are left out: answers hold them on purpose."""
        chat = [{"role": role, "content": "a"} for role in ("system", "user", "assistant", "user")]
        text = self.render(chat[1:])
        with suppress(BadRow):
            text += self.render(chat)
        return [marker for marker in set(self._markers(text)) if "think" not in marker.lower()]

    @cached_property
    def shows_documents(self) -> bool:
        with suppress(BadRow):
            probe = self.with_variables({"documents": [{"title": "A title", "text": _MARK}]})
            return _MARK in probe.render([{"role": "user", "content": "a"}], prompt=True)
        return False

    def _shows(self, content: Any) -> bool:
        """Some templates for images know a content only as a list of parts."""
        with suppress(BadRow):
            return _MARK in self.render([{"role": "user", "content": content}])
        return False

    def _for_jinja(self, message: Message) -> Message:
        if not (self._needs_parts or "images" in message):
            return message
        parts = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in as_parts(message)]
        return {key: value for key, value in message.items() if key != "images"} | {"content": parts}

    def with_variables(self, variables: dict[str, Any]) -> "ChatTemplate":
        """As one row needs it."""
        if not variables:
            return self
        reserved = signature(self._tokenizer.library.apply_chat_template).parameters.keys() - {"documents"}
        if taken := variables.keys() & reserved:
            raise BadRow("invalid chat_template_kwargs", f"{min(taken)} is not a variable of the template")
        template = copy.copy(self)
        template._variables, template._checked = self._variables | variables, set()
        return template

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False, tokenize: bool = False) -> Any:
        library = self._tokenizer.library
        try:
            return library.apply_chat_template(
                list(map(self._for_jinja, messages)),
                tools,
                chat_template=self._clock + library.get_chat_template(tools=tools),
                add_generation_prompt=prompt,
                tokenize=tokenize,
                return_dict=False,
                **self._variables,
            )
        except (TemplateError, TypeError, ValueError, LookupError, AttributeError) as error:
            detail = f'it says "{first_line(error)}"; {_OTHER_TEMPLATE}'
            raise BadRow("the template refuses the conversation", detail) from None

    def prompt(self, history: list[Message], tools: Tools) -> tuple[str, list[int]]:
        """What the model is given at inference, as text and as tokens."""
        text = self.render(history, tools, prompt=True)
        if pictures := [
            p for message in history if "images" in message for p in as_parts(message) if not isinstance(p, str)
        ]:
            return text, self._images.encode(text, pictures)
        if sanitizes_control_tokens(self._tokenizer.library):
            return text, self.render(history, tools, prompt=True, tokenize=True)
        return text, self._tokenizer.encode(text)

    def span(self, history: list[Message], answer: Message, tools: Tools, prompt: str) -> str:
        """The text that is trained after `prompt`: the answer, through its stop token."""
        self._check_survival(history, answer, tools)
        text = self._span(history, answer, tools, prompt)
        for field, what in (("content", "part of the answer"), ("reasoning_content", "the reasoning")):
            # Templates trim white space and rewrite tags. They must keep everything between.
            if not all(piece.strip() in text for piece in _TAG.split(answer.get(field, ""))):
                raise BadRow(f"the template drops {what}", _OTHER_TEMPLATE)
        return text

    def _span(self, history: list[Message], answer: Message, tools: Tools, prompt: str) -> str:
        opened = _OPEN_TAG_AT_END.search(prompt[-64:])
        closer = f"</{opened[1]}>" if opened else None
        if closer == self._text_ending.stop:
            opened = closer = None
        if opened and closer and closer in answer["content"] and "reasoning_content" not in answer:
            reasoning, _, content = answer["content"].partition(closer)
            reasoning = reasoning.strip().removeprefix(opened[0].strip()).strip()
            answer = answer | {"reasoning_content": reasoning, "content": content.lstrip()}

        unmatched, text = self._align(history, answer, tools, prompt)
        reasoning = answer.get("reasoning_content", "")
        if opened and closer and (opened[0].strip() in unmatched or closer in self._source):
            if closer not in text:  # the prompt opens a reasoning block that finished turns do not show
                text = f"{reasoning}\n{closer}\n\n{text}"
        elif unmatched.strip() and (reasoning or any(tag in text for tag in _TAG.findall(unmatched))):
            raise BadRow(
                "the template's prompt skips the reasoning",
                "turn it on, as in tokenizer.chat_template_kwargs: {enable_thinking: true}",
            )
        return (self._call_ending if "tool_calls" in answer else self._text_ending).close(text)

    def _align(self, history: list[Message], answer: Message, tools: Tools, prompt: str) -> tuple[str, str]:
        """The end of the prompt that the finished conversation lacks, and that conversation from there on."""
        whole = self.render([*history, answer], tools)
        if whole.startswith(prompt):
            return "", whole[len(prompt) :]
        # The history itself may render differently now, so compare only what follows its last message.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _SEAM}]
        _, in_prompt, prompt = self.render(marked, tools, prompt=True).rpartition(_SEAM)
        _, in_whole, whole = self.render([*marked, answer], tools).rpartition(_SEAM)
        if not (in_prompt and in_whole):
            raise BadRow("the template drops the message before an answer", _OTHER_TEMPLATE)
        shared = len(common_prefix(prompt, whole))
        return prompt[shared:], whole[shared:]

    def _check_survival(self, history: list[Message], answer: Message, tools: Tools) -> None:
        """Refuse a conversation of which the template would lose a part. Each outline is tried once."""
        messages = [*history, answer]
        outline = [
            (m["role"], bool(m["content"]), "reasoning_content" in m, len(m.get("tool_calls", ()))) for m in messages
        ]
        key = (bool(tools), *outline)
        if key in self._checked:
            return
        expected = {f"{_MARK}tools": "the tool definitions"} if tools else {}
        probe = []
        for index, message in enumerate(messages):
            message, mark = dict(message), f"{_MARK}{index}"
            if message["content"]:
                message["content"] = f"{mark}text"
                # What was said beside an earlier call is often left out by design, as earlier reasoning is.
                if "tool_calls" not in message or index == len(history):
                    expected[message["content"]] = f"the {message['role']} message"
            if "reasoning_content" in message:
                message["reasoning_content"] = "Think."
            if "tool_calls" in message:
                marks = [f"{mark}call{number}end" for number in range(len(message["tool_calls"]))]
                message["tool_calls"] = [
                    call | {"function": call["function"] | {"arguments": {"key": call_mark}}}
                    for call, call_mark in zip(message["tool_calls"], marks, strict=True)
                ]
                expected |= dict.fromkeys(marks, "a tool call")
            probe.append(message)
        tools = _probe_tools() if tools else None
        prompt = self.render(probe[:-1], tools, prompt=True)
        text = prompt + self._align(probe[:-1], probe[-1], tools, prompt)[1]
        found = set(re.findall(rf"{_MARK}(?:tools|\d+text|\d+call\d+end)", text))
        for mark, what in expected.items():
            if mark not in found:
                raise BadRow(f"the template drops {what}", _OTHER_TEMPLATE)
        if len(self._checked) < 10_000 and len(messages) < 100:
            self._checked.add(key)

    def _markers(self, text: str) -> list[str]:
        markers = self._tokenizer.markers
        return [markers[token] for token in self._tokenizer.encode(text) if token in markers and markers[token] in text]

    def _after_turn(self, turn: Message, following: Message, tools: Tools = None) -> tuple[str, str]:
        """What follows the turn's mark when it is the last, and what lies between it and the next message."""
        chat = [{"role": "user", "content": "Hello."}, turn]
        _, found, last = self.render(chat, tools).rpartition(_MARK + "turn")
        if not found:
            raise BadRow("it drops the answer")
        inner = self.render([*chat, following | {"content": _MARK + "next"}], tools, prompt=True)
        return last, inner.rpartition(_MARK + "turn")[2].partition(_MARK + "next")[0]

    def _find_text_ending(self, known_stops: Collection[str | None]) -> _Ending:
        last, inner = self._after_turn({"role": "assistant", "content": _MARK + "turn"}, {"role": "user"})
        # Markers that end every turn come before those that only end a conversation.
        if markers := self._markers(commonprefix([last, inner])) or self._markers(last):
            fallback = markers[-1] if last.strip() == "".join(markers) else markers[0]
            stop = next((marker for marker in markers if marker in known_stops), fallback)
            return _Ending(stop, trailer=last.partition(stop)[2])
        if not last.strip() and (markers := self._markers(inner)):  # the next speaker's marker ends the turn
            return _Ending(markers[0], last, inner.partition(markers[0])[0] + markers[0])
        tag = _TAG.match(last.strip() or inner.strip())
        require(
            not tag,
            f"The chat template ends an answer with {tag and tag[0]}, which is not a token of this tokenizer, so "
            "the model could not stop on it. List the template's markers in tokenizer.add_tokens.",
        )
        eos = self._tokenizer.library.eos_token
        return _Ending(eos, last[len(last.rstrip()) :], eos)

    def _find_call_ending(self) -> _Ending:
        text = self._text_ending
        call = {"role": "assistant", "content": "", "tool_calls": [_probe_call(_MARK + "turn")]}
        try:
            last, inner = self._after_turn(
                call, {"role": "tool", "name": "look", "tool_call_id": "call00001"}, _probe_tools()
            )
        except BadRow:  # rows with calls will be refused, each with its reason
            return text
        if text.missing:
            following = inner[len(commonprefix([last, inner])) :]
            markers = self._markers(following)
            return _Ending(markers[0], "", following.partition(markers[0])[0] + markers[0]) if markers else text
        markers = self._markers(last.removesuffix(text.trailer))
        return text if text.stop in markers or not markers else _Ending(markers[-1], text.trailer)
