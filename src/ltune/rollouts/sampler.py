"""Sampling from the model that is being trained, with the very weights that train."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

from ltune.engine.coroutines import Completion, Request
from ltune.engine.generate import generate
from ltune.engine.replies import Replies
from ltune.engine.sampling import Sampling
from ltune.errors import UserError, require
from ltune.model.kernels.dense import Kept
from ltune.model.network import Network
from ltune.model.planning import probes
from ltune.model.planning.selfcheck import Rounding
from ltune.types import Sequence

Item = TypeVar("Item")
Made = TypeVar("Made")

_PROBE_TOKENS = 6
_GAP_IN_FLOAT32, _GAP_IN_EPSILONS = 1e-3, 32
"""The most by which the log-probability of a sampled token may differ in training, on average."""


@dataclass(frozen=True)
class Sampler:
    """For one update, or for validation."""

    network: Network
    replies: Replies
    step: int | None = None
    """The updates so far. None in validation, which draws the same numbers each time."""
    steps: int = 1
    """Those of the whole run. Never 0, since a reward may divide by it."""
    epoch: float = 0.0
    """The epochs so far."""
    rank: int = 0
    ranks: int = 1

    @property
    def is_validating(self) -> bool:
        return self.step is None

    def seed(self, *place: int) -> int:
        """It follows from the step and the place in it, so there is no generator state to save."""
        run_seed = self.replies.encoder.config.seed_everything
        numbers = [run_seed, 0 if self.step is None else self.step + 1, len(place), *place]
        return int(np.random.SeedSequence(numbers).generate_state(1, np.uint64)[0])

    def generate(self, requests: list[Request]) -> list[Completion]:
        """On this rank. Dense copies of the frozen weights use the memory that training has no need of meanwhile."""
        try:
            found = dict(generate(self.network.keep_dense(Kept()), requests))
        finally:
            self.network.drop_dense()
        return [found[number] for number in range(len(requests))]

    def shared(self, work: Callable[[list[Item]], list[Made]], items: list[Item]) -> list[Made]:
        """Each rank does its part of the items, and gets the results of all, or the fault of any."""
        if self.ranks == 1:
            return work(items)
        own: list[Made] | UserError
        try:
            own = work(mine) if (mine := items[self.rank :: self.ranks]) else []
        except UserError as error:
            own = error
        gathered = [own] * self.ranks
        torch.distributed.all_gather_object(gathered, own)
        parts = [part for part in gathered if not isinstance(part, UserError)]
        for fault in (part for part in gathered if isinstance(part, UserError)):
            raise fault
        return [parts[index % self.ranks][index // self.ranks] for index in range(len(items))]

    def check(self) -> float:
        """The start-up check: by how much a sampled token's log-probability differs in a training pass.

        The adapter is not zero meanwhile, so the engine's own check covers it too.
        """
        network, rounding = self.network, Rounding.of(self.network)
        prompts = [sequence.ids.tolist() for sequence in probes.probe_sequences(network.vocabulary.size)]
        with probes.probing(network), probes.without_experts(network), torch.no_grad():
            answers = self.generate([Request(ids, Sampling(_PROBE_TOKENS, 1.0, seed=0)) for ids in prompts])
            sequences = [as_sequence(ids, answer) for ids, answer in zip(prompts, answers, strict=True)]
            trained = torch.cat([network([sequence], lambda output: output.token_log_probs) for sequence in sequences])
        sampled = torch.tensor([token.sampled_log_prob for answer in answers for token in answer.tokens])
        gap = float((trained.cpu() - sampled).abs().mean())
        require(
            gap < max(_GAP_IN_FLOAT32, _GAP_IN_EPSILONS * rounding.epsilon),
            f"On this model, sampling and training differ by {gap:.2g} in a token's log-probability, so it would learn "
            "from answers that are not its own. Try model.dtype: float32, or turn off speed-ups in model.speed.",
        )
        return gap


def as_sequence(prompt: list[int], answer: Completion) -> Sequence:
    """With the sampled tokens trained, the stop token too. It is no example to imitate."""
    ids = [*prompt, *(token.id for token in answer.tokens)]
    return Sequence.of(ids, np.arange(len(ids)) >= len(prompt), imitated=False)
