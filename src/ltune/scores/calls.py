"""Whether the tool calls that were made are the expected ones."""

import json
from typing import Any

from ltune.engine.tool_calls import Call
from ltune.scores.intervals import proportion
from ltune.scores.tasks import json_value


def _same(first: list[Any], second: list[Any]) -> bool:
    """In any order."""
    return len(first) == len(second) and all(first.count(item) == second.count(item) for item in first)


def calls_agree(made: list[Call], expected: list[Call]) -> bool:
    """As JSON values, where 1.0 is 1 and true is not."""
    first, second = ([json_value(text) or text for text in map(json.dumps, calls)] for calls in (made, expected))
    return _same(first, second)


def score_calls(answers: list[list[Call]], references: list[list[Call]]) -> dict[str, Any]:
    """`undue_call` is a fraction of the answers that should call no tool, and the others of those that should."""
    pairs = [(made, expected) for made, expected in zip(answers, references, strict=True) if expected]
    undue = [bool(made) for made, expected in zip(answers, references, strict=True) if not expected]
    return {
        **proportion("right_tool", [_same(*([call.name for call in calls] for calls in pair)) for pair in pairs]),
        **proportion("right_arguments", [calls_agree(*pair) for pair in pairs]),
        **(proportion("undue_call", undue) if undue else {}),
    }
