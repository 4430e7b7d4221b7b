"""The Modelfile, in a real Ollama."""

import pytest
import torch
from peft import PeftModel

from ltune.data.shapes.messages import read_conversation
from ltune.evaluation.prompts import prompt_ids
from ltune.loading.data import load_encoder
from ltune.loading.networks import auto_class_of
from ltune.run.run import Run
from tests.export.bases import FAMILIES, SHORT, TEXT, base, with_template
from tests.export.programs import ollama
from tests.support.runs import FULL, chat, slow

pytestmark = [pytest.mark.xdist_group("ollama"), pytest.mark.usefixtures("short_check")]


def _tool(name, **properties):
    parameters = {"type": "object", "properties": properties, "required": [*properties][:1]}
    return {"type": "function", "function": {"name": name, "description": 'Asks: "a, b"\\', "parameters": parameters}}


def _calls(*cities, content=""):
    functions = [{"name": "weather", "arguments": {"city": city, "days": [1, 2]}} for city in cities]
    calls = [{"id": "call00001", "type": "function", "function": function} for function in functions]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _turns(*texts, system=None):
    return chat(*texts, system=system)["messages"]


TOOLS = [
    _tool("weather", city={"type": "string", "description": "Where."}, days={"type": "array"}),
    _tool("clock", zone={"type": "string", "enum": ["UTC", "CET"]}),
]
RESULT = {"role": "tool", "content": '{"sky": "clear"}', "tool_call_id": "call00001", "name": "weather"}
CHATS = [_turns("Hi"), _turns("Hi {{ .System }}", "Hello", TEXT), _turns("Hi", "Hello", "Why?", system="Be brief")]
TOOL_CHATS = [
    *CHATS,
    [*_turns("Hi"), _calls('Oslo, "Tromsø": \\'), RESULT],
    [*_turns("Hi", system="Be brief"), _calls("Oslo"), RESULT, _calls("Rome"), RESULT],
    [*_turns("Hi"), _calls("Oslo"), RESULT, *_turns("", "Clear", "Thanks")[1:]],
    [*_turns("Hi"), _calls("Oslo", "Rome", content="One moment"), RESULT, RESULT],
]
WITH_TOOLS = ["qwen3", *slow("chatml", "qwen2_5", "qwen3_instruct_2507", "qwen3_thinking_2507", "llama3_1", "llama3_2")]
WITHOUT = [
    "gemma3",
    *slow(
        "plain",
        "qwen2",
        "llama3",
        "gemma",
        "mistral",
        "mistral_v2",
        "mistral_v3",
        "phi3",
        "phi3_5",
        "phi4",
        "phi4_mini",
        "smollm2",
        "qwen3_coder",
    ),
]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with ollama(tmp_path_factory.mktemp("ollama")) as served:
        yield served


def exported(work, server, options):
    run = work.fit(SHORT | options)
    work.ltune("export", run, "--format", "gguf")
    server.create(run / "gguf/Modelfile")
    return Run(run)


def assert_trained_prompts(server, run, chats, tools=None):
    for messages in chats:
        expected = load_encoder(run).tokenizer.decode(prompt_ids(run, read_conversation(messages, tools)))
        rendered = server.chat(messages, tools, _debug_render_only=True)["_debug_info"]["rendered_template"]
        assert rendered == expected.removeprefix("<s>")


@pytest.mark.parametrize("template", WITH_TOOLS)
def test_ollama_writes_the_trained_prompt_with_tools(work, server, template):
    run = exported(work, server, with_template(template))
    assert_trained_prompts(server, run, CHATS)
    calls_once = template.startswith("llama3")
    assert_trained_prompts(server, run, TOOL_CHATS[:-1] if calls_once else TOOL_CHATS, TOOLS)


def test_ollama_writes_the_runs_template_variables(work, server):
    unthinking = {"tokenizer.chat_template_kwargs": {"enable_thinking": False}}
    assert_trained_prompts(server, exported(work, server, with_template("qwen3") | unthinking), CHATS)


@pytest.mark.parametrize("template", WITHOUT)
def test_ollama_writes_the_trained_prompt(work, server, template):
    refuses_system = template in ("gemma", "mistral_v3")
    assert_trained_prompts(
        server, exported(work, server, with_template(template)), CHATS[:2] if refuses_system else CHATS
    )


@pytest.mark.parametrize("system", ['Quote as """\nFROM "x"', *slow("Be brief", 'Say "hi"', ' a\n\\n "" \n')])
def test_the_system_prompt_stays_text(work, server, system):
    assert_trained_prompts(server, exported(work, server, {"data.system_prompt": system}), CHATS)


@pytest.mark.slow
@pytest.mark.parametrize("template", ["chatml", "qwen3", "llama3_1"])
def test_ollama_parses_a_trained_call_and_takes_its_result(work, server, template):
    call, tools = _calls("Oslo"), [_tool("weather", city={"type": "string"})]
    messages = [*_turns("Hi"), call, RESULT, {"role": "assistant", "content": "Clear"}]
    options = {"data.train": work.write("calls.jsonl", [{"messages": messages, "tools": tools}])}
    exported(work, server, with_template(template) | options | FULL | {"trainer.max_steps": 100})
    (made,) = server.chat(messages[:1], tools, tokens=120)["message"]["tool_calls"]
    assert {key: made["function"][key] for key in ("name", "arguments")} == call["tool_calls"][0]["function"]
    answer = server.chat(messages[:3], tools, tokens=40)
    assert answer["message"]["content"].endswith("Clear")
    assert answer["done_reason"] == "stop"


@pytest.mark.parametrize("family", ["qwen3", *slow(*(name for name in FAMILIES if name != "qwen3"))])
def test_each_family_has_its_logits(work, server, family):
    """Ollama runs Qwen3 and Gemma 3 with code of its own, which differs from the models' in two ways.

    It takes any word whole that is a token, as " see" is here, and its window is not exact.
    """
    folder = base(family, sliding_window=512) if family.startswith("gemma3") else base(family)
    run = exported(work, server, {"model.name_or_path": str(folder)})
    assert ("context is 512 tokens" in work.stderr) == (family == "phi4_mini")
    messages = _turns(TEXT.replace(" see", ""), "It is 19.", "Hi")
    ids = prompt_ids(run, read_conversation(messages, None))
    untuned = auto_class_of(run).from_pretrained(folder, attn_implementation="eager")
    with torch.no_grad():
        expected = PeftModel.from_pretrained(untuned, run.result)(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    # Ollama would skip a first token that is part of a character.
    answer = server.chat(messages, logprobs=True, top_logprobs=10, format={"enum": ["a"]})
    assert answer["prompt_eval_count"] == len(ids)
    found = [token["logprob"] for token in answer["logprobs"][0]["top_logprobs"]]
    assert found == pytest.approx(expected.topk(10).values.tolist(), abs=0.02)
