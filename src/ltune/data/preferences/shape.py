"""Rows that hold two answers, or one with a verdict. Each answer is read as a supervised row's would be."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple

from ltune.data.reading.rows import BadRow, Unusable
from ltune.data.shapes.keys import Keys, as_verdict
from ltune.data.shapes.messages import is_content, is_plain_answer, is_turn, role_of, split_exchanges
from ltune.data.shapes.records import Conversation, Record, Text, as_text, parsed
from ltune.data.shapes.selectors import optional, select
from ltune.data.shapes.shape import Shape

EQUAL = "equal answers"
_BESIDE = ("system", "image")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|function_call)["']""")


class Pair(NamedTuple):
    """Two answers to one prompt, or two texts with a common prefix."""

    chosen: Conversation | Text
    rejected: Conversation | Text


class Labelled(NamedTuple):
    conversation: Conversation
    is_good: bool


def unwrapped(value: Any, what: str) -> Any:
    """Messages that a CSV cell or an exporter stored as text."""
    is_stored = isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value) and _SPEAKER.search(value)
    value = parsed(value, what) if is_stored else value
    return split_exchanges(value) if isinstance(value, list) else value


def is_whole_chat(value: Any) -> bool:
    """Rather than an answer alone, it begins with the prompt."""
    return isinstance(value, list) and bool(value) and role_of(value[0]) in ("system", "user")


def _check_one_answer(value: Any, other: Any, column: str) -> None:
    """A list is one answer if it is turns or parts. Of data, it may as well be several answers."""
    if not isinstance(value, list) or is_content(value):
        return
    if any(map(is_turn, value)):
        is_several = len(value) > 1 and all(map(is_plain_answer, value))
    else:
        is_several = not isinstance(other, list) or any(isinstance(item, str | list) for item in value)
    if is_several:
        raise BadRow(
            "a list of answers",
            f"{column} may be several answers, or one that is a list. Give each a row, or write it as JSON text",
        )


def _in_place_of_answer(chat: list[Any], answer: Any) -> list[Any]:
    """Turns replace all that follows the user's last message. A text replaces only what follows a tool's result too."""
    turns = answer if isinstance(answer, list) else [answer]
    if not any(map(is_turn, turns)):
        turns = [{"role": "assistant", "content": answer}]
    before = ("user", "tool") if all(map(is_plain_answer, turns)) else ("user",)
    return chat[: max((n + 1 for n, turn in enumerate(chat) if role_of(turn) in before), default=0)] + turns


def _answering_from(conversation: Conversation, start: int, what: str) -> Conversation:
    if [message["role"] for message in conversation.messages[start : start + 1]] != ["assistant"]:
        raise BadRow("no answer", f"in {what}, no assistant message follows the prompt")
    return conversation._replace(context_only=conversation.context_only | set(range(start)))


@dataclass(frozen=True)
class PreferenceShape(Shape):
    """Its name is `pairs`, `text pairs` or `labelled`."""

    has_context: bool = False
    """Whether the prompt is Alpaca's instruction, which `input` continues."""

    @property
    def is_text(self) -> bool:
        return self.name == "text pairs"

    def _supervised(self, columns: dict[str, str]) -> Shape:
        kind = "chat" if "messages" in columns else "instruction" if self.has_context else "pair"
        beside = {role: selector for role, selector in self.columns.items() if role in _BESIDE}
        return Shape(
            kind, columns | beside, is_named=self.is_named, folder=self.folder, awaits_images=self.awaits_images
        )

    def reads(self, column: str, value: Any) -> bool:
        if self.is_text:
            return column in self.columns.values() or column.casefold() in self._taken
        prompt = {"prompt": ""} if "prompt" in self.columns else {"messages": ""}
        return super().reads(column, value) or self._supervised(prompt).reads(column, value)

    def _record(self, row: dict[str, Any], known: dict[str, Any], system_prompt: str | None, keys: Keys) -> Record:
        if self.columns.get("messages") == "input.messages":  # OpenAI's, with the tools beside them
            row = row | {"input": unwrapped(optional(row, "input"), "input")}
            known = {"tools": optional(row, "input.tools")} | known
        cells = {role: unwrapped(select(row, name), name) for role, name in self.columns.items() if role not in _BESIDE}
        if self.is_text:
            return Pair(*(Text(as_text(cells[side], side)) for side in ("chosen", "rejected")))

        def read(**parts: Any) -> Conversation:
            record = self._supervised({role: role for role in parts})._record(row | parts, known, system_prompt, keys)
            assert isinstance(record, Conversation)
            return record

        def answered(role: str) -> Conversation:
            prompt = cells.get("prompt", cells.get("messages"))
            if prompt is None:
                raise BadRow(
                    "no prompt", f"{self.columns[role]} holds an answer alone. Name its prompt in data.columns"
                )
            start = len(read(prompt=prompt).messages)
            return _answering_from(read(prompt=prompt, response=cells[role]), start, self.columns[role])

        if self.name == "labelled":
            if (is_good := as_verdict(cells["label"])) is None:
                raise BadRow("invalid label", f"it is {cells['label']!r}, and must be true or false")
            if "response" in cells:
                return Labelled(answered("response"), is_good)
            chat = read(messages=cells["messages"])
            asked = [n for n, message in enumerate(chat.messages) if message["role"] in ("user", "system")]
            return Labelled(_answering_from(chat, max(asked, default=0) + 1, self.columns["messages"]), is_good)
        for side, other in (("chosen", "rejected"), ("rejected", "chosen")):
            _check_one_answer(cells[side], cells[other], self.columns[side])
        if not (is_whole_chat(cells["chosen"]) or is_whole_chat(cells["rejected"])):
            return Pair(answered("chosen"), answered("rejected"))
        if not is_whole_chat(cells["rejected"]):
            cells["rejected"] = _in_place_of_answer(cells["chosen"], cells["rejected"])
        chosen, rejected = read(messages=cells["chosen"]), read(messages=cells["rejected"])
        if chosen == rejected:
            raise Unusable(EQUAL)
        turns = zip(chosen.messages, rejected.messages, strict=False)
        start = len(list(takewhile(lambda two: two[0] == two[1], turns)))
        if any(m["role"] != "assistant" for side in (chosen, rejected) for m in side.messages[start : start + 1]):
            raise BadRow("different prompts", f"the two chats part at message {start + 1}, which is not an answer")
        prompt = cells.get("prompt")
        if isinstance(prompt, str) and not any(prompt.strip() in m["content"] for m in chosen.messages[:start]):
            keys.passed_over.add(f"{self.columns['prompt']}, beside chats that lack it")
        return Pair(_answering_from(chosen, start, "chosen"), _answering_from(rejected, start, "rejected"))
