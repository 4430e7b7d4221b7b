"""What a row needs of the model, written as if it ran alone: a generator that yields reads and is sent their scores."""

import math
import secrets
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from os.path import commonprefix
from typing import Literal, NamedTuple, TypeVar

import numpy as np
import xxhash
from numpy.typing import NDArray

from ltune.engine.grammars import Grammar, Matcher
from ltune.engine.reads import MOST_ASKED, Read, Scores, Token
from ltune.engine.sampling import Draw, Sampling
from ltune.errors import require
from ltune.model.network import Network

Result = TypeVar("Result")
Coroutine = Generator[Read, Scores, Result]


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    sampling: Sampling = field(default_factory=Sampling)
    number: int = 0
    """Which of the prompt's samples it is. With the seed and the prompt, it decides the random numbers."""
    grammar: Grammar | None = None
    top_log_probs: int = 0
    """How many of the likeliest tokens each token comes with."""
    on_token: Callable[[Token], None] | None = None
    """Called with each token as it is drawn, the stop token too."""


class Completion(NamedTuple):
    tokens: list[Token]
    """The stop token, if there was one, is the last."""
    finish_reason: Literal["stop", "length"]

    @property
    def stopped(self) -> bool:
        return self.finish_reason == "stop"

    @property
    def ids(self) -> list[int]:
        """Without the stop token."""
        return [token.id for token in (self.tokens[:-1] if self.stopped else self.tokens)]


def check_prompt(network: Network, prompt: list[int]) -> None:
    limit = network.max_positions
    require(len(prompt) < limit, f"A prompt has {len(prompt)} tokens, and the model has {limit} positions. Shorten it.")
    require(prompt, "A prompt is empty, and this model has no token to start from.")


def _draft(ids: list[int], count: int) -> list[int]:
    """A guess at the next tokens: those that last followed the same ending."""
    if count > 0 and min(ids) < 0:  # what follows the last image
        ids = list(takewhile(lambda token: token >= 0, reversed(ids)))[::-1]
    text = "".join(map(chr, ids)) if count > 0 else ""
    for length in (3, 2, 1):
        if (place := text.rfind(text[-length:], 0, -1)) >= 0:
            return ids[place + length : place + length + count]
    return []


def _drawing(request: Request, seed: int, ids: list[int], spare: int, matcher: Matcher | None) -> Coroutine[Scores]:
    """The next token, and one more for each token of a draft that turns out right. A draft changes no answer."""
    prompt, forbidden = request.prompt, matcher.forbidden() if matcher else None
    draft = [] if matcher else _draft(prompt + ids, spare)
    draws = [
        Draw(request.sampling, (seed, len(ids) + n), prompt, ids + draft[:n], forbidden) for n in range(len(draft) + 1)
    ]
    scores = yield Read(prompt + ids + draft, len(draws), top=request.top_log_probs, draws=draws)
    right = len(commonprefix([draft, [token.id for token in scores.drawn]]))
    return scores._replace(drawn=scores.drawn[: right + 1])


def completing(network: Network, request: Request, known: Sequence[Token] = ()) -> Coroutine[Completion]:
    """`known` is how the answer starts. It ends at the model's last position, if not before."""
    prompt, sampling = request.prompt, request.sampling
    matcher = request.grammar.matcher() if request.grammar else None
    count = min(sampling.max_new_tokens, network.max_positions - len(prompt))
    seed = secrets.randbits(64) if sampling.seed is None else sampling.seed % 2**64
    stream = xxhash.xxh3_128_intdigest(np.array([request.number, *prompt], np.int64).tobytes(), seed)
    tokens, ids, coming, spare = list[Token](), list[int](), list(known), 0
    while len(ids) < count:
        if not coming:
            scores = yield from _drawing(request, stream, ids, min(spare, count - len(ids) - 1), matcher)
            coming, spare = scores.drawn, scores.spare_tokens
        token = coming.pop(0)
        require(not math.isnan(token.sampled_log_prob), "The model's logits are NaN, so no token can be sampled.")
        tokens.append(token)
        if request.on_token:
            request.on_token(token)
        if token.id in network.vocabulary.stop_ids:
            return Completion(tokens, "stop")
        ids.append(token.id)
        if matcher:
            matcher.accept(token.id)
    return Completion(tokens, "length")


def forcing(ids: list[int], places: NDArray[np.int64], top: int) -> Coroutine[dict[int, Token]]:
    """What the model makes of the tokens at these places, each after the true ones before it."""
    found = {}
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        for at in range(0, len(run), MOST_ASKED):
            part = run[at : at + MOST_ASKED].tolist()
            scores = yield Read(ids[: part[-1]], len(part), np.array([[ids[place]] for place in part]), top)
            for place, (log_prob,), likeliest in zip(part, scores.log_probs.tolist(), scores.likeliest, strict=True):
                found[place] = Token(ids[place], log_prob, likeliest)
    return found


def ranking(prompt: list[int], choices: list[list[int]]) -> Coroutine[tuple[int, float]]:
    """Which of the choices is the likeliest to follow, and its log-probability.

    A choice is at most as likely as its prefix. So only the one whose known prefix is the likeliest is ever read, and
    once that one is known to its end, none can beat it.
    """
    bounds, depths = [0.0] * len(choices), [0] * len(choices)
    table = np.zeros((max(map(len, choices)), len(choices)), np.int64)
    for number, ids in enumerate(choices):
        table[: len(ids), number] = ids
    while True:
        best = max(range(len(choices)), key=bounds.__getitem__)
        path, start = choices[best], depths[best]
        if start == len(path):
            return best, bounds[best]
        stop = min(len(path), start + MOST_ASKED)
        scores = yield Read(prompt + path[: stop - 1], stop - start, table[start:stop])
        for depth, log_probs in enumerate(scores.log_probs.tolist(), start):
            for number, ids in enumerate(choices):
                if depths[number] == depth < len(ids) and ids[:depth] == path[:depth]:
                    bounds[number] += log_probs[number]
                    depths[number] += 1
