"""The masking rule on the models' own templates, read in place from the trl package."""

import copy
import importlib.util
import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import chain, product
from pathlib import Path
from unittest.mock import patch

import pytest
import transformers

from ltune.config import Config, DataConfig, ModelConfig, TokenizerConfig
from ltune.data.reading.rows import BadRow
from ltune.data.shapes.messages import read_conversation
from ltune.data.tokens.encode import Encoder
from ltune.data.tokens.template import ChatTemplate
from ltune.data.tokens.truncation import truncate
from ltune.reports.summary import spans
from tests.support.models import tiny
from tests.support.reference import DOCS
from tests.support.runs import chat

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NEEDS_CONTENT_PARTS = ("idefics", "llava", "smolvlm.")
NAMES = sorted(
    p.stem for p in FOLDER.glob("*.jinja") if "training" not in p.name and not p.name.startswith(NEEDS_CONTENT_PARTS)
)
MARKER = re.compile(
    r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|</?(?:think|assistant|user|tool_call|\w+_of_\w+)>|\[/?[A-Z_]{4,}\]"
)

TOOL = {
    "name": "weather",
    "description": "Looks it up.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string", "description": "Where."}},
        "required": ["city"],
    },
}
CALL = {"type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}
CASES = {
    "single turn": chat("First question", "First answer")["messages"],
    "multi-turn": chat("First question", "First answer", "Second question", "Second answer")["messages"],
    "system": chat("First question", "First answer", "Second question", "Second answer", system="Be brief")["messages"],
    "reasoning": [
        {"role": "user", "content": "First question"},
        {"role": "assistant", "content": "First answer", "reasoning_content": "Some thought"},
    ],
    "inline reasoning": chat("First question", "<think>\nSome thought\n</think>\n\nFirst answer")["messages"],
    "tools": [
        {"role": "user", "content": "First question"},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "content": "Sunny"},
        {"role": "assistant", "content": "First answer"},
    ],
}
PHRASES = ("Some thought", "Oslo", "First answer", "Second answer")
CONTEXT = ("Be brief", "First question", "Second question", "Sunny")


@cache
def encoder(name):
    path = FOLDER / f"{name}.jinja"
    options = TokenizerConfig(chat_template=str(path), add_tokens=sorted(set(MARKER.findall(path.read_text()))))
    return Encoder(Config(ModelConfig(str(tiny(chat=False))), DataConfig("unused", cutoff_len=9999), options))


def encode(name, case):
    conversation = read_conversation(CASES[case], [TOOL] * (case == "tools"))
    return conversation, encoder(name).encode(conversation).example


def trained_spans(name, case):
    """Each span's text, after the tokens that come before it."""
    found = []
    for sequence in encode(name, case)[1]:
        before = []
        for trained, ids in spans(sequence):
            found += [(before, ids, encoder(name).tokenizer.decode(ids))] * trained
            before = before + ids
    return found


@cache
def is_right(name, case):
    """False if the case is refused. It fails if the case is accepted and wrong."""
    try:
        (messages, tools, *_), found = encode(name, case)[0], trained_spans(name, case)
    except BadRow as fault:
        assert re.match("the template.* (drops|refuses|skips|gives)", str(fault))
        assert "tokenizer.chat_template" in str(fault)
        return False
    library, stops = encoder(name).tokenizer.library, encoder(name).vocabulary(True).stop_ids
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    assert len(found) == len(answers)
    for index, (before, ids, text) in zip(answers, found, strict=True):
        assert before == library.apply_chat_template(
            messages[:index], tools=tools, add_generation_prompt=True, return_dict=False
        )
        assert [p for p in PHRASES + CONTEXT if p in text] == [p for p in PHRASES if p in str(messages[index])]
        assert all(phrase in library.decode(before) for phrase in CONTEXT if phrase in str(messages[:index]))
        assert ids[-1] in stops
        assert not set(ids[:-1]) & set(stops)
        if library.decode(before).rstrip().endswith("<think>"):
            assert "<think>" not in text
            assert text.count("</think>") == 1
            assert "answer" not in text.partition("</think>")[0]
    return True


@pytest.mark.parametrize("name", NAMES)
def test_each_case_is_right_or_refused_and_plain_chat_is_right(name):
    results = {case: is_right(name, case) for case in CASES}
    assert results["single turn"]
    assert results["multi-turn"]


@pytest.mark.slow
def test_the_docs_give_the_counts():
    if f"transformers {transformers.__version__}" not in (DOCS / "data.md").read_text():
        pytest.skip("the docs count them on another version")
    counts = Counter(case for name in NAMES for case in CASES if is_right(name, case))
    rows = [f"| {case} | {counts[case]} | {len(NAMES) - counts[case]} |" for case in CASES]
    assert "\n".join(rows) in (DOCS / "data.md").read_text()


@pytest.mark.parametrize(
    ("name", "case", "expected"),
    [
        ("llama3_1", "single turn", ["First answer<|eot_id|>"]),
        ("phi3", "multi-turn", ["First answer<|end|>", "Second answer<|end|>"]),
        ("phi4_mini", "single turn", ["First answer<|end|>"]),
        ("gemma", "single turn", ["First answer<end_of_turn>"]),
        ("cohere2", "single turn", ["First answer<|END_RESPONSE|><|END_OF_TURN_TOKEN|>"]),
        ("glm4moe", "single turn", ["\n<think></think>\nFirst answer<|user|>"]),
        ("gptoss", "single turn", ["<|channel|>final<|message|>First answer<|return|>"]),
        ("qwen3", "single turn", ["<think>\n\n</think>\n\nFirst answer<|im_end|>"]),
        ("olmo3_think", "single turn", ["\n</think>\n\nFirst answer</s>"]),
        (
            "deepseek_r1_distill",
            "inline reasoning",
            ["Some thought\n</think>\n\nFirst answer<\uff5cend▁of▁sentence\uff5c>"],
        ),
    ],
)
def test_known_spans(name, case, expected):
    assert [text for _, _, text in trained_spans(name, case)] == expected


def test_a_call_ends_in_its_own_stop_token():
    assert trained_spans("gptoss", "tools")[0][2].endswith("<|call|>")
    assert trained_spans("glm4moe", "tools")[0][2].endswith("</tool_call><|observation|>")


def test_only_a_template_that_rewrites_turns_splits_a_conversation():
    assert [len(encode(name, "multi-turn")[1]) for name in ("gemma", "qwen2_5", "qwen3", "gptoss")] == [1, 1, 2, 2]


def test_a_refusal_says_what_the_template_loses():
    with pytest.raises(BadRow, match="System role not supported"):
        encode("gemma", "system")
    with pytest.raises(BadRow, match=r"drops the tool definitions.*chatml"):
        encode("smollm2", "tools")


def long_chat():
    """Plain turns, then a loop of tool calls, then plain turns again."""
    turns = [[*chat(f"Question {n}", f"Answer {n}")["messages"]] for n in range(9)]
    loop = [message for _ in range(3) for message in CASES["tools"][1:3]]
    return turns, [*chain(*turns[:4]), turns[4][0], *loop, turns[4][1], *chain(*turns[5:])]


def assert_long_chats_follow_the_rule(name):
    built, (turns, with_calls) = copy.copy(encoder(name)), long_chat()
    chats = [read_conversation([*chain(*turns * 2)])] + [read_conversation(with_calls, [TOOL])] * is_right(
        name, "tools"
    )
    for conversation, side, train_on in product(chats, ("right", "left"), ("responses", "all")):
        cutoff = len(built.prompt(conversation._replace(messages=conversation.messages[:1]))[1]) + 90
        data = DataConfig("unused", cutoff_len=cutoff, truncation=side, train_on=train_on)
        built.config = replace(built.config, data=replace(data, cutoff_len=10**6))
        with patch("ltune.data.tokens.dialogue._FEW_ANSWERS", 10**6):  # the whole history is rendered for each answer
            whole = list(built.encode(conversation).example)
        expected = truncate(whole, data, built.tokenizer.library.bos_token_id, False, 0)
        built.config = replace(built.config, data=data)
        found = built.encode(conversation).example
        assert [(s.ids.tolist(), s.labels.tolist()) for s in found] == [
            (s.ids.tolist(), s.labels.tolist()) for s in expected
        ], (side, train_on)


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "phi3"])
def test_a_long_chat_gets_the_tokens_that_the_rule_gives(name):
    assert_long_chats_follow_the_rule(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_under_every_template(name):
    assert_long_chats_follow_the_rule(name)


@pytest.mark.parametrize(
    ("name", "side", "cutoff"), [("qwen2_5", "right", 10**6), ("qwen3", "right", 256), ("qwen3", "left", 64)]
)
def test_ten_times_the_turns_cost_about_ten_times_the_rendering(name, side, cutoff, monkeypatch):
    built, render, sizes = copy.copy(encoder(name)), ChatTemplate.render, []
    built.config = replace(built.config, data=DataConfig("unused", cutoff_len=cutoff, truncation=side))
    monkeypatch.setattr(ChatTemplate, "render", lambda t, m, *a, **k: sizes.append(len(m)) or render(t, m, *a, **k))
    costs = []
    for count in (30, 300):
        sizes.clear()
        built.encode(read_conversation(chat(*["A question", "An answer"] * count)["messages"]))
        costs.append(sum(sizes))
    assert costs[1] < 13 * costs[0]
