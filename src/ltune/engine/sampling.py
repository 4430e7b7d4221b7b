"""How the next tokens are chosen: for the whole batch at once, on the device, without waiting for it.

Each token has its own random numbers, and wins a race in which every candidate's time is exponential, with its
probability as the rate. Rounding changes the winner only where two nearly tie. Along a cumulative distribution, it
would move every boundary, and so a row's neighbours would often change its sample.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ltune.errors import require
from ltune.model.device import to_device
from ltune.model.hardware import hardware_of

_BLOCK = 128
"""A search takes one block of the vocabulary, then one token in it. So it needs few random numbers and few indices."""
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Sampling:
    """How answers are drawn. The defaults are greedy."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None

    def __post_init__(self) -> None:
        require(self.temperature >= 0 and self.top_k >= 0, "--temperature and --top_k must not be negative.")
        require(0 < self.top_p <= 1, "--top_p must be above 0 and at most 1.")
        require(0 <= self.min_p <= 1, "--min_p must be from 0 to 1.")
        require(self.repetition_penalty > 0, "--repetition_penalty must be above 0.")
        require(
            self.temperature or (self.top_p, self.top_k, self.min_p) == (1, 0, 0),
            "--top_p, --top_k and --min_p narrow sampling. Set --temperature above 0 too.",
        )

    @property
    def adjusts_logits(self) -> bool:
        return bool(self.logit_bias or self.frequency_penalty or self.presence_penalty or self.repetition_penalty != 1)

    @property
    def is_greedy(self) -> bool:
        return not (self.temperature or self.adjusts_logits)


class Draw(NamedTuple):
    """All that decides one token, apart from the logits."""

    sampling: Sampling
    seed: tuple[int, ...]
    prompt: list[int]
    answer: list[int]
    """So far."""
    forbidden: NDArray[np.bool_] | None = None
    """By a grammar, for each token of the tokenizer."""


def _in_blocks(values: Tensor, filling: float) -> Tensor:
    """[rows, vocabulary] -> [rows, blocks, tokens]"""
    if missing := -values.shape[1] % _BLOCK:
        values = functional.pad(values, (0, missing), value=filling)
    return values.unflatten(1, (-1, _BLOCK))


def _block_of_each(blocks: Tensor, chosen: Tensor) -> Tensor:
    return blocks[torch.arange(len(blocks), device=blocks.device), chosen]


def likeliest(scores: Tensor) -> Tensor:
    """`argmax` of each row, which a CPU does not vectorize."""
    blocks = _in_blocks(scores, -torch.inf)
    block = blocks.amax(2).argmax(1)
    return block * _BLOCK + _block_of_each(blocks, block).argmax(1)


def _raced(weights: Tensor, seeds: list[tuple[int, ...]]) -> Tensor:
    """An index of each row, in proportion to its weight."""
    blocks = _in_blocks(weights, 0)
    times = np.stack([np.random.default_rng(seed).exponential(size=_BLOCK + blocks.shape[1]) for seed in seeds])
    within, between = to_device(times.clip(min=1e-20), weights.device, torch.float32).tensor_split([_BLOCK], 1)
    block = (blocks.sum(2) / between).argmax(1)
    return block * _BLOCK + (_block_of_each(blocks, block) / within).argmax(1)


def _bias(draw: Draw) -> dict[int, float]:
    sampling, bias = draw.sampling, dict(draw.sampling.logit_bias)
    if sampling.frequency_penalty or sampling.presence_penalty:
        for token, count in zip(*np.unique(np.array(draw.answer, int), return_counts=True), strict=True):
            bias[token] = bias.get(token, 0) - sampling.frequency_penalty * count - sampling.presence_penalty
    return bias


def _adjust(scores: Tensor, draws: list[Draw]) -> None:
    """Biases, penalties and grammars, in place."""
    device, (_, size), flat = scores.device, scores.shape, scores.view(-1)
    if bias := {row * size + token: value for row, draw in enumerate(draws) for token, value in _bias(draw).items()}:
        flat[to_device(np.array(list(bias)), device)] += to_device(np.array(list(bias.values())), device, scores.dtype)
    if penalized := [(row, draw) for row, draw in enumerate(draws) if draw.sampling.repetition_penalty != 1]:
        distinct = ((row, np.unique(draw.prompt + draw.answer)) for row, draw in penalized)
        seen = [row * size + tokens[tokens >= 0] for row, tokens in distinct]  # the others are of images
        factors = np.repeat([draw.sampling.repetition_penalty for _, draw in penalized], list(map(len, seen)))
        places, penalty = to_device(np.concatenate(seen), device), to_device(factors, device, scores.dtype)
        flat[places] = torch.where(flat[places] < 0, flat[places] * penalty, flat[places] / penalty)
    if constrained := {row: draw.forbidden for row, draw in enumerate(draws) if draw.forbidden is not None}:
        forbidden = np.zeros(scores.shape, bool)
        for row, tokens in constrained.items():  # the head may have more rows than the tokenizer has tokens
            forbidden[row, : len(tokens)], forbidden[row, len(tokens) :] = tokens[:size], True
        scores.masked_fill_(to_device(forbidden, device), -torch.inf)


def _column(values: Sequence[float], like: Tensor) -> Tensor:
    return to_device(np.array(values)[:, None], like.device, like.dtype)


def _narrow(weights: Tensor, settings: list[Sampling]) -> None:
    """In place, in transformers' order: top-k, top-p of what is left, and min-p. The greatest weight is 1."""
    least = _column([sampling.min_p for sampling in settings], weights)
    if any(sampling.top_k or sampling.top_p < 1 for sampling in settings):
        counts = [min(sampling.top_k or weights.shape[1], weights.shape[1]) for sampling in settings]
        ranked = hardware_of(weights.device).greatest(weights, max(counts))
        sums, last = ranked.cumsum(1), _column(counts, weights).long() - 1
        # With a top_p of 1, the rounding of the sums must not cut the tail off.
        wanted = sums.gather(1, last) * _column([s.top_p if s.top_p < 1 else 2 for s in settings], weights)
        least = least.maximum(ranked.gather(1, torch.searchsorted(sums, wanted).minimum(last)))
    weights.masked_fill_(weights < least, 0)


def choose(logits: Tensor, draws: list[Draw]) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-probability under the row's settings. `logits` [rows, vocabulary] is used up."""
    _adjust(logits, draws)
    settings = [draw.sampling for draw in draws]
    if not any(sampling.temperature for sampling in settings):
        return likeliest(logits), logits.new_zeros(len(draws))
    greedy = likeliest(logits)
    # From 0 down, so that a tiny temperature cannot overflow.
    logits -= logits.gather(1, greedy[:, None])
    weights = logits.div_(_column([max(sampling.temperature, _TINY) for sampling in settings], logits)).exp_()
    if any(sampling.top_k or sampling.top_p < 1 or sampling.min_p for sampling in settings):
        _narrow(weights, settings)
    drawn = _raced(weights, [draw.seed for draw in draws])
    log_probs = (weights.gather(1, drawn[:, None])[:, 0] / weights.sum(1)).log()
    is_drawn = to_device(np.array([sampling.temperature > 0 for sampling in settings]), logits.device)
    return drawn.where(is_drawn, greedy), log_probs.where(is_drawn, 0)
