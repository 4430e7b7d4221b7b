"""`ltune serve`, with the real `openai` client against a real server."""

import json
import os
import shutil
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Literal

import openai
import psutil
import pydantic
import pytest
import torch
from peft import PeftModel
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from ltune.data.tokens.tokenizer import Tokenizer as RunTokenizer
from ltune.display import printable
from ltune.engine.backends import Flat
from ltune.engine.engine import Engine
from ltune.loading.networks import load_network
from ltune.run.run import Run
from ltune.web.guards import address_of, listen
from ltune.web.serving.app import MAX_BODY_BYTES, create_server
from ltune.web.serving.models import load_models, open_runs
from ltune.web.serving.worker import Worker
from tests.support.models import TOOL_TEMPLATE, WEATHER, tiny, tokenizer
from tests.support.runs import Workspace, slow

SYSTEM = "The user asks and the assistant answers what is 12 plus 7, or says hello there. " * 2
ASKED = [{"role": "user", "content": "What is 3 plus 7?"}]
GREEDY = {"temperature": 0, "max_tokens": 12}
ENDLESS = {"logit_bias": {"4": -100}}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'

HALF_A_PAIR = [
    *ASKED,
    {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": '{"city": "\\ud83d"}'}}]},
    {"role": "tool", "content": "rain"},
]


def fitting(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


def named(name):
    return {"type": "function", "function": {"name": name}}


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
        server = create_server(models, worker, "127.0.0.1", key)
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

    def script(text, words=None):
        def choose(logits, draws):
            return torch.tensor([ids[min(len(draw.answer), len(ids) - 1)] for draw in draws]), torch.zeros(len(draws))

        ids = [*(words or plain[1]).encode(text, add_special_tokens=False), (words or plain[1]).eos_token_id]
        monkeypatch.setattr("ltune.engine.reads.choose", choose)
        monkeypatch.setattr("ltune.engine.sampling.Sampling.is_greedy", False)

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
    assert drawn(top_p=1e-6) == drawn(extra_body={"top_k": 1}) == drawn(extra_body={"min_p": 1}) == greedy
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


@pytest.mark.parametrize(
    "text", [CALL[:30], CALL.replace("ø", "\\ud83d"), CALL[11:-12], "<think", "A <tool is no call "]
)
def test_what_is_no_call_stays_text(client, say, text):
    say(text)
    assert text_of(client, "tools", tools=WEATHER) == streamed(client, "tools", tools=WEATHER)[1]["content"] == text


@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ({"model": "sum"}, 404, "Did you mean sums?"),
        ({"extra_body": {"best_of": 2}}, 400, "best_of is not supported, other than as 1"),
        ({"reasoning_effort": "low"}, 400, "reasoning_effort is not supported"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema goes with"),
        ({"response_format": fitting({"type": "array", "uniqueItems": True})}, 400, 'Unimplemented keys: ["uniqueIt'),
        ({"response_format": fitting({"pattern": "(?=a)b"})}, 400, "in the pattern (?=a)b, look-around"),
        ({"model": "tools", "tools": [{"type": "custom", "custom": {"name": "a"}}]}, 400, "Each tool must be"),
        ({"tool_choice": "required"}, 400, "there are no tools"),
        ({"tool_choice": "any"}, 400, "tool_choice must be auto, none, required"),
        ({"model": "tools", "tools": WEATHER, "tool_choice": named("wether")}, 400, "Did you mean weather?"),
        ({"model": "tools", "tools": WEATHER, "messages": HALF_A_PAIR}, 400, "half of a surrogate pair"),
        ({"temperature": 3}, 400, "temperature"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
        ({"logit_bias": {"9999": 1}}, 400, "token ids are below"),
        ({"messages": []}, 400, "messages"),
        ({"messages": [{"role": "critic", "content": "a"}]}, 400, "unknown role"),
        ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, 400, "not text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, "images and their places differ"),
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


class Forecast(pydantic.BaseModel):
    sky: Literal["clear", "rain"]
    days: int = pydantic.Field(ge=1, le=9)


def test_the_openai_client_parses_structured_answers(client):
    options = {"model": "sums", "messages": ASKED, "seed": 0}
    choices = client.chat.completions.parse(**options, response_format=Forecast, n=4).choices
    assert all(isinstance(choice.message.parsed, Forecast) for choice in choices)
    assert len({choice.message.content for choice in choices}) > 1
    ending = {str(token): 8 for token in tokenizer().convert_tokens_to_ids(['"', "}"])}
    assert isinstance(
        json.loads(text_of(client, response_format={"type": "json_object"}, logit_bias=ending, seed=0)), dict
    )


@pytest.mark.parametrize("choice", ["required", named("Forecast")])
def test_a_call_can_be_required(client, choice):
    tools = [
        openai.pydantic_function_tool(Forecast),
        {"type": "function", "function": {"name": "rest", "strict": True}},
    ]
    options = {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False, "seed": 0, "n": 8}
    with client.chat.completions.stream(model="tools", messages=ASKED, **options) as stream:
        answers = stream.get_final_completion(), client.chat.completions.parse(model="tools", messages=ASKED, **options)
    for answer in answers:
        assert {(c.finish_reason, len(c.message.tool_calls)) for c in answer.choices} == {("tool_calls", 1)}
        calls = [c.message.tool_calls[0].function for c in answer.choices]
        assert {call.name for call in calls} == ({"Forecast", "rest"} if choice == "required" else {"Forecast"})
        assert all(
            isinstance(c.parsed_arguments, Forecast) if c.name == "Forecast" else c.arguments == "{}" for c in calls
        )
        message = answer.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "rain"}
        assert ask(client, "tools", [*ASKED, message, result], tools=tools, max_tokens=1).choices


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(client, method):
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tools", base_url=str(client.base_url), api_key="none", seed=0, max_retries=0)
    assert isinstance(model.with_structured_output(Forecast, method=method, strict=True).invoke("Rain?"), Forecast)


def test_nothing_around_a_call_is_lost(client, say):
    say(f"First.{CALL} Then {CALL[:30]}")
    message = ask(client, "tools", tools=WEATHER).choices[0].message
    assert (message.content, len(message.tool_calls)) == (f"First.\nThen {CALL[:30]}", 1)
    assert streamed(client, "tools", tools=WEATHER)[1]["content"] == message.content
    say(CALL + CALL)
    counts = (
        len(ask(client, "tools", tools=WEATHER, parallel_tool_calls=p).choices[0].message.tool_calls)
        for p in (True, False)
    )
    assert list(counts) == [2, 1]


def test_each_of_n_choices_has_its_own_sample(client):
    options = {"seed": 5, "max_tokens": 6, "metadata": {"a": "b"}, "prompt_cache_key": "a", "store": True, **ENDLESS}
    one, three = ask(client, **options), ask(client, n=3, **options)
    texts = [choice.message.content for choice in three.choices]
    assert texts[0] == one.choices[0].message.content
    assert len(set(texts)) == 3
    assert (three.usage.prompt_tokens, three.usage.completion_tokens) == (one.usage.prompt_tokens, 18)
    chunks = [chunk.choices[0] for chunk in ask(client, n=3, stream=True, **options)]
    assert ["".join(c.delta.content or "" for c in chunks if c.index == index) for index in range(3)] == texts


def test_an_echo_scores_prompts_of_any_form(client, plain, say):
    (model, words), texts = plain, ["What is 12 plus 7?", "Hello"]
    prompts, options = words(texts).input_ids, {"model": "sums", "echo": True, "logprobs": 1, "temperature": 0}
    for form in (texts, prompts, prompts[0]):
        for choice, ids in zip(client.completions.create(prompt=form, max_tokens=0, **options).choices, prompts):  # noqa: B905
            expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
            first, *log_probs = choice.logprobs.token_logprobs
            assert (first, choice.logprobs.top_logprobs[0]) == (None, None)
            assert log_probs == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-5)
            tops = [max(top.values()) for top in choice.logprobs.top_logprobs[1:]]
            assert tops == pytest.approx(expected.amax(1).tolist(), abs=1e-5)
    say(" 19")
    (choice,) = client.completions.create(prompt="It is", **options).choices
    assert choice.text == "It is 19"
    assert choice.logprobs.tokens == ["<s>", "It", " is", " 19", "<|im_end|>"]
    assert choice.logprobs.text_offset == [0, 0, 2, 5, 8]
    with pytest.raises(openai.BadRequestError, match="token ids are below"):
        client.completions.create(model="sums", prompt=[[1, 9999]])


def test_a_byte_fallback_tokenizer_completes_whole_characters(work, say):
    folder, backend = shutil.copytree(tiny(chat=False), work.path / "bytes"), Tokenizer(BPE())
    pieces = ["<unk>", "<s>", "</s>", "g", "o", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend.model = BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True)
    backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    (words := PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")).save_pretrained(folder)
    with serving([folder]) as client:
        say("다라", words)
        assert [model.id for model in client.models.list()] == ["bytes"]
        options = {"model": "bytes", "prompt": "go 가나"}
        assert client.completions.create(**options).choices[0].text == "다라"
        assert [chunk.choices[0].text for chunk in client.completions.create(**options, stream=True)] == [
            "다",
            "라",
            "",
        ]


def test_a_prompt_that_is_being_tokenized_blocks_nobody(client, monkeypatch):
    def encode(tokenizer, text, own=RunTokenizer.encode):
        if len(text) > 10**5:
            begun.set()
            assert answered.wait(20)
        return own(tokenizer, text)

    begun, answered = threading.Event(), threading.Event()
    monkeypatch.setattr(RunTokenizer, "encode", encode)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(client.completions.create, model="sums", prompt="Hello there " * 10**4)
        assert begun.wait(20)
        assert ask(client, max_tokens=1, timeout=10, **ENDLESS).usage.completion_tokens == 1
        answered.set()
        assert long.exception().code == "context_length_exceeded"


def test_clients_are_told_of_a_shutdown(runs, monkeypatch):
    with ThreadPoolExecutor(2) as pool:
        with serving(runs[:1]) as client:
            sizes, own = set(), client.with_options(http_client=openai.DefaultHttpxClient())
            monkeypatch.setattr(Engine, "step", lambda engine: sizes.add(len(engine.states)) or time.sleep(0.01))
            answers = pool.submit(ask, own), pool.submit(streamed, own)
            assert any(2 in sizes or time.sleep(0.01) for _ in range(2000))
        assert [answer.exception().body["code"] for answer in answers] == ["shutting_down"] * 2
        assert answers[0].exception().status_code == 503


@pytest.mark.slow
def test_lm_eval_scores_through_the_server_as_in_transformers(work):
    lm_eval = pytest.importorskip("lm_eval", reason="it needs the lm-eval extra")
    rows = [
        {"question": f"What is {n} plus 7?", "choices": ["19", "Hello", "It is"], "label": n % 3} for n in range(24)
    ]
    common = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(work.write("choices.jsonl", rows))}}
    task = common | {"task": "sums", "test_split": "train", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"}

    def scored(model, arguments):
        results = lm_eval.simple_evaluate(model, arguments, [dict(task)], batch_size=8, device="cpu", bootstrap_iters=0)
        answers = [answer for sample in results["samples"]["sums"] for answer in sample["filtered_resps"]]
        return results["results"]["sums"]["acc,none"], *map(list, zip(*answers, strict=True))

    with serving([tiny()]) as client:
        served = {"model": tiny().name, "base_url": f"{client.base_url}completions", "tokenizer": str(tiny())}
        accuracy, log_probs, are_greedy = scored("local-completions", served)
    expected = scored("hf", {"pretrained": str(tiny()), "add_bos_token": False})
    assert (accuracy, pytest.approx(log_probs, abs=1e-4), are_greedy) == expected


def test_requests_that_arrive_together_share_their_passes(client, monkeypatch):
    def answer(number):
        return text_of(client, "sums", [{"role": "user", "content": f"Hello {number}"}], **GREEDY, **ENDLESS)

    def step(engine):
        sizes.append(len(engine.states))
        own_step(engine)

    def take_turn(worker, *arguments):
        if sizes or len(worker._choices) == 8:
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
        patch.setattr(Flat, "_pass", lambda *_, **__: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            ask(client)
        with pytest.raises(openai.APIError, match="ZeroDivisionError"):
            streamed(client)
    assert text_of(client, **GREEDY) == before


def test_the_other_answers_of_a_failed_pass_go_on(client, monkeypatch):
    """A pass runs out of memory on one request, and later whenever it has more than two."""

    def answer(seed):
        options = {"seed": seed, "max_tokens": 12, "frequency_penalty": 1.5, "presence_penalty": 0.5, **ENDLESS}
        try:
            return text_of(client, "sums", [{"role": "user", "content": "Hello" * (60 if seed == 3 else 1)}], **options)
        except openai.InternalServerError as error:
            return error.body["message"]

    def step(flat, reads):
        lengths = [len(read.ids) for read in reads.values()]
        passes.append(lengths)
        if len(passes) > 3 and (len(lengths) > 2 or max(lengths, default=0) > min(passes[0]) + 40):
            raise MemoryError
        return own_step(flat, reads)

    def take_turn(worker, *arguments):
        if passes or len(worker._choices) == 6:
            own_turn(worker, *arguments)

    alone, passes, own_step, own_turn = list(map(answer, range(6))), [], Flat.step, Worker._take_turn
    monkeypatch.setattr(Flat, "step", step)
    monkeypatch.setattr(Worker, "_take_turn", take_turn)
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(answer, range(6)))
    assert "MemoryError. Send a shorter prompt" in together.pop(3)
    assert together == alone[:3] + alone[4:]


@pytest.mark.parametrize("stream", [True, False])
def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(runs, monkeypatch, stream):
    def is_admitted():
        try:
            ask(client, stream=True).close()
        except openai.RateLimitError:
            return False
        return True

    with serving(runs[:1], batch_size=1, max_waiting=1) as client:
        monkeypatch.setattr(Engine, "step", lambda _: time.sleep(0.01))  # after its start-up check, no answer ever ends
        with ask(client, stream=True):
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
    for name, alone in (
        ("r2", load_network(Run(runs[0]))),
        ("r4", load_network(Run(runs[1]))),
        ("base", load_network(Run(runs[0]), False)),
    ):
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
