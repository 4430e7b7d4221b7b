"""`ltune serve`, with the real `openai` client against a real server."""

import json
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import openai
import psutil
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ltune.display import printable
from ltune.inference.engine.engine import Engine
from ltune.run.loader import Run
from ltune.web.guards import address_of, listen, server_of
from ltune.web.serving.app import MAX_BODY_BYTES, create_app
from ltune.web.serving.models import load_models, open_runs
from ltune.web.serving.worker import Worker
from tests.support.models import TOOL_TEMPLATE, WEATHER, tiny
from tests.support.runs import Workspace, slow

SYSTEM = "The user asks and the assistant answers what is 12 plus 7, or says hello there. " * 2
ASKED = [{"role": "user", "content": "What is 3 plus 7?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"logit_bias": {"4": -100}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    work = Workspace(tmp_path_factory.mktemp("served"))
    options = {"model.quantization": None, "data.system_prompt": SYSTEM, "trainer.max_steps": 2}
    tools = {"tokenizer.chat_template": work.write("tools.jinja", TOOL_TEMPLATE), "model.lora.r": 4}
    return work.fit(options, name="sums"), work.fit(options | tools, name="tools")


@contextmanager
def serving(runs, key=None, batch_size=8, max_waiting=8):
    models = load_models(open_runs(list(map(str, runs))), 1000)
    worker = Worker(models, batch_size, max_waiting)
    with worker.working(), listen("127.0.0.1", 0) as listener:
        server = server_of(create_app(models, worker, "127.0.0.1", key))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with openai.OpenAI(
                base_url=f"{address_of(listener)}/v1", api_key="secret", max_retries=0, timeout=60
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture(scope="module")
def client(runs):
    with serving(runs) as client:
        yield client


@pytest.fixture(scope="module")
def plain(runs):
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny()), runs[0] / "adapter")
    return model.requires_grad_(False), AutoTokenizer.from_pretrained(runs[0] / "adapter")


@pytest.fixture
def say(monkeypatch, plain):
    """Whatever it is asked, the model then answers with this text."""

    def script(text):
        def chooser(_):
            ids = iter([*plain[1].encode(text, add_special_tokens=False), plain[1].eos_token_id])
            return lambda *_: next(ids)

        monkeypatch.setattr("ltune.web.serving.orders.chooser", chooser)

    return script


def ask(client, model="sums", messages=ASKED, **options):
    return client.chat.completions.create(model=model, messages=messages, **options)


def text_of(client, *arguments, **options):
    return ask(client, *arguments, **options).choices[0].message.content


def streamed(client, *arguments, **options):
    """The chunks' deltas, their texts joined for each key, and the last finish reason."""
    choices = [chunk.choices[0] for chunk in ask(client, *arguments, stream=True, **options)]
    deltas = [choice.delta.to_dict() for choice in choices]
    joined = {key: "".join(delta.get(key, "") for delta in deltas) for key in ("role", "reasoning_content", "content")}
    return deltas, joined, choices[-1].finish_reason


def test_each_model_answers_as_generate_does(work, runs, client):
    assert [model.id for model in client.models.list()] == ["sums", "tools", "base"]
    assert client.models.retrieve("base").id == "base"
    answers = set()
    for name, arguments in (("sums", runs[:1]), ("tools", runs[1:]), ("base", (runs[0], "--base"))):
        answer = text_of(client, name, **GREEDY)
        printed = work.ltune("generate", *arguments, "--prompt", ASKED[0]["content"], "--max_new_tokens", 12)
        assert printed == printable(answer) + "\n"
        answers.add(answer)
    assert len(answers) == 3


def test_the_prompt_usage_and_logprobs_are_those_of_transformers(client, plain):
    model, words = plain
    chat = [{"role": "system", "content": SYSTEM}, *ASKED]
    prompt = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    output = model.generate(torch.tensor([prompt]), max_new_tokens=5, output_logits=True, return_dict_in_generate=True)
    expected = torch.cat(output.logits).log_softmax(1).topk(3).values

    options = {"temperature": 0, "max_completion_tokens": 5, "logprobs": True, "top_logprobs": 3}
    answer = ask(client, **options)
    (choice,), usage = answer.choices, answer.usage
    assert (choice.message.content, choice.finish_reason) == (words.decode(output.sequences[0, -5:]), "length")
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (len(prompt), 5, len(prompt) + 5)
    *chunks, last = ask(client, **options, stream=True, stream_options={"include_usage": True})
    assert (last.usage, last.choices) == (usage, [])
    for entries in (choice.logprobs.content, [e for chunk in chunks for e in chunk.choices[0].logprobs.content]):
        torch.testing.assert_close(torch.tensor([[top.logprob for top in e.top_logprobs] for e in entries]), expected)
        torch.testing.assert_close(torch.tensor([entry.logprob for entry in entries]), expected[:, 0])


def test_a_completion_continues_the_text_as_it_is(client, plain, say):
    model, words = plain
    ids = words("What is", return_tensors="pt").input_ids
    expected = words.decode(model.generate(ids, max_new_tokens=12)[0, ids.shape[1] :])
    options = {"model": "sums", "prompt": "What is"} | GREEDY
    assert client.completions.create(**options).choices[0].text == expected
    assert "".join(chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)) == expected

    say(" 12 plus 7?")
    (choice,) = client.completions.create(**options, logprobs=1).choices
    assert (choice.text, choice.finish_reason) == (" 12 plus 7?", "stop")
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" 12", " plus", " 7", "?"], [7, 10, 15, 17])


def test_sampling_settings_take_effect(client):
    def drawn(**options):
        return text_of(client, max_tokens=12, **options)

    greedy = drawn(temperature=0)
    assert drawn(seed=1) == drawn(seed=1) != drawn(seed=2) != greedy
    assert drawn(top_p=1e-6) == drawn(extra_body={"top_k": 1}) == greedy
    assert drawn(temperature=0, logit_bias={"70": 100}) == drawn(temperature=0, logit_bias={"70": 100})[0] * 12
    for penalty in ({"frequency_penalty": -2}, {"presence_penalty": -2}, {"repetition_penalty": 0.1}):
        assert drawn(temperature=0, extra_body=penalty) != greedy


@pytest.mark.parametrize(
    ("stop", "expected"), [(None, "It is 好 ø 19. Hello"), ("9. H", "It is 好 ø 1"), (["好!", "ø", "llo"], "It is 好 ")]
)
def test_a_stream_never_shows_a_stop_or_half_a_character(client, say, stop, expected):
    say("It is 好 ø 19. Hello")
    deltas, joined, reason = streamed(client, stop=stop)
    assert (joined["role"], joined["content"], reason) == ("assistant", expected, "stop")
    assert len(deltas) > 4
    assert text_of(client, stop=stop) == expected


def test_reasoning_and_calls_come_back_parsed_and_can_be_answered(client, say):
    say(f"<think>\nAsk the tool.\n</think>\n\nOne moment.\n{CALL}")
    (choice,) = ask(client, "tools", tools=WEATHER).choices
    message, (call,) = choice.message, choice.message.tool_calls
    assert (message.reasoning_content, message.content) == ("Ask the tool.", "One moment.")
    assert (call.function.name, json.loads(call.function.arguments)) == ("weather", {"city": "Tromsø"})
    deltas, joined, reason = streamed(client, "tools", tools=WEATHER)
    assert joined == {"role": "assistant", "reasoning_content": "Ask the tool.", "content": "One moment."}
    assert deltas[-1]["tool_calls"][0]["function"] == call.function.to_dict()
    assert reason == choice.finish_reason == "tool_calls"

    say("It rains.")
    history = [*ASKED, message, {"role": "tool", "tool_call_id": call.id, "content": "rain"}]
    assert text_of(client, "tools", history, tools=WEATHER) == "It rains."


@pytest.mark.parametrize("text", [CALL[:30], "<think", "A <tool is no call "])
def test_what_is_no_call_stays_text(client, say, text):
    say(text)
    assert text_of(client, "tools", tools=WEATHER) == streamed(client, "tools", tools=WEATHER)[1]["content"] == text


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "sum"}, 404, "Did you mean sums?"),
        ({"n": 2}, 400, "n is not supported, other than as 1"),
        ({"response_format": {"type": "json_object"}}, 400, "response_format is not supported"),
        ({"extra_body": {"min_p": 0.1}}, 400, "min_p is not supported"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"temperature": 3}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, 400, "token ids are below"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "critic", "content": "a"}]}, 400, "unknown role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "not text"),
        ({"messages": [{"role": "user", "content": "x" * 1000}]}, 400, "takes 1,000 with the answer"),
        ({"messages": [{"role": "user", "content": "x" * MAX_BODY_BYTES}]}, 413, "limit of 2 MiB"),
        ({"extra_headers": {"host": "site.example"}}, 403, "Host header"),
    ],
)
def test_a_refusal_names_its_cause_and_the_server_goes_on(client, options, status, words):
    with pytest.raises(openai.APIStatusError) as caught:
        ask(client, **options)
    assert caught.value.status_code == status
    assert words in caught.value.body["message"]
    assert caught.value.body.keys() == {"message", "type", "param", "code"}
    assert ask(client, max_tokens=1, n=1, **ENDLESS).usage.completion_tokens == 1


def test_requests_that_arrive_together_share_their_passes(client, monkeypatch):
    def answer(number):
        return text_of(client, "sums", [{"role": "user", "content": f"Hello {number}"}], **GREEDY, **ENDLESS)

    def step(engine):
        sizes.append(len(engine.jobs))
        own_step(engine)

    def take_turn(worker, *arguments):
        if sizes or len(worker._orders) == 8:
            own_turn(worker, *arguments)

    alone, sizes, own_step, own_turn = list(map(answer, range(8))), [], Engine.step, Worker._take_turn
    monkeypatch.setattr(Engine, "step", step)
    monkeypatch.setattr(Worker, "_take_turn", take_turn)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, range(8))) == alone
    assert len(sizes) <= 13


def test_a_failed_pass_fails_its_requests_alone(client, monkeypatch):
    before = text_of(client, **GREEDY)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_logits", lambda *_, **__: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            ask(client)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            streamed(client)
    assert text_of(client, **GREEDY) == before


@pytest.mark.parametrize("stream", [True, False])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(runs, monkeypatch, stream):
    def is_admitted():
        try:
            ask(client, stream=True).close()
        except openai.RateLimitError:
            return False
        return True

    monkeypatch.setattr(Engine, "step", lambda _: time.sleep(0.01))  # no answer ever ends
    with serving(runs[:1], batch_size=1, max_waiting=1) as client, ask(client, stream=True):
        if stream:
            with ask(client, stream=True), pytest.raises(openai.RateLimitError, match="queue is full"):
                ask(client)
        else:
            with pytest.raises(openai.APITimeoutError):
                ask(client, timeout=0.3)
        assert any(is_admitted() or time.sleep(0.02) for _ in range(500))


@pytest.mark.parametrize("quantization", ["nf4", *slow("int8")])
def test_runs_on_one_base_share_its_weights_and_keep_their_answers(work, quantization):
    options = {"model.quantization": quantization, "trainer.max_steps": 1}
    runs = [work.fit(options | {"model.lora.r": rank}, name=f"r{rank}") for rank in (2, 4)]
    models, ids = load_models(open_runs(list(map(str, runs))), 100), torch.tensor([[1, 50, 60]])
    assert len({m.network.layers[0].mlp.up_proj.weight.data_ptr() for m in models.values()}) == 1
    for name, alone in (("r2", Run(runs[0]).load()), ("r4", Run(runs[1]).load()), ("base", Run(runs[0]).load(False))):
        with models[name].network.inference() as shared, alone.inference() as own:
            torch.testing.assert_close(shared(ids).logits, own(ids).logits, rtol=1e-5, atol=1e-5)


def test_what_the_command_refuses(work, runs, monkeypatch):
    monkeypatch.delenv("LTUNE_API_KEY", raising=False)
    assert "Set LTUNE_API_KEY" in work.refused("serve", runs[0], "--host", "0.0.0.0")
    assert "that id is taken" in work.refused("serve", runs[0], runs[0], "--port", 0)


def test_the_command_serves_with_a_key_until_it_is_ended(work, runs, monkeypatch):
    monkeypatch.setenv("LTUNE_API_KEY", "secret")
    with work.start("serve", runs[0], "--port", 0) as process:
        try:
            address = process.stdout.readline().strip()
            with openai.OpenAI(base_url=address, api_key="secret") as client:
                assert ask(client, **GREEDY).model == "sums"
                with pytest.raises(openai.AuthenticationError):
                    client.with_options(api_key="other").models.list()
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate()[1]


@pytest.mark.skipif(sys.platform != "linux" or os.cpu_count() < 2, reason="it needs GNU OpenMP, and a team")
def test_the_loading_thread_gives_up_its_openmp_team():
    def alive():
        return {thread.id for thread in psutil.Process().threads()}

    def load():
        torch.set_num_threads(2)
        before = alive()
        torch.ones(2**20).exp()
        team = alive() - before
        with Worker({}, 1, 0).working():
            return team, team & alive()

    threads = torch.get_num_threads()
    try:
        team, left = ThreadPoolExecutor(1).submit(load).result()
    finally:
        torch.set_num_threads(threads)
    assert team
    assert not left
