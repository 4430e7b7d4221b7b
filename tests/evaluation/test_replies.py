"""Tools in generate and chat, and answers read as messages."""

import io
import json

import pytest

from ltune.engine.coroutines import Completion
from ltune.engine.reads import Token
from ltune.engine.replies import Replies
from ltune.loading.data import load_encoder
from ltune.run.run import Run
from tests.support.models import TOOL_TEMPLATE, WEATHER
from tests.support.runs import Workspace

CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
DESCRIBED = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "[[", "close": "]]"},
        "tool_calls": {
            "open_pattern": r"<call (?P<name>\w+)>",
            "close": "</call>",
            "content": "kv-lines",
            "repeats": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
        "content": {},
    },
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("tools"))
    template = work.write("tools.jinja", TOOL_TEMPLATE)
    return work.fit({"model.quantization": None, "trainer.max_steps": 1, "tokenizer.chat_template": template})


@pytest.fixture
def script(run, monkeypatch):
    """The model gives the answers of the first list, and its prompts are noted in the second."""
    answers, prompts, words = [], [], load_encoder(Run(run)).tokenizer.library

    def complete(_network, request):
        prompts.append(words.decode(request.prompt))
        ids = [*words.encode(answers.pop(0), add_special_tokens=False), words.eos_token_id]
        return Completion([Token(token, 0.0, []) for token in ids], "stop")

    monkeypatch.setattr("ltune.engine.generate.complete", complete)
    return answers, prompts


def test_generate_shows_the_model_its_tools(work, run, script):
    (answers, prompts), tools = script, work.write("tools.json", json.dumps(WEATHER))
    answers.append(CALL)
    assert work.ltune("generate", run, "--prompt", "Rain?", "--tools", tools) == CALL + "\n"
    assert json.dumps(WEATHER) in prompts[0]


@pytest.mark.parametrize("content", ["[", '{"a": 1}', "[1]", "[]"])
def test_a_file_that_holds_no_tools_is_named(work, run, content):
    assert "tools.json" in work.refused("chat", run, "--tools", work.write("tools.json", content))


def test_chat_lets_the_user_answer_each_call(work, run, script, monkeypatch):
    answers, prompts = script
    answers += [CALL + CALL.replace("Oslo", "Bergen"), "Both are wet.", "Bye."]
    monkeypatch.setattr("sys.stdin", io.StringIO("Rain?\nrain\nsleet\nThanks\n"))
    work.ltune("chat", run, "--tools", work.write("tools.json", json.dumps(WEATHER)))
    turns = [turn.split("\n")[:2] for turn in prompts[-1].replace("<|im_end|>", "").split("<|im_start|>")[1:-1]]
    assert turns == [
        ["user", "Rain?"],
        ["assistant", CALL + CALL.replace("Oslo", "Bergen")],
        ["tool", "rain"],
        ["tool", "sleet"],
        ["assistant", "Both are wet."],
        ["user", "Thanks"],
    ]


def test_a_tokenizer_that_describes_its_answers_is_believed(run):
    encoder = load_encoder(Run(run))
    encoder.tokenizer.library.response_template = DESCRIBED
    replies, prompt = Replies(encoder), encoder.tokenizer.library.encode("<|im_start|>assistant\n[[")
    tools = [
        {"type": "function", "function": {"name": "wait", "parameters": {"properties": {"days": {"type": "integer"}}}}}
    ]
    text = "Not yet.]] One moment. <call wait>days: 3</call>"
    message = replies.message(prompt, text, tools)
    assert (message["reasoning_content"], message["content"]) == ("Not yet.", "One moment.")
    assert message["tool_calls"] == [{"type": "function", "function": {"name": "wait", "arguments": {"days": 3}}}]
    for length in range(len(text) + 1):
        settled = replies.settled(prompt, text[:length], tools)
        assert all(message[key].startswith(value) for key, value in settled.items())
    assert settled == {key: value for key, value in message.items() if key != "tool_calls"}
    assert replies.message(prompt, text + " Done.", tools)["content"] == "One moment.\nDone."
