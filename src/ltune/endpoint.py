"""A client for an OpenAI-compatible server that the user has named."""

import logging
import os
import threading
import time
from collections.abc import Generator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, fields
from email.utils import parsedate_to_datetime
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from huggingface_hub.utils import httpx

from ltune.errors import UserError, described, did_you_mean, require

log = logging.getLogger(__name__)

_OPENAI_URL = "https://api.openai.com/v1"
_PASSING = (408, 409, 429, 500, 502, 503, 504, 529)
_FAILED, _CUT = ("error", "abort"), ("length", "content_filter")
"""Values of `finish_reason`."""
_TRIES = 7
_FIRST_PAUSE, _LONGEST_PAUSE, _TIMEOUT = 0.5, 600, 600
"""In seconds."""


def is_endpoint(named: Any) -> bool:
    return "url" in named if isinstance(named, Mapping) else str(named).lower().startswith(("http://", "https://"))


@dataclass(frozen=True)
class Endpoint:
    url: str
    """What comes before /chat/completions."""
    model: str | None = None
    """Default: the server's only one."""
    key_env: str | None = None
    """The environment variable that holds the key."""
    concurrency: int = 4
    requests_per_minute: float | None = None

    @classmethod
    def parse(cls, named: str | Mapping[str, Any], key: str) -> "Endpoint":
        """`URL`, `URL#MODEL`, or a mapping of the fields. `key` is the flag or config key that named it."""
        values, known = {"url": named} if isinstance(named, str) else dict(named), [f.name for f in fields(cls)]
        for name in values:
            hint = f"{did_you_mean(str(name), known)} It has: {', '.join(known)}."
            require(name in known, f"{key}: an endpoint has no option {name}.{hint}", key)
        url, _, model = str(values["url"]).partition("#")
        try:
            parts = urlsplit(url)
            is_url = is_endpoint(url) and parts.hostname and parts.port != 0
        except ValueError:
            is_url = False
        require(is_url, f"{key}: the url must be like http://localhost:8000/v1.", key)
        # It is stored with the scores, and shown in the model card.
        require(
            "@" not in parts.netloc and not parts.query,
            f"{key}: the url must have no password or query. Put a key in a variable, and name that as key_env.",
            key,
        )
        for name, kind in (("concurrency", int), ("requests_per_minute", int | float)):
            value = values.get(name, 1)
            require(isinstance(value, kind) and value > 0, f"{key}: {name} must be a number above 0.", key)
        variable = values.get("key_env")
        require(
            variable is None or os.environ.get(str(variable)),
            f"{key}: key_env must be the name of an environment variable that is set, such as MY_KEY.",
            key,
        )
        url = url.rstrip("/").removesuffix("/chat/completions") + ("" if parts.path.strip("/") else "/v1")
        return cls(**values | {"url": url, "model": str(values.get("model") or model) or None})

    @property
    def key(self) -> str:
        """OpenAI's key goes only where OpenAI's own client would send it."""
        is_its_own = urlsplit(self.url)[:2] == urlsplit(os.environ.get("OPENAI_BASE_URL") or _OPENAI_URL)[:2]
        return os.environ.get(self.key_env or ("OPENAI_API_KEY" if is_its_own else ""), "").strip()


def parted(text: str) -> tuple[str, str]:
    """Another system's reasoning and its answer. Its prompt may have opened the reasoning, which then only closes."""
    reasoning, closing, answer = text.strip().removeprefix("<think>").partition("</think>")
    reasons = text.lstrip().startswith("<think>") or (closing and "<think>" not in reasoning)
    return (reasoning.strip(), answer.strip()) if reasons else ("", text.strip())


class Answer(NamedTuple):
    message: dict[str, Any]
    """As the server wrote it."""
    stopped: bool

    @property
    def content(self) -> str:
        """Some servers leave the reasoning in it."""
        return parted(self.message.get("content") or "")[1]


def retry_after(headers: Mapping[str, str]) -> float | None:
    """In seconds. The header has either those or a date."""
    with suppress(KeyError, ValueError):
        return max(0.0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


class _Pace:
    """The earliest time for the next request. All threads keep to it, so one that is told to wait holds them all."""

    def __init__(self, requests_per_minute: float | None) -> None:
        self._gap = 60 / requests_per_minute if requests_per_minute else 0.0
        self._next, self._lock, self.ended = 0.0, threading.Lock(), threading.Event()

    def hold(self, seconds: float) -> None:
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)

    def wait(self) -> None:
        while not self.ended.is_set():
            with self._lock:
                if (left := self._next - time.monotonic()) <= 0:
                    self._next = time.monotonic() + self._gap
                    return
            self.ended.wait(left)
        raise InterruptedError


class Client:
    def __init__(self, endpoint: Endpoint, key: str) -> None:
        """`key` is the flag or config key that named it. Without a model's name, the server is asked for it."""
        self.endpoint, self._key, self._secret = endpoint, key, endpoint.key
        require(
            self._secret.isascii() and self._secret.isprintable(),
            f"{key}: the API key has characters that no key has. Set its variable again.",
        )
        self._pace = _Pace(endpoint.requests_per_minute)
        self._options: dict[str, Any] = {"temperature": 0}
        self._limit_name, self._answered = "max_tokens", 0
        self.model = endpoint.model or self._only_model()

    def _connection(self) -> Any:
        """It follows no redirect, so rows go to no other server."""
        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        return httpx.Client(base_url=self.endpoint.url, headers=headers, timeout=httpx.Timeout(_TIMEOUT, connect=10))

    def _fault(self, what: str) -> UserError:
        shown = what.replace(self._secret, "***") if self._secret else what
        return UserError(f"{self._key}: {self.endpoint.url} {shown[:500]}", self._key)

    def _only_model(self) -> str:
        with self._connection() as connection:
            response = self._send(connection, "GET", "models")
        try:
            names = [str(model["id"]) for model in self._body(response)["data"]]
        except (KeyError, TypeError):
            raise self._fault("lists no models. Name one, as in URL#MODEL.") from None
        if len(names) != 1:
            raise self._fault(f"has {len(names)} models. Name one, as in URL#MODEL: {', '.join(names[:10])}.")
        return names[0]

    def listing(self) -> Any:
        """What the server says of the model, if anything. Its date changes when the server takes other weights."""
        with self._connection() as connection:
            response = self._send(connection, "GET", "models")
        with suppress(ValueError, KeyError, TypeError):
            models = response.json()["data"]
            return [model for model in models if model["id"] == self.model] or models  # some answer to any name
        return None

    def _send(self, connection: Any, method: str, path: str, body: Any = None) -> Any:
        """Again after a fault that may pass: when the server says, or else after twice as long each time.

        Under a rate limit the threads compete for each turn, so tries count only since the last answer to any of them.
        """
        tries, answered = 0, self._answered
        while True:
            self._pace.wait()
            tries += 1
            pause = _FIRST_PAUSE * 2 ** (tries - 1)
            try:
                response = connection.request(method, path, json=body)
            except httpx.HTTPError as error:
                if tries > 2:
                    raise self._fault(f"does not answer: {described(error)}. Is the server running?") from None
            else:
                if response.status_code == 429 and answered != self._answered:
                    tries, answered = 0, self._answered
                if response.status_code not in _PASSING or tries == _TRIES:
                    return response
                pause = asked if (asked := retry_after(response.headers)) is not None else pause
                if pause > _LONGEST_PAUSE:
                    raise self._fault(f"asks to wait {pause:.0f} seconds. Run the command again then.")
                if pause >= 5:
                    log.info(f"{self.endpoint.url} answers {response.status_code}. Waiting {pause:.0f} seconds.")
            self._pace.hold(pause)

    def _body(self, response: Any) -> Any:
        if response.status_code in (401, 403):
            fix = f"Put its key in a variable, and name that: '{{url: {self.endpoint.url}, key_env: MY_KEY}}'."
            raise self._fault(
                f"refuses the key, with status {response.status_code}." if self._secret else f"needs a key. {fix}"
            )
        if response.status_code != 200:
            raise self._fault(f"answers {response.status_code}: {' '.join(response.text.split())}")
        try:
            return response.json()
        except ValueError:
            raise self._fault("does not answer in JSON. The url usually ends in /v1.") from None

    def _answer(self, connection: Any, request: Mapping[str, Any], max_tokens: int) -> Answer:
        body = {"model": self.model, **self._options, self._limit_name: max_tokens, **request}
        response = self._send(connection, "POST", "chat/completions", body)
        if response.status_code == 400:  # OpenAI's reasoning models refuse both, and older servers know no others
            if "max_tokens" in body and "'max_completion_tokens'" in response.text:
                self._limit_name = "max_completion_tokens"
                return self._answer(connection, request, max_tokens)
            if "temperature" in body and "'temperature'" in response.text:
                if self._options.pop("temperature", None) is not None:
                    log.warning(f"{self.model} takes no temperature, so its answers are sampled.")
                return self._answer(connection, request, max_tokens)
        try:
            choice = self._body(response)["choices"][0]
            answer = Answer(choice["message"], choice.get("finish_reason") not in _CUT)
            _ = answer.content
        except (LookupError, TypeError, AttributeError):
            raise self._fault(f"does not answer with a chat completion: {' '.join(response.text.split())}") from None
        if choice.get("finish_reason") in _FAILED:
            raise self._fault(f"failed during an answer. Run the command again: {' '.join(response.text.split())}")
        self._answered += 1
        return answer

    def answers(
        self, requests: Sequence[Mapping[str, Any]], max_tokens: int
    ) -> Generator[tuple[int, Answer], None, None]:
        """Each one's index and its greedy answer, as they come. A request has `messages`, and may have `tools`."""
        self._pace.ended.clear()
        with self._connection() as connection, ThreadPoolExecutor(self.endpoint.concurrency) as pool:
            asked = {pool.submit(self._answer, connection, each, max_tokens): n for n, each in enumerate(requests)}
            try:
                for future in as_completed(asked):
                    yield asked[future], future.result()
            finally:
                self._pace.ended.set()
                pool.shutdown(cancel_futures=True)

    def ask(self, chats: Sequence[Any], max_tokens: int) -> list[str | None]:
        """The content of each answer, or None for one that was cut off."""
        found = dict(self.answers([{"messages": chat} for chat in chats], max_tokens))
        return [answer.content if answer.stopped else None for _, answer in sorted(found.items())]
