"""The number that an answer ends on. It is understood whole or not at all: 4 is no part of 3/4, 3:04 or 2^4.

math-verify reads and compares LaTeX. It is not asked to find the number, since it passes over what it cannot read and
takes an earlier one, nor to compare plain numbers, which it rounds.
"""

import cmath
import threading
from contextlib import suppress
from fractions import Fraction
from itertools import accumulate
from typing import Any, NamedTuple

import regex

from ltune.scores.units import Unit, read_unit

_MARK = "####"
_SECONDS = 5
_SCALE = r"(?i:thousand|million|billion|trillion)\b|[百千万亿億]"
_FORMULA = regex.compile(r"[\d+^/-]|\\(?!text)")
_MINUS = regex.compile(r"[\N{MINUS SIGN}\p{Dash_Punctuation}]")
_CURRENCY = regex.compile(r"\\?(\p{Currency_Symbol})")
_LATEX_UNIT = regex.compile(r"\\(?:text|mathrm|mbox|circ|%).*|\\\$|(?<=^[-\d.,]+) [a-zA-Z/]+$")
_END_OF_MATH = regex.compile(r"^\s*(?:\$+|\\[)\]])")
_BOXED = regex.compile(r"\\boxed\s*(\{((?:[^{}]++|(?1))*+)\})")
_MATH = regex.compile(r"(?|\$+(?!\s)([^$\n]*[\\^][^$\n]*)(?<![\s\\])\$+(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\])", regex.S)
_TERM = regex.compile(
    r"""
    (?: (?<![a-zA-Z\d)]) - )?  (?: (?<![\w.]) \. (?=\d) )?
    (?: [a-zA-Z\p{N}π√{}] | \\(?=[a-zA-Z])
      | (?<=[a-zA-Z\d]) [-+_] (?=\d)                          # 1e-5, label_1
      | (?<=\d) [.,:'’/⁄\p{Zs}] (?=\p{N})                     # 1,250.50, 3/4, 3:45, 2 1/2
      | (?<=\d) [,;]\  (?=[-\d.,;\ ]++\W?$)                   # a list at the end
    )++
    """,  # noqa: RUF001
    regex.VERBOSE,
)
_AFTER_OPERATOR = regex.compile(
    r"(?<=[+×÷^/√±] *[({]?|[a-zA-Z]\(|[\d)] *(?:\*+|[x·]) *|\S *- +|[\d)] *-|\\[a-z]+ *|(?i:minus|negative) )"  # noqa: RUF001
)
_AFTER_INEQUALITY = regex.compile(r"(?<=(?:[<≤≥≠]|[<>!]=|\S +>) *|(?:^|\s|(?<![\w</])[a-zA-Z])>)")
"""Not after an arrow, a tag or Markdown's mark of a quotation."""
_BEFORE_OPERATOR = regex.compile(rf"\^| *(?:[+×÷/]|[-*] ) *[(\d]| ?(?:{_SCALE})")  # noqa: RUF001
_SPELLINGS = [
    regex.compile(pattern)
    for pattern in (
        r"(?<sign>-?)(?<whole>[1-9]\d{0,2}(?:[,'’\p{Zs}]\d{3})+|\d*)(?:\.(?<part>\d+))?(?<power>[eE][-+]?\d{1,3})?",  # noqa: RUF001
        r"(?<sign>-?)(?<whole>[1-9]\d{0,2}(?:[.\p{Zs}]\d{3})+|\d+),(?<part>\d+)(?<power>)",
    )
]
"""With a decimal point, or else with a decimal comma."""


class Number(NamedTuple):
    value: Fraction | str
    """Exact, or else LaTeX."""
    is_marked: bool
    """By GSM8K's #### or by a box."""
    after: str
    """The text after it."""
    unit: Unit


def _exact(term: str) -> Fraction | None:
    with suppress(ValueError, ZeroDivisionError):
        if regex.fullmatch(r"-?\d+/\d+", term):
            return Fraction(term)
        for parts in filter(None, (spelling.fullmatch(term) for spelling in _SPELLINGS)):
            whole = "".join(filter(str.isdecimal, parts["whole"]))
            return Fraction(f"{parts['sign']}{whole}.{parts['part'] or ''}{parts['power'] or ''}")
    return None


def _from_latex(latex: str, is_marked: bool, after: str) -> Number:
    inside, outside = _LATEX_UNIT.search(latex), _END_OF_MATH.sub("", after)
    return Number(latex, is_marked, after, read_unit(inside[0] + outside if inside else outside))


def _without_currency(text: str) -> tuple[str, dict[int, str]]:
    """And the symbols that were taken out, by their places in what is left."""
    parts = _CURRENCY.split(text)
    return "".join(parts[::2]), dict(zip(accumulate(map(len, parts[::2])), parts[1::2], strict=False))


def _unit_of(term: regex.Match, after: str, symbols: dict[int, str]) -> Unit:
    """The word after it, or else the currency symbol beside it. A dollar sign behind it ends a formula: $x = 5$."""
    beside = {place: symbol for place, symbol in symbols.items() if term.start() - 1 <= place <= term.end() + 1}
    is_formula = any(symbol == "$" and place >= term.end() for place, symbol in beside.items())
    unit = read_unit(after)
    return unit if unit.name or is_formula else read_unit("".join(beside.values()) + after)


def final_number(text: str) -> Number | None:
    """What the last box holds, or else the first number after ####, or else the last. None if it is not understood."""
    text = _MINUS.sub("-", text)
    if "\\boxed" in text:
        box = _BOXED.match(text, text.rindex("\\boxed"))
        return box and _from_latex(box[2], True, text[box.end() :])
    _, mark, text = text.rpartition(_MARK)
    for math in _MATH.finditer(text):
        if not regex.search(r"\d", text[: math.start()] if mark else text[math.end() :]):
            return _from_latex(math[1].rpartition("=")[2], bool(mark), text[math.end() :])
    text, symbols = _without_currency(text)
    terms = [term for term in _TERM.finditer(text) if regex.search(r"\p{N}", term[0])]
    if not terms:
        return None
    term = terms[0 if mark else -1]
    is_bound = _AFTER_INEQUALITY.match(text, term.start())
    if is_bound or _AFTER_OPERATOR.match(text, term.start()) or _BEFORE_OPERATOR.match(text, term.end()):
        return None
    value = term[0] if "\\" in term[0] else _exact(term[0])
    after = text[term.end() :]
    return None if value is None else Number(value, bool(mark), after, _unit_of(term, after, symbols))


def are_equal(answer: Number, reference: Number) -> bool:
    if not answer.unit.agrees_with(reference.unit):
        return False
    if isinstance(answer.value, Fraction) and isinstance(reference.value, Fraction):
        return answer.value == reference.value
    spellings = ["".join(str(number.value).split()) for number in (answer, reference)]
    if not all(_FORMULA.search(text) and not regex.search(_SCALE, text) for text in spellings):
        return spellings[0] == spellings[1]  # it would take a word for a product of letters, and million for a unit
    import math_verify  # it takes a second, which plain numbers need not pay

    seconds = _SECONDS if threading.current_thread() is threading.main_thread() else None  # it uses a signal

    def read(value: Fraction | str) -> list[Any]:
        latex = "\\boxed{" + str(value).replace("\\%", "") + "}"
        return math_verify.parse(latex, [math_verify.LatexExtractionConfig()], "no_fallback", "first_match", seconds)

    expected, given = read(reference.value), read(answer.value)
    if not math_verify.verify(expected, given, timeout_seconds=seconds):
        return False
    with suppress(TypeError, OverflowError):  # such as a set
        return cmath.isclose(complex(expected[0]), complex(given[0]), rel_tol=1e-6)  # to it, all tiny numbers are 0
    return True
