"""Scores of tool calls, for templates that write a call as a JSON object with its name and its arguments."""

from collections.abc import Iterator
from contextlib import suppress
from json import JSONDecoder
from typing import Any, NamedTuple

from ltune.inference.scoring import rate
from ltune.inference.tasks import JSON, NOT_JSON, json_value


class Call(NamedTuple):
    name: str
    arguments: Any


def _objects(text: str, decoder: JSONDecoder) -> Iterator[dict[str, Any]]:
    at = 0
    while (start := text.find("{", at)) >= 0:
        at = start + 1
        with suppress(*NOT_JSON):
            value, at = decoder.raw_decode(text, start)
            yield value


def calls_in(text: str, decoder: JSONDecoder = JSON) -> list[Call]:
    """Reasoning may rehearse a call, so it is passed over."""
    calls = []
    for value in _objects(text.rpartition("</think>")[2], decoder):
        if isinstance(value.get("name"), str) and value.keys() & {"arguments", "parameters"}:
            arguments = value.get("arguments", value.get("parameters"))
            decoded = json_value(arguments, decoder) if isinstance(arguments, str) else None
            calls.append(Call(value["name"], arguments if decoded is None else decoded))
    return calls


def _same(first: list[Any], second: list[Any]) -> bool:
    """In any order."""
    return len(first) == len(second) and all(first.count(item) == second.count(item) for item in first)


def calls_agree(answer: str, reference: str) -> bool:
    return _same(calls_in(answer), calls_in(reference))


def score_calls(answers: list[str], references: list[str]) -> dict[str, Any]:
    """The first two are shares of the answers in which a call was due, and the last of the others."""
    pairs = list(zip(map(calls_in, answers), map(calls_in, references), strict=True))
    due, undue = [pair for pair in pairs if pair[1]], [bool(made) for made, expected in pairs if not expected]
    return {
        **rate("right_tool", [_same(*([call.name for call in calls] for calls in pair)) for pair in due]),
        **rate("right_arguments", [_same(*pair) for pair in due]),
        **(rate("undue_call", undue) if undue else {}),
    }
