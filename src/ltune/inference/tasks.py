"""What a right answer is, judged from the references: the same JSON value, the same final number, or the same text."""

import json
import re
from collections import Counter
from decimal import Decimal
from typing import Any

from ltune.config.schema import flatten

Marks = dict[str, bool | float]
"""One answer's scores. The first that is not the user's own says whether it is right."""

_MOST = 0.9
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?")


def _number(text: str) -> tuple[Decimal]:
    """Wrapped, since Python takes 1 for true."""
    return (Decimal(text),)


def _refuse(text: str) -> None:
    raise ValueError(text)


JSON = json.JSONDecoder(parse_int=_number, parse_float=_number, parse_constant=_refuse)
"""Its values are equal if they are equal in JSON."""
NOT_JSON = (ValueError, ArithmeticError, RecursionError)


def json_value(text: str, decoder: json.JSONDecoder = JSON) -> dict[str, Any] | list[Any] | None:
    """The object or list that is the whole text, or the whole of its code fence."""
    fenced = _FENCED.fullmatch(text)
    try:
        value = decoder.decode(fenced[1] if fenced else text)
    except NOT_JSON:
        return None
    return value if isinstance(value, dict | list) else None


def final_number(text: str) -> Decimal | None:
    """The first after GSM8K's mark, or else the last."""
    _, mark, rest = text.rpartition("####")
    numbers = _NUMBER.findall(rest)
    return Decimal(numbers[0 if mark else -1].replace(",", "")) if numbers else None


class Task:
    def mark(self, answer: str, reference: str) -> Marks:
        return {"exact_match": answer == reference}

    def details(self, answers: list[str], references: list[str]) -> dict[str, Any]:
        """Scores that are not a mean of marks."""
        return {}


class NumberTask(Task):
    def mark(self, answer: str, reference: str) -> Marks:
        expected = final_number(reference)
        marks: Marks = {} if expected is None else {"final_number": final_number(answer) == expected}
        return marks | super().mark(answer, reference)


def _fields(text: str) -> dict[str, Any]:
    value = json_value(text)
    return {name: part for name, part in flatten(value).items() if part is not None} if isinstance(value, dict) else {}


class JsonTask(Task):
    def mark(self, answer: str, reference: str) -> Marks:
        value, expected = json_value(answer), json_value(reference)
        marks: Marks = {} if expected is None else {"json_equal": value == expected, "json_valid": value is not None}
        return marks | super().mark(answer, reference)

    def details(self, answers: list[str], references: list[str]) -> dict[str, Any]:
        given, due, right = Counter[str](), Counter[str](), Counter[str]()
        for fields, expected in zip(map(_fields, answers), map(_fields, references), strict=True):
            given.update(fields.keys())
            due.update(expected.keys())
            right.update(name for name, value in expected.items() if fields.get(name) == value)
        scores = {
            name: {"precision": right[name] / given[name] if given[name] else None, "recall": right[name] / count}
            for name, count in due.most_common()
        }
        return {"fields": scores} if scores else {}


def choose_task(references: list[str]) -> Task:
    def most(fits: list[Any]) -> bool:
        return sum(map(bool, fits)) >= _MOST * len(references)

    if most([json_value(text) is not None for text in references]):
        return JsonTask()
    return NumberTask() if most([re.search(r"(^|[\s$#=])-?[\d,.]*\d\W{0,2}$", t[-80:]) for t in references]) else Task()
