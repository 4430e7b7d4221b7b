"""What a model makes of rows: the loss of each, its answer, and its likeliest label.

On the engine all three come from one reading of the prompt. The pass that measures the loss also shows how far the
greedy answer follows the reference, so a right answer needs no generation at all.
"""

import math
from collections.abc import Generator, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from ltune.inference.engine.engine import running
from ltune.inference.engine.programs import Forced, Program, answering, forcing, ranking
from ltune.inference.engine.sampling import Sampling
from ltune.inference.generate import generate, run_on_engine, runs_together, sampling_for
from ltune.model import batches
from ltune.model.network import Network
from ltune.model.objectives.output import Output
from ltune.model.objectives.reference import key_of
from ltune.model.planning.footprint import preferred_tokens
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


class Outcome(NamedTuple):
    total_loss: float = 0.0
    tokens: int = 0
    right_tokens: int = 0
    ids: list[int] = []  # noqa: RUF012 (never changed)
    stopped: bool = False
    label: str | None = None
    confidence: float | None = None
    """The probability that the model answers with that label and stops."""

    @property
    def loss(self) -> float | None:
        return self.total_loss / self.tokens if self.tokens else None


def _likeliest(prompt: list[int], labels: Labels) -> Program[tuple[str, float]]:
    number, log_prob = yield from ranking(prompt, list(labels.values()))
    return list(labels)[number], math.exp(log_prob)


def _greedy_start(ids: list[int], forced: Forced, start: int) -> list[int]:
    """The model's own tokens from `start` on, up to the first that departs from `ids`."""
    known: list[int] = []
    while (place := start + len(known)) in forced.guesses and (not known or known[-1] == ids[place - 1]):
        known.append(forced.guesses[place])
    return known


def _solving(problem: Problem, sampling: Sampling, stop_ids: tuple[int, ...]) -> Program[Outcome]:
    (example, prompt, labels), total, tokens, right = problem, 0.0, 0, 0
    assert prompt
    known, ranked = None, None
    for sequence in example:
        forced, ids = (yield from forcing(sequence)), sequence.ids.tolist()
        total, tokens = total - sum(forced.log_probs.values()), tokens + len(forced.log_probs)
        right += sum(ids[place] == guess for place, guess in forced.guesses.items())
        if ids[: len(prompt)] == prompt:
            known = _greedy_start(ids, forced, len(prompt)) if sampling.takes_the_likeliest else None
            chance = math.exp(sum(forced.log_probs.get(place, -math.inf) for place in range(len(prompt), len(ids))))
            if labels and chance > 0.5:  # then no other answer is likelier
                ranked = next(((label, chance) for label, span in labels.items() if span == ids[len(prompt) :]), None)
    completion = yield from answering(prompt, sampling, stop_ids, known)
    if labels and not ranked:
        ranked = yield from _likeliest(prompt, labels)
    return Outcome(total, tokens, right, *completion, *ranked or ())


def _losses(network: Network, examples: list[Example], most_examples: int | None) -> Iterator[tuple[int, Outcome]]:
    budget = batches.Budget(8192, preferred_tokens(network.device), most_examples)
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
    batch_size: int = 32,
    most_examples: int | None = None,
) -> Generator[tuple[int, Outcome], None, None]:
    """Each problem's index and its outcome, as they are found. `most_examples` bounds a pass for losses alone."""
    prompts = {n: problem.prompt for n, problem in enumerate(problems) if problem.prompt}
    longest = {
        n: max([len(p) + sampling.max_new_tokens, *(len(s.ids) for s in problems[n].example)])
        for n, p in prompts.items()
    }
    together = sorted((n for n in prompts if runs_together(network, longest[n])), key=prompts.__getitem__)
    if together:
        programs = {
            n: _solving(problems[n], sampling_for(network, prompts[n], sampling, n), network.vocabulary.stop_ids)
            for n in together
        }
        most = max(longest[n] for n in together)
        yield from run_on_engine(network, programs, [prompts[n] for n in together], most, batch_size)

    unasked = [n for n in range(len(problems)) if n not in prompts]
    for n, outcome in _losses(network, [problems[n].example for n in unasked], most_examples):
        yield unasked[n], outcome

    apart = sorted(prompts.keys() - together, key=lambda n: len(prompts[n]))
    for block in (apart[at : at + batch_size] for at in range(0, len(apart), batch_size)):
        losses = dict(_losses(network, [problems[n].example for n in block], most_examples))
        seeded = replace(sampling, seed=None if sampling.seed is None else sampling.seed + block[0])
        answers = dict(generate(network, [prompts[n] for n in block], seeded, batch_size))
        for place, n in enumerate(block):
            ranked: tuple[str, float] | tuple[()] = ()
            if labels := problems[n].labels:
                with running(network, 1, []) as engine:
                    ((_, ranked),) = engine.run([_likeliest(prompts[n], labels)])
            yield n, Outcome(*losses[place][:3], *answers[place], *ranked)
