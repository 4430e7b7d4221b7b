"""What a row needs of the model, written as if it ran alone: a generator that yields reads and is sent their logits."""

from collections.abc import Collection, Generator
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from ltune.inference.engine.sampling import Sampling, chooser
from ltune.types import Sequence

MOST_ASKED = 256
"""Of one read, so that logits never take much memory."""


class Read(NamedTuple):
    """A whole sequence. Whatever start it has in common with the program's last read is not computed again."""

    ids: list[int]
    asked: int = 1
    """The answer is [asked, vocabulary], in float32: the logits after each of these last tokens."""


Result = TypeVar("Result")
Program = Generator[Read, Tensor, Result]


class Completion(NamedTuple):
    ids: list[int]
    """Without the stop token."""
    stopped: bool
    """Whether it ended by itself."""


def answering(
    prompt: list[int], sampling: Sampling, stop_ids: Collection[int], known: list[int] | None = None
) -> Program[Completion]:
    """`known` is how the answer starts."""
    choose, ids = chooser(sampling), list[int]()
    while len(ids) < sampling.max_new_tokens:
        if known and len(ids) < len(known):
            token = known[len(ids)]
        else:
            (logits,) = yield Read(prompt + ids)
            token = choose(prompt + ids, logits)
        if token in stop_ids:
            return Completion(ids, True)
        ids.append(token)
    return Completion(ids, False)


class Forced(NamedTuple):
    """By the place of each trained token."""

    log_probs: dict[int, float]
    guesses: dict[int, int]
    """The likeliest token there."""


def forcing(sequence: Sequence) -> Program[Forced]:
    """What the model makes of each trained token, after the true ones before it."""
    ids, forced = sequence.ids.tolist(), Forced({}, {})
    places = np.flatnonzero(sequence.trained)
    for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
        for at in range(0, len(run), MOST_ASKED):
            part = run[at : at + MOST_ASKED].tolist()
            logits = yield Read(ids[: part[-1]], len(part))
            targets = torch.tensor([[ids[place]] for place in part], device=logits.device)
            forced.log_probs.update(zip(part, logits.log_softmax(1).gather(1, targets)[:, 0].tolist(), strict=True))
            forced.guesses.update(zip(part, logits.max(1).indices.tolist(), strict=True))
    return forced


def ranking(prompt: list[int], choices: list[list[int]]) -> Program[tuple[int, float]]:
    """Which of the choices is the likeliest to follow, and its log-probability.

    A choice is at most as likely as its start. So only the one whose known start is the likeliest is ever read, and
    once that one is known to its end, none can beat it.
    """
    bounds, depths = [0.0] * len(choices), [0] * len(choices)
    while True:
        best = max(range(len(choices)), key=bounds.__getitem__)
        path, start = choices[best], depths[best]
        if start == len(path):
            return best, bounds[best]
        logits = yield Read(prompt + path[:-1], len(path) - start)
        for depth, log_probs in enumerate(logits.log_softmax(1), start):
            here = [n for n, ids in enumerate(choices) if depths[n] == depth < len(ids) and ids[:depth] == path[:depth]]
            for n, log_prob in zip(here, log_probs[[choices[n][depth] for n in here]].tolist(), strict=True):
                bounds[n] += log_prob
                depths[n] += 1
