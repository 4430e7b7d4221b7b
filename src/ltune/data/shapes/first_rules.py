"""What `data.rules: 1` sees of a message. Runs that began under those rules need the same tokens to resume."""

from typing import Any

from ltune.data.reading.json_files import parse_json
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import as_list, as_text


def _first(raw: dict[str, Any], *names: str) -> Any:
    return next((raw[name] for name in names if name in raw), None)


def _part(part: Any, is_answer: bool) -> dict[str, str]:
    part = part if isinstance(part, dict) else {"text": part}
    kind = part.get("type", "text")
    if kind in ("thinking", "reasoning"):
        return {"type": kind, "text": as_text(_first(part, kind, "text"), "a part")} if is_answer else {"text": ""}
    if kind not in ("text", "input_text", "output_text"):
        raise BadRow("content that is not text")
    return {"text": as_text(part.get("text"), "a part")}


def _call(call: Any) -> Any:
    if not (isinstance(call, dict) and isinstance(function := call.get("function", call), dict)):
        return call
    return {"id": call.get("id"), "name": function.get("name"), "args": _first(function, "arguments", "parameters")}


def as_first_seen(raw: Any) -> Any:
    if not isinstance(raw, dict) or not raw.keys() & {"role", "from"}:
        raise BadRow("invalid message")
    role, content = str(_first(raw, "role", "from")).strip().lower(), _first(raw, "content", "value")
    if role == "chatbot" or isinstance(content, dict) or raw.get("weight") not in (None, 0, 1):
        raise BadRow("invalid message", "data.rules: 1 cannot read it")
    if isinstance(content, list):
        content = [_part(part, role in ("assistant", "gpt", "chatgpt", "model", "bot")) for part in content]
    calls = [*as_list(raw.get("tool_calls"), "tool_calls"), *filter(None, [raw.get("function_call")])]
    if role == "function_call":
        written = parse_json("".join(part["text"] for part in content) if isinstance(content, list) else str(content))
        role, content, calls = "assistant", "", written if isinstance(written, list) else [written]
    return {
        "role": role,
        "content": content,
        "reasoning": next(filter(None, map(raw.get, ("reasoning_content", "reasoning", "thinking"))), None),
        "tool_calls": list(map(_call, calls)),
        **({"weight": 0} if raw.get("weight") == 0 or raw.get("train") is False else {}),
        **{key: raw.get(key) for key in ("name", "tool_call_id")},
    }
