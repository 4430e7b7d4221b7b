"""A chat template as the text that it puts between messages, found by rendering chats of marker words.

A chat is spelled with a letter for each part. An answer and the calls that follow it are one message.
"""

import json
import re
from typing import Any, NamedTuple

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, Message
from ltune.data.tokens.encode import Encoder

USER, ANSWER, CALL, RESULT = "U", "A", "C", "R"
START, END = "^", "$"
SYSTEM = "ltunesystem"
_MARKS = {USER: "ltuneuser", ANSWER: "ltuneanswer", RESULT: 'ltune"result'}
"""The quote shows whether a result is written as JSON."""
_NAME, _ID, _ARGUMENTS = "ltunename", "ltuneid00", {"ltunea": 1, "ltuneb": 2}
_PART = re.compile(
    rf"(?P<U>{_MARKS[USER]})|(?P<A>{_MARKS[ANSWER]})|(?P<R>{_MARKS[RESULT]}|{re.escape(json.dumps(_MARKS[RESULT]))})"
    rf"|(?P<C>{_NAME}(?P<link>[^{{}}]*){re.escape(json.dumps(_ARGUMENTS))})"
)
_WAY_TO = {START: "", USER: "U", ANSWER: "UA", CALL: "UC", RESULT: "UCR"}


def _tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {"key": {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


_TOOLS = [_tool("ltunefirst"), _tool("ltunesecond")]
TOOL_LIST = "ltunetools"


class Setting(NamedTuple):
    """What the text between two parts may depend on."""

    has_system: bool = False
    has_tools: bool = False
    is_late: bool = False
    """No question comes after the second part."""


class ToolFormat(NamedTuple):
    separator: str
    """Between two definitions."""
    indent: int | None
    link: str
    """Between a call's name and its arguments."""
    quotes_results: bool


def _messages(parts: str) -> list[Message]:
    call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": _ARGUMENTS}}
    messages: list[Message] = []
    for turn in re.findall(r"U|R|A?C+|A", parts):
        if turn == USER:
            messages.append({"role": "user", "content": _MARKS[USER]})
        elif turn == RESULT:
            messages.append({"role": "tool", "content": _MARKS[RESULT], "name": _NAME, "tool_call_id": _ID})
        else:
            calls = {"tool_calls": [call] * turn.count(CALL)} if CALL in turn else {}
            messages.append({"role": "assistant", "content": _MARKS[ANSWER] if ANSWER in turn else "", **calls})
    return messages


class Turns:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._tool_list = ""
        self.tools = self._find_tool_format()
        """None unless tools and calls are plain JSON, which is all that Ollama writes and parses."""

    def _render(self, parts: str, setting: Setting) -> str | None:
        system: list[Message] = [{"role": "system", "content": SYSTEM}] if setting.has_system else []
        chat = Conversation(system + _messages(parts), _TOOLS if setting.has_tools else None)
        try:
            text, _ = self._encoder.prompt(chat)
        except BadRow:
            return None
        tokenizer = self._encoder.tokenizer
        return text.removeprefix(tokenizer.decode(tokenizer.opening))  # llama.cpp adds it

    def _find_tool_format(self) -> ToolFormat | None:
        text = self._render("UCR", Setting(has_tools=True)) or ""
        found = list(_PART.finditer(text))
        if [part.lastgroup for part in found] != [USER, CALL, RESULT]:
            return None
        for indent in (None, 2, 4):
            first, second = (re.escape(json.dumps(tool, indent=indent)) for tool in _TOOLS)
            if listed := re.search(f"{first}(.*?){second}", text, re.DOTALL):
                self._tool_list = listed[0]
                needed = (USER + CALL, CALL + RESULT, RESULT + ANSWER, RESULT + CALL, RESULT + END)
                if all(self.between(pair, Setting(has_tools=True)) is not None for pair in needed):
                    return ToolFormat(listed[1], indent, found[1]["link"], found[2][0] != _MARKS[RESULT])
        return None

    def between(self, pair: str, setting: Setting) -> str | None:
        """The text between two parts, with SYSTEM and TOOL_LIST where those go. None if that order is refused."""
        before, after = pair[0], pair[1]
        parts = "UCCR" if pair == RESULT * 2 else _WAY_TO[before]
        place = len(parts)
        if after != END:
            parts += after
            if after != USER:
                parts += RESULT * (parts.count(CALL) - parts.count(RESULT))
            if parts.endswith(ANSWER):
                parts += USER
            elif not setting.is_late:
                parts += ANSWER + USER
        if (text := self._render(parts, setting)) is None:
            return None
        text = text.replace(self._tool_list, TOOL_LIST) if self._tool_list else text
        found = list(_PART.finditer(text))
        if "".join(str(part.lastgroup) for part in found) != parts:
            return None
        starts, stops = [0, *(part.end() for part in found)], [*(part.start() for part in found), len(text)]
        gap = text[starts[place] : stops[place]]
        return None if re.search(f"{_NAME}|{_ID}", gap) else gap
