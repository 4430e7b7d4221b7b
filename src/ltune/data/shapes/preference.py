"""Rows that hold two answers, or one with a verdict. Each answer is read as a supervised row's would be."""

import re
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from ltune.data.reading.rows import BadRow, Unusable
from ltune.data.shapes.keys import Keys, as_flag
from ltune.data.shapes.messages import is_turn
from ltune.data.shapes.records import Conversation, Labelled, Pair, Record, Text, as_text, parsed
from ltune.data.shapes.selectors import optional, select
from ltune.data.shapes.shape import Shape

EQUAL = "equal answers"
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt|function_call)["']""")
_WORDS = {**dict.fromkeys(("yes", "good", "desirable"), True), **dict.fromkeys(("no", "bad", "undesirable"), False)}


def unwrapped(value: Any, what: str) -> Any:
    """Messages that a CSV cell or an exporter stored as text."""
    is_stored = isinstance(value, str) and re.match(r"\s*(\[\s*)?\{", value) and _SPEAKER.search(value)
    return parsed(value, what) if is_stored else value


def is_whole_chat(value: Any) -> bool:
    """Rather than an answer alone, it begins with the prompt."""
    first = value[0] if isinstance(value, list) and value else {}
    speaker = str(first.get("role", first.get("from"))).strip().lower() if is_turn(first) else None
    return speaker in ("system", "developer", "user", "human")


def as_verdict(value: Any) -> bool | None:
    flag = as_flag(str(value).strip())
    return _WORDS.get(str(value).strip().lower()) if flag is None else flag


def _answering_from(conversation: Conversation, start: int, what: str) -> Conversation:
    if [message["role"] for message in conversation.messages[start : start + 1]] != ["assistant"]:
        raise BadRow("no answer", f"in {what}, no assistant message follows the prompt")
    return conversation._replace(context_only=conversation.context_only | set(range(start)))


@dataclass(frozen=True)
class PreferenceShape(Shape):
    """Its name is `pairs`, `text pairs` or `labelled`."""

    has_context: bool = False
    """Whether the prompt is Alpaca's instruction, which `input` continues."""

    def _supervised(self, columns: dict[str, str]) -> Shape:
        system = {role: name for role, name in self.columns.items() if role == "system"}
        kind = "chat" if "messages" in columns else "instruction" if self.has_context else "pair"
        return Shape(kind, columns | system, rules=self.rules)

    def reads(self, column: str, value: Any) -> bool:
        if self.name == "text pairs":
            return column in self.columns.values() or column.casefold() in self._taken
        prompt = {"prompt": ""} if "prompt" in self.columns else {"messages": ""}
        return super().reads(column, value) or self._supervised(prompt).reads(column, value)

    def _record(self, row: dict[str, Any], known: dict[str, Any], system_prompt: str | None, keys: Keys) -> Record:
        if self.columns.get("messages") == "input.messages":  # OpenAI's, with the tools beside them
            row = row | {"input": unwrapped(optional(row, "input"), "input")}
            known = {"tools": optional(row, "input.tools")} | known
        cells = {
            role: unwrapped(select(row, name, self.rules), name)
            for role, name in self.columns.items()
            if role != "system"
        }
        if self.name == "text pairs":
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
        if not (is_whole_chat(cells["chosen"]) or is_whole_chat(cells["rejected"])):
            return Pair(answered("chosen"), answered("rejected"))
        chosen, rejected = read(messages=cells["chosen"]), read(messages=cells["rejected"])
        if chosen == rejected:
            raise Unusable(EQUAL)
        start = len(
            list(takewhile(lambda two: two[0] == two[1], zip(chosen.messages, rejected.messages, strict=False)))
        )
        if any(m["role"] != "assistant" for side in (chosen, rejected) for m in side.messages[start : start + 1]):
            raise BadRow("different prompts", f"the two chats part at message {start + 1}, which is not an answer")
        prompt = cells.get("prompt")
        if isinstance(prompt, str) and not any(prompt.strip() in m["content"] for m in chosen.messages[:start]):
            keys.passed_over.add(f"{self.columns['prompt']}, beside chats that lack it")
        return Pair(
            *(_answering_from(chat, start, side) for chat, side in ((chosen, "chosen"), (rejected, "rejected")))
        )
