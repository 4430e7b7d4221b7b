"""The client for OpenAI's protocol, against a loopback server that misbehaves on cue."""

import threading
import time
from email.utils import formatdate
from itertools import pairwise

import pytest

from ltune.endpoint import Client, Endpoint, parted, retry_after
from ltune.errors import UserError
from tests.support.endpoints import endpoint


def ask(named, count=1):
    chats = [[{"role": "user", "content": str(n)}] for n in range(count)]
    return Client(Endpoint.parse(named, "--against"), "--against").ask(chats, 5)


def echo(body):
    return body["messages"][-1]["content"]


def test_answers_keep_their_order_and_the_only_model_needs_no_name():
    with endpoint(echo) as (url, requests):
        assert ask(url.removesuffix("/v1"), 9) == list("012345678")
    assert {(r.body["model"], r.body["temperature"], r.body["max_tokens"]) for r in requests} == {("theirs", 0, 5)}


def test_it_waits_as_long_as_it_is_told(monkeypatch):
    monkeypatch.setattr("ltune.endpoint._FIRST_PAUSE", 0)
    refusals = [(429, {"Retry-After": "0.3"}, "Slow down")]
    with endpoint(lambda body: refusals.pop() if refusals else echo(body)) as (url, requests):
        assert ask({"url": url, "concurrency": 1}, 2) == ["0", "1"]
    assert requests[1].time - requests[0].time >= 0.3
    assert retry_after({"retry-after": formatdate(time.time() + 100, usegmt=True)}) == pytest.approx(100, abs=20)
    assert retry_after({"retry-after": "soon"}) is None


def test_a_request_that_loses_its_turn_to_others_keeps_its_tries():
    """The first is refused more often than it has tries, and each time another is answered."""
    turns, refusals = threading.Semaphore(0), []

    def limited(body):
        if echo(body) != "0":
            turns.acquire(timeout=5)
        elif len(refusals) < 10:
            refusals.append(turns.release())
            return 429, {"Retry-After": "0.05"}, "Slow down"
        return echo(body)

    with endpoint(limited) as (url, _):
        assert ask({"url": url, "concurrency": 2}, 11) == list(map(str, range(11)))


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Hm</think> Yes", ("Hm", "Yes")),
        (" <think>Hm", ("Hm", "")),
        ("Write <think> and </think>.", ("", "Write <think> and </think>.")),
    ],
)
def test_reasoning_is_no_part_of_an_answer(text, parts):
    assert parted(text) == parts


def test_all_threads_keep_to_one_rate():
    with endpoint(echo) as (url, requests):
        started = time.monotonic()
        ask({"url": f"{url}#m", "requests_per_minute": 600}, 4)
    assert all(request.time - started >= 0.1 * n for n, request in enumerate(sorted(requests, key=lambda r: r.time)))


def test_a_key_goes_only_where_it_is_meant_to(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "openai")
    monkeypatch.setenv("MY_KEY", "mine")
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    with endpoint(echo) as (url, requests):
        ask(url)
        ask({"url": url, "key_env": "MY_KEY"})
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        ask(url)
    assert [request.key for request in requests] == [None, "Bearer mine", "Bearer openai"]


def test_rows_follow_no_redirect():
    with (
        endpoint(echo) as (elsewhere, received),
        endpoint(lambda _: (307, {"Location": elsewhere}, "")) as (url, _),
        pytest.raises(UserError, match="answers 307"),
    ):
        ask(url)
    assert not received


def test_a_reasoning_model_gets_the_parameters_that_it_takes():
    def strict(body):
        if "max_tokens" in body:
            return 400, {}, "Use 'max_completion_tokens' instead."
        return (400, {}, "'temperature' does not support 0") if "temperature" in body else "<think>Hm</think> Yes"

    with endpoint(strict) as (url, requests):
        assert ask(url) == ["Yes"]
    assert [a.body.keys() - b.body.keys() for a, b in pairwise(requests)] == [{"max_tokens"}, {"temperature"}]


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ((401, {}, ""), "refuses the key"),
        ((400, {}, "The key secret has no credit"), r"answers 400: The key \*\*\* has no credit"),
        ((429, {"Retry-After": 86400}, ""), "asks to wait 86400 seconds"),
        ((503, {"Retry-After": 0}, "Busy"), "answers 503: Busy"),
        ((200, {}, "<html>"), "does not answer in JSON"),
        ((200, {}, '{"choices": [{"message": {}, "finish_reason": "error"}]}'), "failed during an answer"),
        ((200, {}, '{"choices": []}'), "does not answer with a chat completion"),
    ],
)
def test_a_servers_fault_is_named(monkeypatch, reply, message):
    monkeypatch.setenv("MY_KEY", "secret")
    with endpoint(lambda _: reply) as (url, _), pytest.raises(UserError, match=message):
        ask({"url": url, "key_env": "MY_KEY"})


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ("http://me:word@localhost/v1", "no password"),
        ({"url": "localhost:8000"}, "must be like"),
        ({"url": "http://localhost", "key": "abc"}, "key_env"),
        ({"url": "http://localhost", "key_env": "NOT_SET_ANYWHERE"}, "variable that is set"),
        ({"url": "http://localhost", "concurrency": 0}, "above 0"),
    ],
)
def test_a_mistake_in_its_name_is_refused(named, message):
    with pytest.raises(UserError, match=message):
        Endpoint.parse(named, "--against")
