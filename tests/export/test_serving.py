"""Given the messages alone, a server writes the trained prompt, and returns the whole answer."""

import json
import shutil

import gguf
import pytest
from transformers import AutoTokenizer

from ltune.data.shapes.messages import read_conversation
from ltune.evaluation.prompts import prompt_ids
from ltune.export.gguf_header import header_text
from ltune.loading.data import load_encoder
from ltune.run.run import Run
from tests.export.bases import SHORT, with_template
from tests.export.programs import llama_cpp
from tests.support.models import WEATHER, tiny
from tests.support.runs import chat, slow

pytestmark = pytest.mark.usefixtures("short_check")

SYSTEM = {"data.system_prompt": 'Say "{{ hi }}" \\n\n\t#} ø 🙂 %}'}
UNTHINKING = {"tokenizer.chat_template_kwargs": {"enable_thinking": False}}
CASES = {
    "qwen3": UNTHINKING | SYSTEM,
    "llama3_2": {"tokenizer.template_date": "2021-03-04"},
    "llama3_1": {},
    "qwen3_5_nothink": {},
    "gptoss": {"tokenizer.chat_template_kwargs": {"reasoning_effort": "low"}, "tokenizer.template_date": "2021-03-04"},
    "gemma3": SYSTEM,
}
CHATS = [chat(*texts, system=system)["messages"] for texts in (["Hi"], ["Hi", "Yes", "Why?"]) for system in (None, "S")]


def trained(run, messages, tools=None):
    return prompt_ids(run, read_conversation(messages, tools))


def rendered(tokenizer, messages, tools=None, **variables):
    return tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, return_dict=False, **variables)


def served(ask, messages, **request):
    prompt = ask("apply-template", messages=messages, **request)["prompt"]
    return ask("tokenize", content=prompt, add_special=True)["tokens"]


@pytest.mark.parametrize("template", [*list(CASES)[:2], *slow(*list(CASES)[2:])])
def test_the_saved_template_writes_the_trained_prompt(work, template):
    """vLLM renders with transformers. Ollama from 0.30 may leave that to llama-server, and the file's template."""
    folder = work.fit(SHORT | with_template(template) | CASES[template] | {"export.merge": True})
    work.ltune("export", folder, "--format", "gguf")
    run = Run(folder)
    for export in ("adapter", "merged"):
        tokenizer = AutoTokenizer.from_pretrained(folder / export)
        assert [rendered(tokenizer, messages) for messages in CHATS] == [trained(run, messages) for messages in CHATS]
    in_file = header_text(folder / "gguf/model-f16.gguf", "tokenizer.chat_template")
    assert in_file == (folder / "adapter/chat_template.jinja").read_text(encoding="utf-8")
    with llama_cpp(folder / "gguf/model-f16.gguf") as ask:
        assert [served(ask, messages) for messages in CHATS] == [trained(run, messages) for messages in CHATS]
        # llama-server parses a gpt-oss answer only if it names its channel.
        written = "<|channel|>final<|message|>a" if template == "gptoss" else "a"
        answer = ask("v1/chat/completions", messages=CHATS[0], max_tokens=len(written), grammar=f'root ::= "{written}"')
    assert answer["choices"][0]["message"]["content"] == "a"
    assert answer["usage"]["prompt_tokens"] == len(trained(run, CHATS[0]))


def test_a_client_and_a_later_run_keep_their_own_settings(work):
    first = work.fit(SHORT | with_template("qwen3") | CASES["qwen3"], name="first")
    saved, plain = (AutoTokenizer.from_pretrained(first / name) for name in ("adapter", "tokenizer"))
    assert rendered(saved, CHATS[0], WEATHER) == trained(Run(first), CHATS[0], WEATHER)
    assert rendered(saved, CHATS[1], enable_thinking=True) == rendered(plain, CHATS[1]) != rendered(saved, CHATS[1])
    options = {"model.name_or_path": with_template("qwen3")["model.name_or_path"]}
    second = work.fit(SHORT | options | {"model.adapter.name_or_path": "first/adapter"})
    assert trained(Run(second), CHATS[0]) == rendered(plain, CHATS[0])


@pytest.mark.parametrize("template", ["none", *slow("chatml")])
def test_tokens_that_answers_hold_stay_in_the_text(work, template):
    answer = "[SQL]It is<|done|>"
    options = {"tokenizer.chat_template": template, "tokenizer.add_tokens": ["[SQL]", "<|done|>"]}
    options |= {"data.train": work.write("a.jsonl", [{"prompt": "Hi", "response": answer}]), "export.merge": True}
    folder = work.fit(SHORT | SYSTEM | options | {"model.name_or_path": str(tiny(chat=False))})
    work.ltune("export", folder, "--format", "gguf")
    run = Run(folder)
    ids = load_encoder(run).tokenizer.encode(answer)
    for export in ("adapter", "merged"):
        tokenizer = AutoTokenizer.from_pretrained(folder / export)
        assert tokenizer.encode(answer, add_special_tokens=False) == ids
        assert tokenizer.decode([1, *ids, *run.record.vocabulary.stop_ids], skip_special_tokens=True) == answer
    types = gguf.GGUFReader(folder / "gguf/model-f16.gguf").fields["tokenizer.ggml.token_type"].contents()
    framing = (*run.record.vocabulary.stop_ids, *run.record.vocabulary.template_ids)
    assert {types[token] for token in framing} == {gguf.TokenType.CONTROL}
    with llama_cpp(folder / "gguf/model-f16.gguf") as ask:
        assert served(ask, CHATS[0]) == trained(run, CHATS[0])
        for token, text in ((ids[0], "[SQL]"), (ids[-1], "<|done|>")):
            assert ask("completion", prompt=ids, n_predict=1, logit_bias=[[token, 100]])["content"] == text


def test_no_export_limits_an_answers_length(work):
    shutil.copytree(tiny(), "base")
    work.write("base/generation_config.json", '{"max_new_tokens": 9, "max_length": 9, "min_length": 2, "max_time": 1}')
    run = work.fit(SHORT | {"model.name_or_path": "base", "export.merge": True})
    for export in ("adapter", "merged"):
        settings = json.loads((run / export / "generation_config.json").read_text())
        assert not [name for name in settings if name.startswith(("max_", "min_"))]
        assert settings["eos_token_id"] == list(Run(run).record.vocabulary.stop_ids)
