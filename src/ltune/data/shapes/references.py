"""Several right answers to one prompt, written as a list in the answer's place."""

import ast
import re
from contextlib import suppress

from ltune.data.reading.json_files import parse_json
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation, as_json, as_text

_OPENS_A_LIST = re.compile(r"\s*(<think>.*?</think>\s*)?(```\w*\s*)?\[", re.DOTALL)
_NOT_PYTHON = (ValueError, SyntaxError, MemoryError, RecursionError, TypeError)


def opens_a_list(answer: str) -> bool:
    return bool(_OPENS_A_LIST.match(answer))


def listed(answer: str) -> list[str] | None:
    """The items of an answer that is a list: in JSON, or as pandas writes a list of texts into a cell."""
    answer, items = answer.strip(), None
    if answer.startswith("["):
        with suppress(BadRow):
            items = parse_json(answer)
    if items is None and answer.startswith(("['", '["')):
        with suppress(*_NOT_PYTHON):
            items = ast.literal_eval(answer)
    if not isinstance(items, list):
        return None
    texts = [(as_json if isinstance(item, dict | list) else as_text)(item, "a reference") for item in items]
    return [text for text in texts if text.strip()]


def with_references(conversation: Conversation) -> Conversation:
    """The first item becomes the last message, and the others its alternatives."""
    *history, last = conversation.messages
    if last["role"] != "assistant" or (references := listed(last["content"])) is None:
        return conversation
    if not references:
        raise BadRow("empty response", "its list of references is empty")
    messages = [*history, last | {"content": references[0]}]
    return conversation._replace(messages=messages, alternatives=tuple(references[1:]))
