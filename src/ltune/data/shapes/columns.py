"""The names that columns usually have, and how the user is asked to choose between readings of them."""

import json
import re
from collections.abc import Iterable
from typing import Any

from ltune.data.shapes.keys import is_harmless, snake
from ltune.data.shapes.messages import is_message
from ltune.data.shapes.selectors import cell
from ltune.errors import UserError

RawRows = list[dict[str, Any]]
CHATS = ("messages", "conversations", "conversation")
PAIRS = (
    ("instruction", "output"),
    ("instruction", "response"),
    ("prompt", "completion"),
    ("prompt", "response"),
    ("prompt", "answer"),
    ("prompt", "output"),
    ("question", "answer"),
    ("question", "response"),
    ("query", "response"),
    ("input", "output"),
    ("user", "assistant"),
)
PROMPTS = ("instruction", "prompt", "question", "query")
LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "summary")
ANSWERS = (*(answer for _, answer in PAIRS), *LABELS)
SIDES = (
    ("chosen", "rejected"),
    ("preferred_output", "non_preferred_output"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)
ANCHORED = ("anchor", "positive")
"""sentence-transformers' names for a query and its passage."""
REJECTED_BESIDE = ("rejected_messages", "rejected_response")
"""ms-swift adds one of these to a supervised row, whose own answer is then the chosen one."""
VERDICTS = ("kto_tag", "label")
_YAML_WORDS = ("yes", "no", "on", "off", "true", "false", "null")


def first_column(names: dict[str, str], keys: Iterable[str]) -> str | None:
    """`names` maps each `column_key` to its column."""
    return next((names[key] for key in keys if key in names), None)


def choose(source: str, problem: str, readings: list[tuple[dict[str, str], str]]) -> UserError:
    def written(selector: str) -> str:
        is_word = re.fullmatch(r"[A-Za-z][\w.]*", selector) and selector.lower() not in _YAML_WORDS
        return selector if is_word else json.dumps(selector, ensure_ascii=False)

    lines = "".join(
        f"\n  data.columns: {{{', '.join(f'{role}: {written(name)}' for role, name in columns.items())}}}   # {meaning}"
        for columns, meaning in readings
    )
    advice = f"Say what to train on, for example:{lines}" if lines else "Name the columns in data.columns."
    return UserError(f"{source}: {problem} {advice}", "data.columns")


def joined(*names: str | None) -> str:
    return "\n\n".join(f"{{{name}}}" for name in names if name)


def is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(map(is_message, value))


def is_an_id(path: str, rows: RawRows) -> bool:
    """By its name, or because each row has a code of its own."""
    values = [str(cell(row, path)) for row in rows]
    are_codes = len(set(values)) == len(values) > 2 and all(re.fullmatch(r"[\w#:/.-]*\d[\w#:/.-]*", v) for v in values)
    leaf = path.rpartition(".")[2]
    return (is_harmless(leaf) and snake(leaf) not in ("language", "lang")) or (are_codes and snake(leaf) not in ANSWERS)
