"""What a sequence asks of a pass, and what it gets. The logits stay on the device, and one copy brings the rest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune.engine.sampling import Draw, choose, likeliest
from ltune.model.device import to_device
from ltune.model.hardware import hardware_of

MOST_ASKED = 256
"""Positions whose logits exist at once."""


class Read(NamedTuple):
    """A whole sequence, of which the cache may have most. The other fields say what is wanted at its end."""

    ids: list[int]
    asked: int = 1
    """How many of its last tokens have their predictions looked at."""
    targets: NDArray[np.int64] | None = None
    """[asked, any]: tokens whose log-probabilities are wanted."""
    top: int = 0
    """How many of the likeliest tokens are wanted."""
    draws: Sequence[Draw] = ()
    """For the token after each of its last few."""


class Token(NamedTuple):
    id: int
    log_prob: float
    """The model's own, before any sampling setting."""
    likeliest: list[tuple[int, float]]
    sampled_log_prob: float = 0.0
    """Under the distribution that it was drawn from: after temperature, penalties, narrowing and grammar."""


class Scores(NamedTuple):
    log_probs: NDArray[np.float32]
    """Of the targets, in their shape."""
    likeliest: list[list[tuple[int, float]]]
    """For each position that was asked for."""
    drawn: list[Token]
    spare_tokens: int = 0
    """How many more than one the next read can add at no cost."""


def _log_sums(logits: Tensor, best: Tensor) -> Tensor:
    """Each row's log-sum-exp. `log_softmax` is one kernel, and in parts it needs no second tensor of this size."""
    rows = max(hardware_of(logits.device).chunk_logits // logits.shape[1], 1)
    parts = zip(logits.split(rows), best[:, None].split(rows), strict=True)
    return torch.cat([part.gather(1, tokens) - part.log_softmax(1).gather(1, tokens) for part, tokens in parts])


def _measured(logits: Tensor, reads: list[Read], ends: NDArray[np.int64]) -> list[Tensor]:
    """The targets' log-probabilities, the likeliest tokens and theirs, and three numbers for each draw."""
    device, size, best = logits.device, logits.shape[1], likeliest(logits)
    log_sums = _log_sums(logits, best)
    of_targets = top = drawn = logits.new_empty(0)
    places = [
        (np.arange(end - read.asked, end)[:, None] * size + read.targets).ravel()
        for read, end in zip(reads, ends, strict=True)
        if read.targets is not None
    ]
    if places:
        indices = to_device(np.concatenate(places), device)
        of_targets = logits.take(indices) - log_sums.take(indices // size)
    if count := max(read.top for read in reads):
        tokens = best[:, None] if count == 1 else logits.topk(count).indices
        top = torch.stack([tokens.float(), logits.gather(1, tokens) - log_sums])
    if draws := [draw for read in reads for draw in read.draws]:
        rows = [row for read, end in zip(reads, ends, strict=True) for row in range(end - len(read.draws), end)]
        lasts = to_device(np.array(rows), device)
        tokens, sampled = best[lasts], logits.new_zeros(len(draws))
        if not all(draw.sampling.is_greedy and draw.forbidden is None for draw in draws):
            tokens, sampled = choose(logits.index_select(0, lasts), draws)
        drawn = torch.stack([tokens.float(), logits[lasts, tokens] - log_sums[lasts, 0], sampled], 1)
    return [of_targets, top, drawn]


def score(logits: Tensor, reads: list[Read]) -> list[Scores]:
    """`logits` is [positions, vocabulary] in float32, one read after another."""
    ends = np.cumsum([read.asked for read in reads])
    parts = _measured(logits, reads, ends)
    numbers = torch.cat([part.flatten() for part in parts]).cpu().numpy()  # float32 holds every token id exactly
    of_targets, top, drawn = np.split(numbers, np.cumsum([part.numel() for part in parts[:-1]]))
    (top_ids, top_log_probs), draws = top.reshape(2, ends[-1], -1), iter(drawn.reshape(-1, 3).tolist())
    results, done = [], 0
    for read, end in zip(reads, ends.tolist(), strict=True):
        width = 0 if read.targets is None else read.targets.shape[1]
        log_probs, done = of_targets[done : done + read.asked * width], done + read.asked * width
        own = slice(end - read.asked, end), slice(read.top)
        pairs = zip(top_ids[own].astype(int).tolist(), top_log_probs[own].tolist(), strict=True)
        best = [list(zip(*pair, strict=True)) for pair in pairs]
        chosen = zip(best[read.asked - len(read.draws) :], draws, strict=False)
        tokens = [Token(int(token), log_prob, others, sampled) for others, (token, log_prob, sampled) in chosen]
        results.append(Scores(log_probs.reshape(read.asked, width), best, tokens))
    return results
