"""What a row means, whatever its shape, and how chat messages are read into that form."""

import math
from typing import Any, NamedTuple

from ltune.data.json_files import SpelledFloat, parse_json
from ltune.data.rows import BadRow

Message = dict[str, Any]
"""As chat templates take it: role and content, and perhaps reasoning_content, tool_calls or tool_call_id."""


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    context_only: frozenset[int] = frozenset()
    """The indices of answers that are not to be trained."""

    def answers(self, with_context: bool = False) -> list[int]:
        """Indices of assistant messages. One that opens the conversation has no prompt, and is never an answer."""
        indices = [index for index, message in enumerate(self.messages) if message["role"] == "assistant" and index]
        return [index for index in indices if with_context or index not in self.context_only]


class Text(NamedTuple):
    text: str


class Tokenized(NamedTuple):
    ids: list[int]
    trained: list[bool]


class Passage(NamedTuple):
    """A row for Llama2Vec."""

    text: str
    summary: str
    following: str


Record = Conversation | Text | Tokenized | Passage

_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}


def as_text(value: Any, what: str) -> str:
    """A cell as the text that was written. A missing value is empty text."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            raise BadRow("invalid text", f"{what} holds half of a surrogate pair") from None
        return value
    if isinstance(value, SpelledFloat):
        return value.spelling
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list | dict | bytes):
        raise BadRow("not text", f"{what} is a {type(value).__name__}; point data.columns at text")
    return str(value).lower() if isinstance(value, bool) else str(value)


def as_list(value: Any, what: str) -> list[Any]:
    """A list, also one that a CSV cell or an exporter stored as JSON text."""
    if isinstance(value, str):
        try:
            value = parse_json(value) if value.strip() else None
        except BadRow as fault:
            raise BadRow(fault.reason, f"in {what}: {fault.detail}") from None
    if not isinstance(value, list | None):
        raise BadRow("not a list", f"{what} is a {type(value).__name__}")
    return value or []


def _content(value: Any) -> tuple[str, str]:
    """The text and the reasoning of a message's content, which may be a list of typed parts."""
    if not isinstance(value, list):
        return as_text(value, "a message's content"), ""
    text = reasoning = ""
    for part in value:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        if kind in ("text", "input_text", "output_text"):
            text += as_text(part.get("text") if isinstance(part, dict) else part, "a content part")
        elif kind in ("thinking", "reasoning"):
            reasoning += as_text(part.get(kind, part.get("text")), "a reasoning part")
        else:
            raise BadRow("content that is not text", f"a part has the type {kind}; ltune trains on text only")
    return text, reasoning


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow("invalid tool call", "it needs a name and arguments")
    arguments = function.get("arguments", function.get("parameters")) or {}
    if isinstance(arguments, str):  # OpenAI stores them as text, and templates expect an object
        arguments = parse_json(arguments)
    if not isinstance(arguments, dict):
        raise BadRow("invalid tool call", f"the arguments of {function['name']} are not an object")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _message(raw: Any) -> Message:
    if not isinstance(raw, dict) or not raw.keys() & {"role", "from"}:
        raise BadRow("invalid message", 'it needs "role" and "content", or "from" and "value"')
    speaker = str(raw.get("role", raw.get("from"))).strip().lower()
    if speaker not in _ROLES:
        raise BadRow("unknown role", f'"{speaker}" is not system, user, assistant or tool')
    value = raw.get("content", raw.get("value"))
    if value is None and _ROLES[speaker] != "assistant":
        raise BadRow("message without content", f"a {speaker} message has only {', '.join(raw)}")
    content, reasoning = _content(value)
    calls = as_list(raw.get("tool_calls"), "tool_calls")
    if raw.get("function_call"):
        calls = [*calls, raw["function_call"]]
    if speaker == "function_call":
        parsed, content = parse_json(content), ""
        calls = parsed if isinstance(parsed, list) else [parsed]

    message: Message = {"role": _ROLES[speaker], "content": content}
    if message["role"] == "assistant":
        fields = (raw.get(key) for key in ("reasoning_content", "reasoning", "thinking"))
        if reasoning := reasoning or as_text(next(filter(None, fields), None), "the reasoning"):
            message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [_tool_call(call) for call in calls]
    elif calls:
        raise BadRow("invalid tool call", f"a {speaker} message makes one")
    return message | {key: as_text(raw[key], key) for key in ("name", "tool_call_id") if raw.get(key)}


def _link_tool_results(messages: list[Message]) -> None:
    """Give calls an id and results their call's id and name: templates need them, and many files lack them."""
    waiting: list[dict[str, Any]] = []
    count = 0
    for message in messages:
        if "tool_calls" in message:
            waiting = list(message["tool_calls"])
            for call in waiting:
                count += 1
                call.setdefault("id", f"call{count:05d}")
        elif message["role"] == "tool" and waiting:
            call = next((c for c in waiting if c["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message.setdefault("tool_call_id", call["id"])
            message.setdefault("name", call["function"]["name"])


def _is_context_only(raw: dict[str, Any]) -> bool:
    weight = raw.get("weight")
    if weight not in (None, 0, 1):
        raise BadRow("invalid weight", f"it is {weight!r}, and must be 0 or 1")
    return weight == 0 or raw.get("train") is False


def read_conversation(raw_messages: list[Any], raw_tools: Any = None, system: str = "") -> Conversation:
    """OpenAI or ShareGPT messages. `system` is used if they have no system message."""
    if not raw_messages:
        raise BadRow("no messages")
    messages = [_message(raw) for raw in raw_messages]
    if system and messages[0]["role"] != "system":
        opening = {"role": "system", "content": system}
        messages, raw_messages = [opening, *messages], [opening, *raw_messages]
    _link_tool_results(messages)
    tools = as_list(raw_tools, "tools")
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in tools):
        raise BadRow("invalid tools", "each one must be a JSON schema")
    return Conversation(
        messages,
        [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None,
        frozenset(index for index, raw in enumerate(raw_messages) if _is_context_only(raw)),
    )
