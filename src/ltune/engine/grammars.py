"""Constrained decoding with llguidance: JSON that fits a schema, or tool calls, inside the template's own tags."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import regex
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer
from numpy.typing import NDArray

from ltune.engine.replies import CONTENT, REASONING, Replies, sample_calls
from ltune.engine.tool_calls import ANNOTATIONS, NAME, CallSyntax, Pairs, Spelling, alternatives, common_prefix
from ltune.errors import UserError, first_line, require

Schema = dict[str, Any]

_WHITE_SPACE = r"[\x20\x0A\x0D\x09]{1,20}"
"""Enough for indented JSON. Without a limit, a model that has nothing to say would never end."""
_ANY_TEXT = "/(?s:.*)/"
_NO_PARAMETERS: Schema = {"additionalProperties": False}
_TEXT_KEYWORDS = {"type", "minLength", "maxLength", "pattern", *ANNOTATIONS}


class Matcher:
    """One answer's place in a grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    def forbidden(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        if self._matcher.is_error():
            raise UserError(f"The schema is too complex to follow: {self._matcher.get_error().splitlines()[0]}")
        return allowed == 0

    def accept(self, token: int) -> None:
        self._matcher.consume_token(token)


class Grammar:
    def __init__(self, tokenizer: LLTokenizer, source: str) -> None:
        self.source, self._start = source, LLMatcher(tokenizer, source, log_level=0)
        if self._start.is_error():
            reason = regex.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", self._start.get_error())
            reason = regex.sub(r"(?s)^regex parse error:\s+([^\n]*).*?\nerror: ", r"in the pattern \1, ", reason)
            raise UserError(f"The schema cannot be enforced: {first_line(ValueError(reason))}")

    def matcher(self) -> Matcher:
        return Matcher(self._start.deep_copy())


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class _Rules:
    """A grammar in Lark's form, as it is put together. Each method gives an expression."""

    def __init__(self, special: dict[str, int]) -> None:
        self._special, self.lines = special, list[str]()

    def rule(self, expression: str, kind: str = "rule") -> str:
        """Under a name in capitals it is one lexeme. A lazy one is too, and ends as early as it can."""
        name = f"{kind}{len(self.lines)}"
        self.lines.append(f"{name}[lazy]: {expression}" if kind == "lazy" else f"{name}: {expression}")
        return name

    def _pieces(self, text: str) -> list[str]:
        return list(filter(None, regex.split(r"(\L<special>)", text, special=[*self._special, "\0"])))

    def literal(self, text: str) -> str:
        """A character at a time, since the lexer never goes back. It takes a special token by its id alone."""
        parts: list[str] = []
        for piece in self._pieces(text):
            parts += [f"<[{self._special[piece]}]>"] if piece in self._special else map(_quoted, piece)
        return " ".join(parts) or '""'

    def until(self, text: str, ending: str) -> str:
        """Text that matches a pattern, up to the first `ending` and through it."""
        first = self._pieces(ending)[0]
        first = "" if first in self._special else first
        # No text holds a special token, and the white space before one is no end yet.
        lexeme = self.rule(f"({text}) {_quoted(first)}", "lazy" if first.strip() else "TEXT")
        return f"{lexeme} {self.literal(ending.removeprefix(first))}"

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': {'whitespace_pattern': _WHITE_SPACE}})}")


def _either(expressions: list[str]) -> str:
    return f"({' | '.join(expressions)})"


def _raw_text(rules: _Rules, schema: Schema, ending: str, is_strict: bool) -> str:
    """A string that stands without JSON's quotes and escapes."""
    if "enum" in schema:
        return rules.until(" | ".join(map(_quoted, schema["enum"])), ending)
    unknown = sorted(schema.keys() - _TEXT_KEYWORDS)
    require(not (unknown and is_strict), f"This template writes strings raw, where {unknown} cannot be enforced.")
    text = f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"
    if pattern := schema.get("pattern"):
        start, end = ("" if is_anchored else "(?s:.*)" for is_anchored in (pattern[0] == "^", pattern[-1] == "$"))
        inner = regex.sub(r"(?<!\\)/", r"\\/", pattern.removeprefix("^").removesuffix("$"))
        text += f" & /{start}(?:{inner}){end}/"
    return rules.until(text, ending)


def _values(
    rules: _Rules, pairs: Pairs, schema: Schema, parameters: Schema, is_strict: bool
) -> Iterator[tuple[Spelling, str, str]]:
    """The ways to write one argument: each one's spelling, its value, and the part of the spelling that ends it."""
    choices = [] if pairs.escapes else alternatives(schema, parameters)
    texts = [choice for choice in choices if choice.get("type") == "string"]
    ending = common_prefix(pairs.text.next, pairs.text.last)
    for text in texts:
        yield pairs.text, _raw_text(rules, text, ending, is_strict), ending
    others = [choice for choice in choices if choice not in texts]
    if others or not texts:
        shared = {key: parameters[key] for key in ("$defs", "definitions") if key in parameters}
        yield pairs.other, rules.json(shared | ({"anyOf": others} if texts else schema)), ""


def _pairs(rules: _Rules, syntax: CallSyntax, pairs: Pairs, head: str, parameters: Schema, is_strict: bool) -> str:
    """The arguments in the schema's order. Each rule is made of the one for the arguments after it."""
    later, required = "", False
    for key, schema in reversed(parameters.get("properties", {}).items()):
        forms = []
        for spelling, value, ending in _values(rules, pairs, schema, parameters, is_strict):
            ways = [f"{rules.literal(spelling.next.removeprefix(ending))} {later}"] if later else []
            if not required:
                ways.append(rules.literal(spelling.last.removeprefix(ending)))
            forms.append(f"{rules.literal(key + spelling.before)} {value} {_either(ways)}")
        given = " | ".join(forms)
        is_required = key in parameters.get("required", ())
        later = rules.rule(given if is_required or not later else f"{given} | {later}")
        required |= is_required
    ways = [f"{rules.literal(head + pairs.first)} {later}"] if later else []
    return _either(ways if required else [*ways, rules.literal(head + syntax.empty)])


def _call(rules: _Rules, syntax: CallSyntax, start: str, function: Schema) -> str:
    """`start` is the block's opening, or the separator."""
    head, parameters = start.replace(NAME, function["name"]), function.get("parameters") or _NO_PARAMETERS
    if syntax.sorts_keys:  # the model was trained on that order, and would have to skip what it is asked for too soon
        parameters = parameters | {"properties": dict(sorted(parameters.get("properties", {}).items()))}
    if syntax.pairs:
        return _pairs(rules, syntax, syntax.pairs, head, parameters, bool(function.get("strict")))
    before, _, after = syntax.empty.replace(NAME, function["name"]).rpartition("{}")
    arguments = rules.json({"type": "object"} | parameters)
    return f"{rules.literal(head + before)} {arguments} {rules.literal(after)}"


class Grammars:
    def __init__(self, replies: Replies, stop_ids: tuple[int, ...]) -> None:
        self._replies, self._stop_ids, self._tokenizer = replies, stop_ids, replies.encoder.tokenizer

    @cached_property
    def _library(self) -> LLTokenizer:
        try:
            return from_tokenizer(self._tokenizer.library, eos_token=list(self._stop_ids))
        except ValueError:
            raise UserError("Only a fast tokenizer that can write any byte can follow a schema. Go without.") from None

    def _framed(self, rules: _Rules, body: str, mark: str, variables: dict[str, Any] | None, **parts: Any) -> str:
        """`body` in the place that `mark` has in an answer with these parts, after reasoning if there may be any."""
        replies, closing = self._replies, self._replies.tags.after_reasoning
        before, _, after = replies.sample(variables, **parts).rpartition(mark)
        opening, reasons, rest = replies.sample(variables, reasoning_content=REASONING, **parts).partition(REASONING)
        lead = rules.literal(before)
        if reasons and closing in rest:
            thought = f"{rules.literal(opening.rstrip())} {rules.until(_ANY_TEXT, closing)}"
            between = rules.literal(rest.rpartition(mark)[0].partition(closing)[2])
            if before.lstrip().startswith(opening.strip()) and closing in before:  # every answer has the block
                lead = f"{thought} {_either([between, rules.literal(before.partition(closing)[2])])}"
            else:
                lead = _either([lead, f"{thought} {between}"])
        return f"{lead} {body} {rules.literal(after)}"

    def _calls(self, rules: _Rules, functions: list[Schema], is_parallel: bool, variables: Schema | None) -> str:
        syntax = self._replies.syntax
        require(syntax, "This model's template writes no tool calls that can be read, so none can be required.")
        assert syntax
        opening = syntax.opening.lstrip()
        block = _either([_call(rules, syntax, opening, function) for function in functions])
        if is_parallel and syntax.separator is not None:
            block += f" {_either([_call(rules, syntax, syntax.separator, function) for function in functions])}*"
        block += f" {rules.literal(syntax.closing)}"
        return self._framed(rules, block, syntax.sample.lstrip(), variables, tool_calls=sample_calls([{}]))

    def build(
        self,
        schema: Schema | None,
        functions: list[Schema] | None = None,
        is_parallel: bool = True,
        variables: dict[str, Any] | None = None,
    ) -> Grammar:
        """For content that fits `schema`, or calls to `functions`, or either. `variables` are the template's."""
        markers = self._tokenizer.markers
        rules = _Rules({text: token for token, text in markers.items() if self._library.is_special_token(token)})
        answers = []
        if schema is not None:
            answers.append(self._framed(rules, rules.json(schema), CONTENT, variables, content=CONTENT))
        if functions:
            try:
                answers.append(self._calls(rules, functions, is_parallel, variables))
            except (TypeError, AttributeError, RecursionError):
                raise UserError("The parameters of a tool are not the JSON schema of an object.") from None
        return Grammar(self._library, "\n".join([f"start: {' | '.join(answers)}", *rules.lines]))
