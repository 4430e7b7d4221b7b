"""What a model makes of rows: the loss of each, its answer, and its likeliest label.

All three come from one reading of the prompt. The pass that measures the loss also shows how far the
greedy answer follows the reference, so a right answer needs no generation at all.
"""

import math
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
import torch

from ltune.engine.coroutines import Coroutine, Request, check_prompt, completing, forcing, ranking
from ltune.engine.generate import BATCH_SIZE, run_coroutines
from ltune.engine.grammars import Grammar
from ltune.engine.reads import Token
from ltune.engine.sampling import Sampling
from ltune.model.network import Network
from ltune.model.output import Output
from ltune.objectives.reference import key_of
from ltune.types import Example, Sequence

Labels = dict[str, list[int]]
"""Each one's tokens, with the stop token."""
_BLOCK = 256
"""Rows among which shared prefixes are looked for."""


class Problem(NamedTuple):
    example: Example = ()
    """Whose loss is wanted."""
    prompt: list[int] | None = None
    labels: Labels | None = None
    """To be ranked as answers to the prompt."""
    grammar: Grammar | None = None
    number: int = 0
    """Which of the prompt's samples the answer is."""


class Outcome(NamedTuple):
    total_loss: float = 0.0
    tokens: int = 0
    right_tokens: int = 0
    ids: list[int] = []  # noqa: RUF012 (never changed)
    stopped: bool = False
    label: str | None = None
    confidence: float | None = None
    """The probability that the model answers with that label and stops."""
    log_prob: float = 0.0
    """Of the answer, with its stop token."""

    @property
    def loss(self) -> float | None:
        return self.total_loss / self.tokens if self.tokens else None


def _greedy_prefix(forced: dict[int, Token], start: int) -> list[Token]:
    """The model's own tokens from `start` on, through the first that departs from the forced ones."""
    known: list[Token] = []
    while token := forced.get(start + len(known)):
        known.append(Token(*token.likeliest[0], []))
        if known[-1].id != token.id:
            break
    return known


def _likeliest(prompt: list[int], labels: Labels, known: dict[tuple[int, ...], float]) -> Coroutine[tuple[str, float]]:
    """`known` has the log-probabilities of some answers. If one has over half, no other is likelier."""
    for label, ids in labels.items():
        if (probability := math.exp(known.get(tuple(ids), -math.inf))) > 0.5:
            return label, probability
    number, log_prob = yield from ranking(prompt, list(labels.values()))
    return list(labels)[number], math.exp(log_prob)


def _solving(network: Network, problem: Problem, sampling: Sampling) -> Coroutine[Outcome]:
    prompt, labels, trained = problem.prompt, problem.labels, list[Token]()
    assert prompt
    known, log_probs = list[Token](), dict[tuple[int, ...], float]()
    for sequence in problem.example:
        ids = sequence.id_list()
        forced = yield from forcing(ids, np.flatnonzero(sequence.trained), top=1)
        trained += forced.values()
        if ids[: len(prompt)] == prompt:
            known = _greedy_prefix(forced, len(prompt)) if sampling.is_greedy and not problem.grammar else []
            places = range(len(prompt), len(ids))
            log_probs[tuple(ids[len(prompt) :])] = sum(forced[n].log_prob if n in forced else -math.inf for n in places)
    completion = yield from completing(network, Request(prompt, sampling, problem.number, problem.grammar), known)
    log_prob = log_probs[tuple(token.id for token in completion.tokens)] = sum(t.log_prob for t in completion.tokens)
    label, confidence = (yield from _likeliest(prompt, labels, log_probs)) if labels else (None, None)
    return Outcome(
        total_loss=-sum(token.log_prob for token in trained),
        tokens=len(trained),
        right_tokens=sum(token.id == token.likeliest[0][0] for token in trained),
        ids=completion.ids,
        stopped=completion.stopped,
        label=label,
        confidence=confidence,
        log_prob=log_prob,
    )


def _losses(network: Network, examples: list[Example], most_examples: int | None) -> Iterator[tuple[int, Outcome]]:
    budget = network.scoring_budget(most_examples)
    for start in range(0, len(examples), _BLOCK):
        waiting = {n: list(map(key_of, example)) for n, example in enumerate(examples[start : start + _BLOCK], start)}
        found: dict[bytes, list[float]] = {}
        micro_batches: list[list[Sequence]] = network.split([examples[n] for n in waiting if examples[n]], budget)
        for batch in [[], *micro_batches]:
            if batch:
                with torch.no_grad():
                    found |= zip(map(key_of, batch), network(batch, Output.sequence_sums).tolist(), strict=True)
            for number in [n for n, keys in waiting.items() if all(key in found for key in keys)]:
                total, tokens, right = (sum(found[key][n] for key in waiting[number]) for n in range(3))
                del waiting[number]
                yield number, Outcome(total, int(tokens), int(right))


def solve(
    network: Network,
    problems: list[Problem],
    sampling: Sampling,
    batch_size: int = BATCH_SIZE,
    most_examples: int | None = None,
) -> Generator[tuple[int, Outcome], None, None]:
    """Each problem's index and its outcome, as they are found. `most_examples` bounds a pass for losses alone."""
    prompts = {n: problem.prompt for n, problem in enumerate(problems) if problem.prompt}
    for prompt in prompts.values():
        check_prompt(network, prompt)
    asked, coroutines = list(prompts), [_solving(network, problems[n], sampling) for n in prompts]
    for n, outcome in run_coroutines(network, coroutines, list(prompts.values()), batch_size):
        yield asked[n], outcome

    unasked = [n for n in range(len(problems)) if n not in prompts]
    for n, outcome in _losses(network, [problems[n].example for n in unasked], most_examples):
        yield unasked[n], outcome
