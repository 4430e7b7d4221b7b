"""What a row means, whatever its shape, and its cells as text."""

import json
import math
from datetime import datetime
from typing import Any, NamedTuple

from ltune.data.reading.json_files import SpelledFloat, parse_json
from ltune.data.reading.rows import BadRow, ErrorCell, moment_text

Message = dict[str, Any]
"""As chat templates take it: role and content, and perhaps reasoning_content, tool_calls, tool_call_id or images."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    context_only: frozenset[int] = frozenset()
    """The indices of answers that are not to be trained."""
    variables: dict[str, Any] | None = None
    """The row's own for the chat template, and its documents."""
    alternatives: tuple[str, ...] = ()
    """Further right contents of the last message."""

    def with_each_alternative(self) -> list["Conversation"]:
        """In which only that answer is trained."""
        *history, last = self.messages
        alone = self._replace(context_only=self.context_only | set(range(len(history))), alternatives=())
        return [alone._replace(messages=[*history, last | {"content": text}]) for text in self.alternatives]

    def answers(self, with_context: bool = False) -> list[int]:
        """Indices of assistant messages. One that opens the conversation has no prompt, and is never an answer."""
        indices = [index for index, message in enumerate(self.messages) if message["role"] == "assistant" and index]
        return [index for index in indices if with_context or index not in self.context_only]

    def answer_text(self) -> str:
        """All its answers, with their reasoning and without their tool calls."""
        texts = (self.messages[index].get(key) for index in self.answers() for key in ("reasoning_content", "content"))
        return "\n".join(filter(None, texts))


class Text(NamedTuple):
    text: str


class Tokenized(NamedTuple):
    ids: list[int]
    trained: list[bool]


Record = tuple[Any, ...]
"""One of the above, or the kind that an `Encoder`'s subclass reads."""


def as_text(value: Any, what: str) -> str:
    """A cell as the text that was written. A missing value is empty text."""
    if isinstance(value, ErrorCell):
        raise value.fault.with_traceback(None)
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRow("invalid text", f"{what} holds half of a surrogate pair") from None
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if isinstance(value, datetime):
        return moment_text(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise BadRow("not text", f"{what} is a {type(value).__name__}; point data.columns at text")
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_json(value: Any, what: str) -> str:
    """JSON text on one line, with each number as it was spelled."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{as_json(key, what)}: {as_json(item, what)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(as_json(item, what) for item in value) + "]"
    text = as_text(value, what)
    return (text or "null") if isinstance(value, int | float | None) else json.dumps(text, ensure_ascii=False)


def parsed(value: Any, what: str) -> Any:
    """The value that a CSV cell or an exporter stored as JSON text."""
    if not isinstance(value, str):
        return value
    if isinstance(value, ErrorCell):
        raise value.fault.with_traceback(None)
    try:
        return parse_json(value) if value.strip() else None
    except BadRow as fault:
        raise BadRow(fault.reason, f"in {what}: {fault.detail}") from None


def as_list(value: Any, what: str) -> list[Any]:
    value = parsed(value, what)
    if not isinstance(value, list | None):
        raise BadRow("not a list", f"{what} is a {type(value).__name__}")
    return value or []
