"""What a template writes is parsed back, and is what its grammar allows. The templates are real ones, from TRL."""

import json
import re
from enum import StrEnum
from functools import cache
from importlib.resources import files
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest

from ltune.config.files import parse_config
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import Conversation
from ltune.data.tokens.encode import Encoder
from ltune.engine.grammars import Grammars
from ltune.engine.replies import Replies
from ltune.errors import UserError
from tests.support.models import tiny
from tests.support.runs import slow

FOLDER = files("trl") / "chat_templates"
KINDS = [
    *("qwen3", "qwen3_5_think", "qwen3_coder_v2", "glm4moe", "gemma4", "gptoss", "llama3_1", "mistral_large_4"),
    *("deepseekv4_1_flash", "lfm2_2_5", "olmo3_instruct", "inkling", "muse_spark", "laguna"),
    *("deepseekv3_v5_training", "nemotron_3_nano"),
]
"""One for each syntax of calls."""
ALL = sorted(path.name.removesuffix(".jinja") for path in FOLDER.iterdir() if path.name.endswith(".jinja"))
TEMPLATES = [
    *KINDS,
    "qwen3_5_think+",
    "glm4moe+",
    "mistral_large_4+",
    *slow(*(name for name in ALL if name not in KINDS)),
]
NEED_A_PROCESSOR = ("idefics", "llava", "smolvlm")
_MARKERS = re.compile(
    r"<[|\N{FULLWIDTH VERTICAL LINE}][^<>\s]+>|<[^<>\s]+\|>|\[/?INST\]|<(?:start|end)_of_\w+>|</assistant>"
)
PROPERTIES = {
    "code": {"type": "string", "maxLength": 60},
    "zip": {"type": "string", "pattern": "^[0-9]{4}$"},
    "days": {"type": "integer", "minimum": 0, "maximum": 9},
    "where": {"type": "object", "properties": {"at": {"enum": [[1, "a, b: c", None]]}}, "additionalProperties": False},
    "exact": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["C", "F"]},
}
PARAMETERS = {
    "type": "object",
    "properties": {name: schema | {"description": name} for name, schema in PROPERTIES.items()},
    "required": ["zip", "exact"],
    "additionalProperties": False,
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
FUNCTIONS = [
    {"name": "look_up", "description": "a", "parameters": PARAMETERS},
    {"name": "look", "description": "b", "parameters": NOTHING},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
ARGUMENTS = {"code": "  if a < b:\n\tf(\"é\\n\", '{')", "zip": "1450", "days": 7}
ARGUMENTS |= {"where": {"at": [1, "a, b: c", None]}, "exact": False, "unit": "F"}
FULL, EMPTY = (
    {"type": "function", "function": {"name": name, "arguments": arguments}}
    for name, arguments in (("look_up", ARGUMENTS), ("look", {}))
)
CONTENT, REASONING = "It is {7} <b>to=be</b>.\n\nOr not.", "Let me\nsee."


@cache
def replies_of(name):
    """With a plus after the name, its tags are tokens too, as they are in its own tokenizer."""
    path = FOLDER / f"{name.rstrip('+')}.jinja"
    words = {"chat_template": str(path), "add_tokens": sorted(set(_MARKERS.findall(path.read_text())))}
    if name.endswith("+"):
        words["add_tokens"] += re.findall(
            r"</?(?:think|tool_call|arg_key|arg_value)>|\[/?[A-Z_]{4,}\]", path.read_text()
        )
    words["chat_template_kwargs"] = {"enable_thinking": True}
    try:
        return Replies(
            Encoder(parse_config({"model": {"name_or_path": str(tiny())}, "data": {"train": "a"}, "tokenizer": words}))
        )
    except UserError:
        if not name.startswith(NEED_A_PROCESSOR):
            raise
    pytest.skip("it cannot write a chat of plain texts")


def written(replies, content="", reasoning="", calls=()):
    """The prompt and the answer's tokens, or None if the template cannot write it."""
    question, answer = {"role": "user", "content": "Q"}, {"role": "assistant", "content": content}
    calls = [call | {"id": f"call0000{number}"} for number, call in enumerate(calls)]
    answer |= {key: value for key, value in (("reasoning_content", reasoning), ("tool_calls", calls)) if value}
    for tools in (TOOLS, None) if calls else (None,):
        try:
            return replies.encoder.dialogue(Conversation([question, answer], tools)).turn([question], answer)
        except BadRow:
            continue
    return None


@pytest.mark.parametrize("name", TEMPLATES)
def test_an_answer_is_parsed_back_whole_and_streamed(name):
    replies, parsed = replies_of(name), 0
    answers = [(c, r, calls) for c in ("", CONTENT) for r in ("", REASONING) for calls in ([], [FULL], [EMPTY, FULL])]
    for content, reasoning, calls in answers[1:]:
        if not (turn := written(replies, content, reasoning, calls)):
            continue
        text = replies.encoder.tokenizer.decode(turn[1][:-1])
        if name.startswith("gptoss") and calls and content:  # the template writes it as reasoning
            content, reasoning = "", content
        if name.startswith("cohere") and reasoning:  # which is not in the text
            continue
        message = replies.message(turn[0], text, TOOLS)
        assert [message.get(key, "") for key in ("content", "reasoning_content")] == [content, reasoning], text
        assert message.get("tool_calls", []) == calls, text
        for length in range(len(text) + 1):
            settled = replies.settled(turn[0], text[:length], TOOLS)
            assert all(message[key].startswith(value) for key, value in settled.items()), text[:length]
        assert calls or settled["content"].startswith(content[:5])
        parsed += 1
    assert parsed
    assert replies.reads_calls == bool(written(replies, calls=[EMPTY]))
    assert replies.reads_calls or name not in KINDS


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "glm4moe", "gemma4", "mistral_large_4"])
def test_text_after_a_call_and_a_malformed_call_stay(name):
    replies = replies_of(name)
    prompt, span = written(replies, calls=[FULL])
    text = replies.encoder.tokenizer.decode(span[:-1])
    broken = text.rpartition("</think>")[2].strip()[:-30]
    for rest in ("Done.", broken):
        message = replies.message(prompt, f"{text}\n{rest}", TOOLS)
        assert (message["tool_calls"], message["content"]) == ([FULL], rest.strip())


def test_a_call_is_read_in_other_spellings_but_never_from_bare_json():
    replies = replies_of("qwen3")
    prompt, line = written(replies, calls=[EMPTY])[0], json.dumps(EMPTY["function"])
    for text in ('<tool_call>{"parameters":"{}","name":"look"}</tool_call>', f"<tool_call>\n{line}"):
        assert replies.message(prompt, text, TOOLS)["tool_calls"] == [EMPTY]
    call, bare = (replies.reply(prompt, text, Conversation([], TOOLS)) for text in (f"<tool_call>{line}", line))
    assert (call.text, bare.calls) == (line, [])
    assert bare.text != call.text


def test_bare_calls_are_scored_only_where_they_are_served():
    replies, line = replies_of("llama3_1"), json.dumps(EMPTY["function"])
    for tools in (TOOLS, None):
        chat = Conversation([{"role": "assistant", "content": "", "tool_calls": [EMPTY]}], tools)
        assert (
            bool(replies.reply([5], line, chat).calls)
            == ("tool_calls" in replies.message([5], line, tools))
            == bool(tools)
        )


def wander(grammar, stop_ids, seed, closing):
    """Random tokens that the grammar allows. Any reasoning ends soon."""
    matcher, draw, ids = grammar.matcher(), np.random.default_rng(seed), []
    while not (ids and ids[-1] in stop_ids):
        allowed = np.flatnonzero(~matcher.forbidden())
        ends_reasoning = closing and len(allowed) > 200 and matcher._matcher.validate_tokens(closing) == len(closing)
        for token in closing if ends_reasoning else [int(draw.choice(allowed))]:
            ids.append(token)
            matcher.accept(token)
        closing = None if ends_reasoning else closing
        assert len(ids) < 5000
    return ids[:-1]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_grammar_allows_what_the_template_writes_and_only_what_fits(name):
    replies = replies_of(name)
    tokenizer, stop_ids = replies.encoder.tokenizer, replies.encoder.vocabulary(True).stop_ids
    grammars, prompt = Grammars(replies, stop_ids), written(replies, "a")[0]
    simple = {"type": "function", "function": {"name": "look_up", "arguments": {"zip": "1450", "days": 7, "exact": 0}}}
    cases = [(grammars.build(PARAMETERS), {"content": json.dumps(ARGUMENTS, ensure_ascii=False, indent=2)})]
    if replies.reads_calls:
        numeric = PARAMETERS | {"properties": PARAMETERS["properties"] | {"exact": {"type": "integer"}}}
        grammar = grammars.build(None, [FUNCTIONS[0] | {"parameters": numeric}, FUNCTIONS[1]])
        cases += [(grammar, {"calls": calls}) for calls in ([EMPTY], [EMPTY, EMPTY])]
        if not (replies.syntax.pairs and replies.syntax.pairs.escapes):  # their strings are then JSON's
            cases.append((grammar, {"calls": [simple]}))
    for grammar, parts in cases:
        for turn in filter(None, (written(replies, reasoning=text, **parts) for text in ("", REASONING))):
            matcher = grammar.matcher()
            for place, token in enumerate(turn[1]):
                assert not matcher.forbidden()[token], tokenizer.decode(turn[1][: place + 1])
                matcher.accept(token)

    closing = tokenizer.encode(replies.tags.after_reasoning)
    grammar = grammars.build(PARAMETERS, FUNCTIONS if replies.reads_calls else None, is_parallel=False)
    for seed in range(6):
        ids = wander(grammar, stop_ids, seed, closing)
        message = replies.message(prompt, tokenizer.decode(ids), TOOLS)
        if "tool_calls" in message:
            (function,) = (call["function"] for call in message["tool_calls"])
            jsonschema.validate(function["arguments"], PARAMETERS if function["name"] == "look_up" else NOTHING)
        else:
            jsonschema.validate(json.loads(message["content"]), PARAMETERS)


class Team(StrEnum):
    BILLING = "billing"
    SEVEN = "7"


class Ticket(pydantic.BaseModel):
    """Its schema has `$ref`, `anyOf` and an `enum` without a type."""

    team: Team
    note: Annotated[str, pydantic.Field(max_length=3)] | None
    kind: Literal["number", "name"] | None
    level: Literal[1, "", "high"]
    tags: Literal["all"] | Annotated[list[Team], pydantic.Field(max_length=2)]


@pytest.mark.parametrize("name", ["qwen3_5_think", "glm4moe+", "gemma4", "lfm2_2_5", "olmo3_instruct"])
def test_a_required_call_fits_a_pydantic_model(name):
    replies = replies_of(name)
    tokenizer, stop_ids = replies.encoder.tokenizer, replies.encoder.vocabulary(True).stop_ids
    function = {"name": "file", "parameters": Ticket.model_json_schema(), "strict": True}
    grammar = Grammars(replies, stop_ids).build(None, [function], is_parallel=False)
    prompt, closing, tickets = written(replies, "a")[0], tokenizer.encode(replies.tags.after_reasoning), []
    for seed in range(24):
        message = replies.message(prompt, tokenizer.decode(wander(grammar, stop_ids, seed, closing)), [function])
        tickets.append(Ticket(**message["tool_calls"][0]["function"]["arguments"]))
    assert {ticket.team for ticket in tickets} == set(Team)
    assert {ticket.kind for ticket in tickets} == {"number", "name", None}
    assert {ticket.level for ticket in tickets} == {1, "", "high"}
