"""What a right answer is, judged from the references: the same JSON value, the same final number, or the same text."""

import json
import re
from collections import Counter
from decimal import Decimal
from typing import Any

from ltune.config.schema import flatten
from ltune.data.labels import are_labels
from ltune.scores.numbers import are_equal, final_number
from ltune.scores.overlap import WORD

Scores = dict[str, bool | float]
"""One answer's scores. The first that is not the user's own says whether it is right."""

_MOST = 0.9
_FENCED = re.compile(r"```(?:json)?\s*(.*?)\s*```", re.DOTALL)
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')
_SHORT_ANSWER, _SHORT_FIELD = 3, 20
"""In words."""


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


class Task:
    """Answers and references come without their reasoning. One that does not fit the task is matched as text."""

    def score(self, answer: str, reference: str, is_cut: bool = False) -> Scores:
        return {"exact_match": bool(answer) and answer == reference}  # what never ends its reasoning says nothing

    def details(self, answers: list[str], references: list[str]) -> dict[str, Any]:
        """Scores that are not a mean over rows."""
        return {}


class NumberTask(Task):
    def score(self, answer: str, reference: str, is_cut: bool = False) -> Scores:
        scores, given, expected = super().score(answer, reference), final_number(answer), final_number(reference)
        # The last number before a cut need not be the final one, nor whole.
        is_final = given is not None and (not is_cut or (given.is_marked and bool(given.after.strip(".,/"))))
        is_right = scores["exact_match"] or bool(given and expected and is_final and are_equal(given, expected))
        return {"final_number": is_right} | scores


def _fields(text: str) -> dict[str, Any]:
    value = json_value(text)
    return {name: part for name, part in flatten(value).items() if part is not None} if isinstance(value, dict) else {}


def right_fields(answer: str, reference: str) -> dict[str, bool]:
    """For each field of the reference."""
    given = _fields(answer)
    return {name: given.get(name) == value for name, value in _fields(reference).items()}


class JsonTask(Task):
    def score(self, answer: str, reference: str, is_cut: bool = False) -> Scores:
        scores, value, expected = super().score(answer, reference), json_value(answer), json_value(reference)
        if expected is None:
            return {"json_equal": scores["exact_match"]} | scores
        return {"json_equal": value == expected, "json_valid": value is not None} | scores

    def details(self, answers: list[str], references: list[str]) -> dict[str, Any]:
        given, wanted, right = Counter[str](), Counter[str](), Counter[str]()
        for fields, expected in zip(map(_fields, answers), map(_fields, references), strict=True):
            given.update(fields.keys())
            wanted.update(expected.keys())
            right.update(name for name, value in expected.items() if fields.get(name) == value)
        scores = {
            name: {"precision": right[name] / given[name] if given[name] else None, "recall": right[name] / count}
            for name, count in wanted.most_common()
        }
        return {"fields": scores} if scores else {}


def _ends_in_a_number(text: str) -> bool:
    number = final_number(text)
    return number is not None and not re.search(r"\w", number.after)


def _most(fits: list[bool]) -> bool:
    return sum(fits) >= _MOST * len(fits)


def choose_task(references: list[str]) -> Task:
    if _most([json_value(text) is not None for text in references]):
        return JsonTask()
    return NumberTask() if _most(list(map(_ends_in_a_number, references))) else Task()


def _words(text: str) -> int:
    return len(WORD.findall(text))


def _is_terse(text: str) -> bool:
    if json_value(text) is None:
        return _words(text) <= _SHORT_ANSWER
    return all(_words(field) <= _SHORT_FIELD for field in _JSON_STRING.findall(text))


def are_exact(answers: list[str]) -> bool:
    """Labels, a few words, or JSON with short fields. Other answers could be worded in many ways."""
    counts = Counter(answers)
    has_labels = are_labels(len(counts), len(answers), max(map(_words, counts)))
    return _most([(has_labels and counts[text] > 1) or _is_terse(text) for text in answers])
