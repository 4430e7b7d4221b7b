"""Chat messages as OpenAI, ShareGPT, Anthropic, Bedrock, Gemini, Cohere and ms-swift write them, read into one form."""

import re
from dataclasses import dataclass, field
from typing import Any

from ltune.data.reading.rows import BadRow
from ltune.data.shapes import images
from ltune.data.shapes.keys import Fields, Keys, as_flag, is_empty, snake
from ltune.data.shapes.records import Conversation, Message, as_json, as_list, as_text, parsed

_CALLERS = ("function_call", "tool_call")
"""Speakers whose content is a call, as JSON."""
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "chatbot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
TRAINING_FLAGS = (
    *("weight", "loss", "loss_weight", "loss_mask", "step_loss_mask", "compute_loss"),
    *("train", "training", "trainable"),
)
_TEXTS = ("text", "input_text", "output_text")
_CALLS = ("tool_use", "tool_call", "function_call")
_RESULTS = ("tool_result", "function_response")
_PART_TYPES = re.compile(
    "|".join((*_TEXTS, *_CALLS, *_RESULTS, "json", "(redacted_)?thinking", "reasoning(_content)?", "refusal"))
    + "|(input_)?(image|audio|video|file|document)(_url)?|(inline|file)_data"
)
_IMAGES = ("image", "image_url", "input_image", "inline_data")
_CALL_IDS = ("id", "tool_use_id", "tool_call_id", "call_id")


@dataclass
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[dict[str, Any]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    """Some vendors put a tool's results inside the user's message. Templates want messages of their own."""
    images: dict[int, Any] = field(default_factory=dict)
    """By the offsets of their marks in the text. None for a part that only gives an image's place."""


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and bool({"role", "from"} & set(map(snake, value)))


def _speaker(message: dict[str, Any]) -> str:
    return str(message.get("role", message.get("from"))).strip().lower()


def role_of(value: Any) -> str | None:
    """None for what is no message of a known speaker, such as data that happens to have such a key."""
    return _ROLES.get(_speaker(value)) if is_message(value) and len(value) > 1 else None


def is_turn(value: Any) -> bool:
    return role_of(value) is not None


def is_plain_answer(value: Any) -> bool:
    """The assistant's, and no call."""
    if role_of(value) != "assistant" or _speaker(value) in _CALLERS:
        return False
    return not (value.get("tool_calls") or value.get("function_call"))


def split_exchanges(raw_messages: list[Any]) -> list[Any]:
    """ms-swift also writes a question and its answer as one object, `{"human": ..., "assistant": ...}`."""

    def split(raw: Any) -> list[Any]:
        if isinstance(raw, dict) and raw.keys() == {"human", "assistant"}:
            return [{"role": speaker, "content": raw[speaker]} for speaker in ("human", "assistant")]
        return [raw]

    return [message for raw in raw_messages for message in split(raw)]


def _opened(raw: Any, what: str, keys: Keys) -> Fields:
    if not isinstance(raw, dict):
        raise BadRow(f"invalid {what}", "it must be an object")
    return Fields(raw, f"a {what}", keys)


def _call(call: Fields, keys: Keys) -> dict[str, Any]:
    identity, _ = call.take(*_CALL_IDS), call.take("type")
    function = _opened(call.take("function"), "tool call", keys) if "function" in call else call
    name, arguments = function.take("name"), function.take("arguments", "parameters", "args", "input")
    if not isinstance(name, str):
        raise BadRow("invalid tool call", "it needs a name and arguments")
    arguments = parsed(arguments or {}, f"the arguments of {name}")  # OpenAI stores them as text
    if not isinstance(arguments, dict):
        raise BadRow("invalid tool call", f"the arguments of {name} are not an object")
    function.close()
    call.close()
    function_call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": identity} | function_call if identity else function_call


def _result(result: Fields, keys: Keys) -> Message:
    response = result.take("response")  # Gemini's is always data
    content = as_json(response, "a result") if isinstance(response, dict) else response or result.take("content")
    message = {"role": "tool", "content": _text_only(content, "a tool's result", keys)}
    links = {"name": result.take("name"), "tool_call_id": result.take(*_CALL_IDS)}
    # No template shows that a call failed, so that is left to be reported.
    for outcome, success in (("status", "success"), ("is_error", False)):
        if outcome in result and result.take(outcome) != success:
            keys.passed_over.add(outcome)
    result.close()
    return message | {key: as_text(value, key) for key, value in links.items() if value}


def _add_part(content: _Content, part: Fields, keys: Keys) -> None:
    """A part names its kind in `type`, or has one key that does."""
    kind = part.take("type") or next((key for key in _IMAGES if key in part and "text" not in part), None)
    if kind is None:
        kind = next((key for key in (*_CALLS, *_RESULTS, "reasoning_content", "json") if key in part), "text")
        if kind not in ("text", "json"):
            outer, part = part, _opened(part.take(kind), "content part", keys)
            outer.close()
    kind = "thinking" if part.take("thought") else snake(str(kind))
    if kind in _CALLS:
        content.calls.append(_call(part, keys))
    elif kind in _RESULTS:
        content.results.append(_result(part, keys))
    elif kind in ("thinking", "reasoning", "reasoning_content"):
        text = part.take("thinking", "reasoning", "reasoning_text", "text", "value")
        content.reasoning += _text_only([text], "the reasoning", keys)
    elif kind in _IMAGES:
        given = {name: value for name in (*images.PLACES, "inline_data") if (value := part.take(name))}
        content.images[len(content.text)], _ = (
            given.get("inline_data") or given or None,
            part.take("detail", "mime_type"),
        )
        content.text += images.MARK
    elif kind == "json":
        content.text += as_json(part.take("json"), "a content part")
    elif kind in _TEXTS and (text := part.take("text", "value", "content")) is not None:
        content.text += as_text(text, "a content part")
    else:
        what = "no text" if kind in _TEXTS else f"the type {kind}"
        raise BadRow("content that is not text", f"a part has {what}; ltune trains on text and images only")
    part.close()


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return isinstance(value, str | None)
    names = set(map(snake, value))
    if "type" in names:
        return bool(_PART_TYPES.fullmatch(str(value.get("type"))))
    return any(map(_PART_TYPES.fullmatch, names))


def is_content(value: Any) -> bool:
    """Whether an answer is typed parts, rather than data."""
    parts = value if isinstance(value, list) else [value]
    return bool(parts) and all(isinstance(part, dict) and "type" in part and _is_part(part) for part in parts)


def _content(value: Any, keys: Keys) -> _Content:
    """Parts are read. Other objects and lists are data, and become JSON text."""
    if isinstance(value, dict) and "parts" in value and value.keys() <= {"parts", "role", "content_type"}:
        value = as_list(value["parts"], "parts")
    elif (isinstance(value, dict) and not is_content(value)) or (
        isinstance(value, list) and value and not any(map(_is_part, value))
    ):
        return _Content(as_json(value, "a message's content"))
    content = _Content()
    for part in value if isinstance(value, list) else [value]:
        if isinstance(part, dict):
            _add_part(content, Fields(part, "a content part", keys), keys)
        else:
            content.text += as_text(part, "a message's content")
    return content


def _text_only(value: Any, what: str, keys: Keys) -> str:
    content = _content(value, keys)
    if content != _Content(content.text):
        raise BadRow("content that is not text", f"{what} holds reasoning, an image or a tool call")
    return content.text


def read_system(value: Any, keys: Keys) -> str:
    """A row's system prompt: text, parts, or a message that holds them."""
    if isinstance(value, dict):
        message = Fields(value, "the system prompt", keys)
        value, _ = message.take("parts", "content", "text"), message.take("role", "type")
        message.close()
    return _text_only(value, "the system prompt", keys)


def _is_trained(message: Fields, role: str, keys: Keys) -> bool:
    verdicts = []
    for name in (name for name in (*TRAINING_FLAGS, "masked") if name in message):
        if (flag := as_flag(value := message.take(name))) is None:
            raise BadRow(f"invalid {name}", f"it is {value!r}, and must be 0 or 1")
        verdicts.append(flag != (name == "masked"))
        if verdicts[-1] and role != "assistant":  # only data.train_on decides whether a prompt is trained
            keys.passed_over.add(f"{name} on a prompt")
    return all(verdicts)


def _messages(raw: Any, keys: Keys) -> list[tuple[Message, bool]]:
    """What one message comes to, each with whether it may be trained."""
    if not is_message(raw):
        raise BadRow("invalid message", 'it needs "role" and "content", or "from" and "value"')
    fields = Fields(raw, "a message", keys)
    speaker = str(fields.take("role", "from")).strip().lower()
    if not (role := _ROLES.get(speaker)):
        raise BadRow("unknown role", f'"{speaker}" is not system, user, assistant or tool')
    value = fields.take("content", "value", "parts", "text", "message")
    if value is None and role != "assistant":
        raise BadRow("message without content", f"a {speaker} message has only {', '.join(raw)}")
    calls = [*as_list(fields.take("tool_calls"), "tool_calls"), *filter(None, [fields.take("function_call")])]
    if speaker in _CALLERS:
        value, written = "", parsed(value, f"a {speaker}")
        calls += written if isinstance(written, list) else [written]
    is_list_of_texts = isinstance(value, list) and value and all(isinstance(part, str) for part in value)
    if is_list_of_texts and role in ("assistant", "tool") and "parts" not in raw:
        raise BadRow(
            "a list of texts", "it may be parts of one text, or data. Join them, or write the list as JSON text"
        )
    content = _content(value, keys)
    content.calls += [_call(_opened(call, "tool call", keys), keys) for call in calls]

    message: Message = {"role": role, "content": content.text} | ({"images": content.images} if content.images else {})
    if role == "assistant":
        reasoning = content.reasoning or as_text(fields.take("reasoning_content", "reasoning", "thinking"), "reasoning")
        message |= {k: v for k, v in (("reasoning_content", reasoning), ("tool_calls", content.calls)) if v}
    elif content.calls or content.reasoning:
        raise BadRow("invalid tool call" if content.calls else "invalid reasoning", f"a {speaker} message holds it")
    message |= {key: as_text(value, key) for key in ("name", "tool_call_id") if (value := fields.take(key))}
    is_trained = _is_trained(fields, role, keys)
    fields.close()
    results = [(result, True) for result in content.results]
    is_only_results = results and message.keys() == {"role", "content"} and not content.text
    return results if is_only_results else [*results, (message, is_trained)]


def _turns(raw_messages: list[Any], keys: Keys) -> list[tuple[Message, bool]]:
    """A `tool_call` message is part of the assistant's turn before it: its text, or a call in parallel."""
    turns: list[tuple[Message, bool]] = []
    for raw in split_exchanges(raw_messages):
        new = _messages(raw, keys)
        if _speaker(raw) == "tool_call" and turns and turns[-1][0]["role"] == "assistant":
            (message, is_trained), (call, call_is_trained) = turns.pop(), new.pop()
            calls = message.get("tool_calls", []) + call.get("tool_calls", [])
            new = [(call | message | {"tool_calls": calls}, is_trained and call_is_trained)]
        turns += new
    return turns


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


def _listed(tools: dict[str, Any]) -> Any:
    """Bedrock's `toolConfig` holds the tools. Gemini's only says how they are to be chosen."""
    return tools.get("tools", [] if "function_calling_config" in map(snake, tools) else [tools])


def unwrap_tools(raw: Any) -> list[Any]:
    """The definitions inside Bedrock's and Gemini's wrappers, with each schema under `parameters`."""
    raw, tools = parsed(raw, "tools"), []
    for entry in as_list(_listed(raw) if isinstance(raw, dict) else raw, "tools"):
        inner = {snake(key): value for key, value in entry.items()} if isinstance(entry, dict) else {}
        for tool in as_list(inner.get("function_declarations"), "tools") or [inner.get("tool_spec", entry)]:
            if isinstance(tool, dict) and (key := next((k for k in tool if snake(k) == "input_schema"), None)):
                schema = tool[key]["json"] if isinstance(tool[key], dict) and "json" in tool[key] else tool[key]
                tool = {k: v for k, v in tool.items() if k != key} | {"parameters": schema}
            tools.append(tool)
    return tools


def read_conversation(
    raw_messages: list[Any],
    raw_tools: Any = None,
    system: str = "",
    keys: Keys | None = None,
    beside: list[Any] | None = None,
    folder: str | None = None,
) -> Conversation:
    """`system` is used if the messages have none. `beside` are the row's images. Only with a `folder` may paths be."""
    if is_empty(raw_messages):
        raise BadRow("no messages")
    turns = _turns(raw_messages, keys or Keys())
    if system and turns[0][0]["role"] != "system":
        turns.insert(0, ({"role": "system", "content": system}, True))
    messages = [message for message, _ in turns]
    if beside is not None or any("images" in message for message in messages):
        messages = images.with_pictures(messages, beside, folder)
    _link_tool_results(messages)
    tools = as_list(raw_tools, "tools")
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in tools):
        raise BadRow("invalid tools", "each one must be a JSON schema")
    return Conversation(
        messages,
        [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None,
        frozenset(index for index, (_, is_trained) in enumerate(turns) if not is_trained),
    )
