"""A row means what its author meant: each key is read, harmless, reported or refused."""

import json
import re

import pytest
import yaml

from ltune.errors import UserError
from tests.data.test_formats import shown
from tests.support.runs import chat

SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}}}
ADD = {"name": "add", "description": "Adds."}
OPENAI = {
    "messages": [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "Checking.", "tool_calls": [{"name": "add", "arguments": '{"a": 1}'}]},
        {"role": "tool", "content": '{"sum": 2}'},
        {"role": "assistant", "content": "A", "reasoning_content": "Hm"},
    ],
    "tools": [ADD | {"parameters": SCHEMA}],
}


def turns(key, answerer, *contents):
    return [{"role": ("user", answerer)[n % 2], key: content} for n, content in enumerate(contents)]


VENDORS = {
    "Gemini": {
        "systemInstruction": {"role": "system", "parts": [{"text": "S"}]},
        "contents": turns(
            "parts",
            "model",
            [{"text": "Q"}],
            [{"text": "Checking."}, {"functionCall": {"name": "add", "args": {"a": 1}}}],
            [{"functionResponse": {"name": "add", "response": {"sum": 2}}}],
            [{"text": "Hm", "thought": True}, {"text": "A"}],
        ),
        "tools": [{"functionDeclarations": [ADD | {"parameters": SCHEMA}]}],
    },
    "Bedrock": {
        "schemaVersion": "bedrock-conversation-2024",
        "system": [{"text": "S"}],
        "messages": turns(
            "content",
            "assistant",
            [{"text": "Q"}],
            [{"text": "Checking."}, {"toolUse": {"toolUseId": "t", "name": "add", "input": {"a": 1}}}],
            [{"toolResult": {"toolUseId": "t", "content": [{"json": {"sum": 2}}], "status": "success"}}],
            [{"reasoningContent": {"reasoningText": {"text": "Hm"}}}, {"text": "A"}],
        ),
        "toolConfig": {"tools": [{"toolSpec": ADD | {"inputSchema": {"json": SCHEMA}}}]},
    },
    "Anthropic": {
        "system": "S",
        "messages": turns(
            "content",
            "assistant",
            [{"type": "text", "text": "Q", "cache_control": {"type": "ephemeral"}}],
            [{"type": "text", "text": "Checking."}, {"type": "tool_use", "id": "t", "name": "add", "input": {"a": 1}}],
            [{"type": "tool_result", "tool_use_id": "t", "content": '{"sum": 2}'}],
            [{"type": "thinking", "thinking": "Hm", "signature": "x"}, {"type": "text", "text": "A"}],
        ),
        "tools": [ADD | {"input_schema": SCHEMA}],
    },
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_a_vendors_format_is_the_same_conversation(work, vendor):
    assert shown(work, VENDORS[vendor], **{"data.cutoff_len": 999}) == shown(work, OPENAI, **{"data.cutoff_len": 999})
    assert work.data({"data.train": work.write("a.jsonl", [VENDORS[vendor]])}).readers("train")[0].shape(0).ignored in [
        (),
        ("schemaVersion",),
    ]


def test_ms_swifts_calls_join_the_answer_before_them(work):
    calls = [{"name": "add", "arguments": {"a": n}} for n in (1, 2)]
    question, answer = chat("Q", "A")["messages"]
    for text in ("", "Checking."):
        swift = [
            *[{"role": "assistant", "content": text}] * bool(text),
            *({"role": "tool_call", "content": json.dumps(call)} for call in calls),
            *({"role": "tool_response", "content": result} for result in "XY"),
        ]
        openai = [{"role": "assistant", "content": text, "tool_calls": calls}]
        openai += [{"role": "tool", "content": result} for result in "XY"]
        tools, long = OPENAI["tools"], {"data.cutoff_len": 999}
        assert shown(work, {"messages": [question, *swift, answer], "tools": json.dumps(tools)}, **long) == shown(
            work, {"messages": [question, *openai, answer], "tools": tools}, **long
        )


def flagged(**flags):
    row = chat("Q1", "A1", "Q2", "A2")
    row["messages"][1] |= flags
    return row


@pytest.mark.parametrize(
    ("row", "meant"),
    [
        (chat([{"type": "text", "value": "Q"}], "A"), chat("Q", "A")),
        ({"messages": [{"role": "User", "content": "Q"}, {"role": "Chatbot", "content": "A"}]}, chat("Q", "A")),
        ({"query": "Q2", "response": "A2", "history": [["Q1", "A1"]]}, chat("Q1", "A1", "Q2", "A2")),
        ({"input": "Q", "output": {"city": "Lima", "é": [1.5, None]}}, chat("Q", '{"city": "Lima", "é": [1.5, null]}')),
        ({"input": "Q", "output": [{"city": "Lima"}]}, chat("Q", '[{"city": "Lima"}]')),
        ({"instruction": "Q", "input": "[]", "output": "[]"}, chat("Q\n\n[]", "[]")),
        ({"prompt": "Q", "completion": [{"role": "model", "parts": [{"text": "A"}]}]}, chat("Q", "A")),
        ({"prompt": "Q", "completion": [{"type": "text", "text": "A"}]}, chat("Q", "A")),
        ({"prompt": "Q", "completion": {"from": "USD", "value": 3}}, chat("Q", '{"from": "USD", "value": 3}')),
        (chat("Q", "A") | {"systemPrompt": "S"}, chat("Q", "A", system="S")),
        (chat("Q", "A") | {"toolConfig": {"functionCallingConfig": {"mode": "NONE"}}}, chat("Q", "A")),
        (chat("Q", {"parts": ["a", "b"], "total": 2}), chat("Q", '{"parts": ["a", "b"], "total": 2}')),
        (chat("Q", [1, 2]), chat("Q", "[1, 2]")),
        (flagged(department="sales"), flagged()),
        (chat("Q", {"city": "Lima"}), chat("Q", '{"city": "Lima"}')),
        (chat("Q", "A") | {"images": [], "kto_tag": True, "weight": 1}, chat("Q", "A")),
        *(
            (flagged(**flags), flagged(weight=0))
            for flags in ({"loss": False}, {"loss_weight": 0.0}, {"trainable": "false"}, {"masked": True})
        ),
    ],
)
def test_a_row_trains_as_it_was_meant(work, row, meant):
    assert shown(work, row) == shown(work, meant)


@pytest.mark.parametrize(
    ("row", "key"),
    [
        (chat("Q", "A") | {"images": ["a.png"]}, "images"),
        (chat("Q", "A") | {"documents": [{"text": "D"}]}, "documents"),
        (chat("Q", "A") | {"history": [["Q0", "A0"]]}, "history"),
        (chat("Q", "A") | {"kto_tag": False}, "kto_tag"),
        (chat("Q", "A") | {"loss_weight": 0}, "loss_weight"),
        (chat("Q", "A") | {"rejected_response": "B"}, "rejected_response"),
        (flagged(do_not_train=True), "do_not_train"),
        (chat([{"text": "Q", "inlineData": {"data": "x"}, "id": "x"}], "A"), "inlineData"),
        (chat("Q", "A") | {"masked": True}, "masked"),
        (chat("Q", "A", system="Own") | {"system": "Other"}, "system"),
        (chat("Q", "A") | {"system": "One", "system_prompt": "Other"}, "system_prompt"),
        ({"input_ids": [5, 6, 7, 8], "seq_lengths": [2, 2]}, "seq_lengths"),
    ],
)
def test_what_could_change_training_stops_it_until_it_is_ignored(work, row, key):
    with pytest.raises(UserError, match=rf"a.jsonl:1: the key {key} would be ignored.*data.ignore_keys: \[{key}\]"):
        shown(work, row)
    assert len(shown(work, row, **{"data.ignore_keys": [key]})) == 1


def test_other_keys_are_reported_once_and_harmless_ones_never(work):
    rows = [flagged(mood="glad", id=7, created_at="May"), flagged(mood="sad")]
    warnings = work.inspect({"data.train": work.write("a.jsonl", rows)})["warnings"]
    assert [re.findall(r"a.jsonl:\d has the key \w+", text) for text in warnings if "key" in text] == [
        ["a.jsonl:1 has the key mood"]
    ]


def test_a_plain_column_beside_named_ones_is_left_on_purpose(work):
    row, columns = {"q": "Q", "a": "A", "weight": "2.5", "history": "none"}, {"prompt": "q", "response": "a"}
    assert shown(work, row, **{"data.columns": columns}) == shown(work, chat("Q", "A"))


def test_a_rows_own_variables_and_documents_reach_the_template(work):
    template = (
        "{{ mood }}{% for d in documents or [] %}<{{ d.text }}>{% endfor %}"
        "{% for m in messages %} {{ m.content }}{{ eos_token }}{% endfor %}"
    )
    rows = [chat("Q", "A") | {"chat_template_kwargs": {"mood": "own"}, "documents": ["D"]}, chat("Q", "A")]
    texts = shown(
        work, *rows, **{"tokenizer.chat_template": template, "tokenizer.chat_template_kwargs": {"mood": "run"}}
    )
    assert [text.partition(" ")[0] for text in texts] == ["own<D>", "run"]


@pytest.mark.parametrize(
    ("pattern", "prompt"),
    [
        (r"{Title}\n{Body (text)}", "T\nB"),
        ("{Title}", "T"),
        (r'{"a": 1} {} \\n \\text {Title}', r'{"a": 1} {} \n \text T'),
    ],
)
def test_a_pattern_from_a_flag_is_filled_in(work, pattern, prompt):
    config = work.config({"data.train": work.write("a.csv", "Title,Body (text),team\nT,B,A\n")})
    flags = ["inspect", "--config", config, "--data.columns.response", "team", "--data.columns.prompt"]
    assert f"user\n{prompt}<|im_end|>" in work.ltune(*flags, pattern)
    assert "Did you mean Body (text)?" in work.refused(*flags, "{Title} {Body (txt)}")


USER, GOOD, BAD = ({"from": who, "value": text} for who, text in (("human", "Q"), ("gpt", "A"), ("gpt", "Bad")))


@pytest.mark.parametrize(
    "row",
    [
        {"id": "r-17", "Text, English": "Q", "no": "A"},
        {"ticket_id": 7, "body": "Q", "category": "A", "created_at": "2024-01-05"},
        {"dialog": [USER, GOOD]},
        {"conversations": [USER], "chosen": GOOD, "rejected": BAD},
        {"question": "Q", "chosen": "A", "rejected": "Bad"},
        {"prompt": "Q", "completion": "Bad", "label": "A"},
    ],
)
def test_the_first_suggested_line_is_safe_to_paste(work, row):
    with pytest.raises(UserError) as caught:
        shown(work, row)
    lines = [yaml.safe_load(line) for line in str(caught.value).splitlines() if line.startswith("  ")]
    if "chosen" in row:  # then the first is the objective
        assert shown(work, row, **lines.pop(0)) == shown(work, chat("Q", "A")) + shown(work, chat("Q", "Bad"))
    assert shown(work, row, **lines[0]) == shown(work, chat("Q", "A"))
