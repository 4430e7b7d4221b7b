"""Tool calls in the syntax of a chat template, which is learned from sample calls that the template writes.

A block of calls is an opening, calls with a separator between them, and a closing. A call is a JSON object that holds
the name, or a name and a JSON object, or a name and pairs of keys and values, as in XML and in Python.
"""

import ast
import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from os.path import commonprefix
from typing import Any, NamedTuple

import regex

from ltune.data.tokens.template import Tools

NAME = "ltunename"
_KEYS, _TEXT, _NUMBER = ("ltunefirst", "ltunesecond"), "ltunetext", 70707
_AWKWARD = "a\\\n\"'b"
_ANY_NAME = r"(?P<name>[\w.:/-]+)"
_NOT_A_VALUE = (ValueError, SyntaxError, RecursionError)
_DECODER = json.JSONDecoder()
_WORDS = {"True": "true", "False": "false", "None": "null"}
_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
ANNOTATIONS = {"description", "title", "default", "examples"}
"""Keywords of a schema that rule out no value."""


class Call(NamedTuple):
    name: str
    arguments: Any


def _pattern(literal: str) -> str:
    """It matches whatever the white space inside, and with any name for the sample's."""
    return r"\s*".join(map(regex.escape, literal.split())).replace(NAME, _ANY_NAME)


def _exact_edges(literal: str) -> str:
    """Beside a raw value, only the template's own white space is not the value's."""
    before, after = literal[: -len(literal.lstrip())], literal[len(literal.rstrip()) :]
    return f"(?:{regex.escape(before)})?{_pattern(literal)}(?:{regex.escape(after)})?"


def common_prefix(first: str, second: str) -> str:
    """It never ends inside a tag, which may be one token."""
    return regex.sub(r"<[^<>]*$|\[[^\[\]]*$", "", commonprefix([first, second]))


def definitions(tools: Tools) -> dict[str, dict[str, Any]]:
    functions = (tool.get("function", tool) for tool in tools or ())
    return {function["name"]: function for function in functions if isinstance(function.get("name"), str)}


def _types_of(value: Any) -> set[str]:
    return {name for name, kinds in _TYPES.items() if type(value) in kinds}


def alternatives(schema: Any, root: dict[str, Any]) -> list[dict[str, Any]]:
    """A schema as a choice of schemas with one type each, if they name any. `root` is what `$ref` points into."""
    rest = dict(schema) if isinstance(schema, dict) else {}
    if "$ref" in rest:
        branches = [reduce(lambda part, key: part.get(key, {}), rest.pop("$ref").split("/")[1:], root)]
    elif len(rest.get("allOf", ())) == 1:
        branches = rest.pop("allOf")
    else:
        branches = rest.pop("anyOf", None) or rest.pop("oneOf", None)
    if branches:
        return [found for branch in branches for found in alternatives(branch | rest, root)]
    named = rest.get("type")
    types = [named] if isinstance(named, str) else named or list(_TYPES)
    if values := [rest.pop("const")] if "const" in rest else rest.get("enum"):
        by_type = {name: [value for value in values if name in _types_of(value)] for name in types}
        return [rest | {"type": name, "enum": own} for name, own in by_type.items() if own]
    return [rest | {"type": name} for name in types] if named or rest.keys() <= ANNOTATIONS else [rest]


def _argument_types(parameters: Any, key: str) -> set[str]:
    """Empty where the tool's schema says nothing, or is malformed."""
    with suppress(KeyError, TypeError, AttributeError, RecursionError):
        return {schema["type"] for schema in alternatives(parameters["properties"][key], parameters)}
    return set()


class Spelling(NamedTuple):
    """The text around one kind of value."""

    before: str
    """From the key to the value."""
    next: str
    """From the value to the next key."""
    last: str
    """From the last value to the end of the call."""


@dataclass(frozen=True)
class Pairs:
    first: str
    """From the name to the first key."""
    text: Spelling
    other: Spelling
    escapes: bool
    """Whether a text is a string literal. Otherwise it stands there as it is."""

    @property
    def quote(self) -> str:
        return (
            self.text.before.removeprefix(self.other.before) if self.text.before.startswith(self.other.before) else ""
        )

    def literal(self, text: str) -> Any:
        """JSON, or Python's form of it, or one with bare keys and the template's own quotes."""

        def as_json(match: Any) -> str:
            if match["raw"] is not None or match["key"]:
                return json.dumps(match["key"] or match["raw"])
            return json.dumps(ast.literal_eval(match[0])) if match["python"] else _WORDS.get(match[0], match[0])

        quote = regex.escape(self.quote) if len(self.quote) > 1 else "(?!)"
        strings = rf"""{quote}(?P<raw>.*?){quote}|"(?:\\.|[^"\\])*"|(?P<python>'(?:\\.|[^'\\])*')"""
        words = r"(?P<key>[\w.-]+)(?=\s*:)|True|False|None"
        return json.loads(regex.sub(f"{strings}|{words}", as_json, text, flags=regex.DOTALL))

    def _value(self, text: str, spelling: Spelling, types: set[str]) -> Any:
        if spelling.before != self.text.before:
            return self.literal(text)
        if self.text.before != self.other.before:
            return self.literal(self.quote + text + self.quote) if self.escapes else text
        with suppress(*_NOT_A_VALUE):  # only the tool tells 7 from "7" here
            value = self.literal(text)
            if not isinstance(value, str) and ("string" not in types or types & _types_of(value)):
                return value
        return text

    def read(self, text: str, at: int, parameters: Any, following: str) -> tuple[dict[str, Any], int] | None:
        """The arguments from the first key on, and where the call ends. `following` matches what may come after it."""
        arguments = {}
        while pair := self._pair(text, at, parameters, following):
            key, arguments[key], end = pair
            at = end.end()
            if end["last"] is not None:
                return arguments, at
        return None

    def _pair(self, text: str, at: int, parameters: Any, following: str) -> tuple[str, Any, Any] | None:
        """A value ends at the first place where it is whole, and where another key or the call's end follows."""
        key = r"(?P<key>[\w.-]+)"
        any_key = f"{key}(?:{_pattern(self.text.before)}|{_pattern(self.other.before)})"
        for spelling in dict.fromkeys((self.text, self.other)):
            if start := regex.match(rf"\s*{key}{_exact_edges(spelling.before)}", text, pos=at):
                ends = (
                    rf"{_exact_edges(spelling.next)}(?=\s*{any_key})|(?P<last>{_exact_edges(spelling.last)}){following}"
                )
                types = _argument_types(parameters, start["key"])
                for end in regex.finditer(ends, text, pos=start.end(), overlapped=True):
                    with suppress(*_NOT_A_VALUE):
                        return start["key"], self._value(text[start.end() : end.start()], spelling, types), end
        return None


@dataclass(frozen=True)
class CallSyntax:
    """Its texts are the template's own, with `NAME` for the tool's name."""

    opening: str
    """From the block's start to the first call's JSON, or else through its name."""
    separator: str | None
    """The same from the end of one call into the next. None if the template writes one call at most."""
    closing: str
    empty: str
    """What is between those for a call without arguments."""
    ending: str
    """What follows the JSON of every call."""
    sorts_keys: bool
    keys: tuple[str, str] | None
    """Of the name and the arguments, if the JSON holds both."""
    pairs: Pairs | None

    @property
    def sample(self) -> str:
        return self.opening + self.empty + self.closing

    @property
    def is_bare(self) -> bool:
        """Nothing but JSON, which could be any answer."""
        return not self.opening.strip()

    def opening_pattern(self) -> str:
        return _pattern(self.opening) + ("" if self.pairs else r"\s*(?=\{)")

    def read(self, text: str, opened: Any, tools: Tools) -> tuple[list[Call], int] | None:
        """The block that starts with this match of `opening_pattern`, and where it ends."""
        closing = rf"\s*{_pattern(self.closing)}" if self.closing.strip() else ""
        separator = "(?!)" if self.separator is None else rf"\s*{_pattern(self.separator)}"
        calls, block, following = [], None, f"(?={closing}|{separator})"
        while opened and (found := self._call(text, opened, tools, following)):
            call, end = found
            calls.append(call)
            if closed := regex.match(closing, text, pos=end):
                block = list(calls), closed.end()
            opened = regex.match(separator if self.pairs else separator + r"\s*(?=\{)", text, pos=end)
        return block

    def _call(self, text: str, opened: Any, tools: Tools, following: str) -> tuple[Call, int] | None:
        with suppress(*_NOT_A_VALUE):
            found = self._of_pairs(text, opened, tools, following) if self.pairs else self._of_json(text, opened)
            if found and isinstance(found[0].name, str) and isinstance(found[0].arguments, dict):
                json.dumps(found[0], ensure_ascii=False, allow_nan=False).encode()  # no NaN, and no half of a surrogate
                return found
        return None

    def _of_json(self, text: str, opened: Any) -> tuple[Call, int] | None:
        value, end = _DECODER.raw_decode(text, opened.end())
        # A model may stop before the closing tag.
        ended = regex.match(rf"\s*{_pattern(self.ending)}|\s*\Z" if self.ending.strip() else "", text, pos=end)
        if not self.keys:
            return ended and (Call(opened["name"], value), ended.end())
        arguments = next((value[key] for key in (self.keys[1], "arguments", "parameters") if key in value), None)
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        return ended and (Call(value.get(self.keys[0]), arguments), ended.end())

    def _of_pairs(self, text: str, opened: Any, tools: Tools, following: str) -> tuple[Call, int] | None:
        assert self.pairs
        name, at = opened["name"], opened.end()
        if ended := regex.match(rf"\s*{_pattern(self.empty)}{following}", text, pos=at):
            return Call(name, {}), ended.end()
        parameters = definitions(tools).get(name, {}).get("parameters")
        first = regex.match(rf"\s*{_pattern(self.pairs.first)}", text, pos=at)
        found = first and self.pairs.read(text, first.end(), parameters, following)
        return found and (Call(name, found[0]), found[1])


Writer = Callable[[list[dict[str, Any]]], str]
"""From the arguments of calls to `NAME` to their block. It is empty if the template cannot write it."""


def _json_around(text: str) -> tuple[int, int, tuple[str, str] | None] | None:
    """Where the JSON of a call without arguments starts and ends, and the keys of its name and arguments."""
    for start in (match.start() for match in regex.finditer(r"\{", text)):
        with suppress(ValueError):
            value, end = _DECODER.raw_decode(text, start)
            names, arguments = [key for key in value if value[key] == NAME], [key for key in value if value[key] == {}]
            return start, end, (names[0], arguments[0]) if names and arguments else None
    return None


def _pairs(write: Writer, opening: str, closing: str) -> Pairs:
    """Each kind of value is seen before another key, and at the end."""
    marks = "|".join((*_KEYS, _TEXT, str(_NUMBER)))
    samples = (write([dict(zip(_KEYS, values, strict=True))]) for values in ((_TEXT, _NUMBER), (_NUMBER, _TEXT)))
    pieces = [regex.split(marks, sample.removeprefix(opening).removesuffix(closing)) for sample in samples]
    (first, before_text, after_text, before_other, last_other), (_, _, after_other, _, last_text) = pieces
    text, other = Spelling(before_text, after_text, last_text), Spelling(before_other, after_other, last_other)
    return Pairs(first, text, other, escapes=_AWKWARD not in write([{_KEYS[0]: _AWKWARD}]))


def learn_syntax(write: Writer) -> CallSyntax | None:
    """None if the template writes no calls, or none that can be read back."""
    one, two, arguments = write([{}]), write([{}, {}]), {_KEYS[0]: _TEXT, _KEYS[1]: _NUMBER}
    sample = write([arguments])
    if NAME not in one:
        return None
    around = _json_around(one) if json.dumps(_KEYS[0]) + ":" in sample.replace(" ", "") else None
    start, end, keys = around or (one.rindex(NAME) + len(NAME),) * 2 + (None,)
    opening, core, tail, separator = one[:start], one[start:end], one[end:], None
    ending = tail
    if two.startswith(one[:end]) and two.endswith(one[start:]) and len(two) > len(one):
        between = two[end : -len(one[start:]) or None]
        ending = common_prefix(tail, between)
        separator = between.removeprefix(ending)
    closing = tail.removeprefix(ending)
    sorts_keys = write([dict(reversed(arguments.items()))]) == sample
    with suppress(ValueError):
        pairs = None if around else _pairs(write, opening, closing)
        syntax = CallSyntax(opening, separator, closing, core + ending, ending, sorts_keys, keys, pairs)
        found = syntax.read(sample, regex.search(syntax.opening_pattern(), sample), None)
        if found and found[0] == [Call(NAME, arguments)]:
            return syntax
    return None
