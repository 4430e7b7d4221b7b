"""One rank's forward passes over a step, for training, validation and evaluation alike."""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ltune.engine.replies import Replies
from ltune.errors import require
from ltune.model import batches
from ltune.model.network import Network
from ltune.model.output import Output
from ltune.model.planning.probes import probe_sequences
from ltune.objectives.grad_cache import GradCache, MicroBatches, Pass, gathered, numbered
from ltune.objectives.metrics import LossMetrics
from ltune.objectives.objective import BatchObjective, Models, Update
from ltune.objectives.reference import Reference, key_of
from ltune.objectives.teacher import Teacher
from ltune.objectives.terms import LossTerms
from ltune.rollouts.sampler import Sampler
from ltune.scores.judge import Judge
from ltune.types import Example, Sequence, Step, as_example, examples_in

_NO_REFERENCE = "objective: the reference's log-probabilities need `uses_reference = True` in the class."


class Companions(NamedTuple):
    """What an objective has asked for beside the model."""

    replies: Replies | None = None
    """If it samples answers."""
    teacher: Teacher | None = None
    judges: Mapping[str, Judge] = {}


@dataclass(frozen=True)
class StepRunner:
    """Every rank must call the same methods with the same steps."""

    network: Network
    terms: LossTerms
    reference: Reference | None
    budget: batches.Budget
    cutoff_len: int
    rank: int = 0
    ranks: int = 1
    add_up: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """Over all ranks."""
    companions: Companions = field(default_factory=Companions)
    step: int | None = None
    """The updates so far. None outside training."""
    steps: int = 1
    """Those of the whole run."""
    epoch: float = 0.0
    seed: int = 0

    def micro_batches(self, examples: Iterable[Example]) -> MicroBatches:
        """This rank's. FSDP needs equally many passes on every rank."""
        network, coupled = self.network, self.terms.objective.coupled
        shares = batches.assign_to_ranks(tuple(examples), self.ranks)
        mine = [(batch, True) for batch in network.split(shares[self.rank], self.budget, coupled)]
        if isinstance(network, FSDPModule):
            passes = max(len(network.split(share, self.budget, coupled)) for share in shares)
            mine += [(probe_sequences(network.vocabulary.size)[:1], False)] * (passes - len(mine))
        return mine

    @property
    def models(self) -> Models:
        replies, teacher, judges = self.companions
        progress = self.step, self.steps, self.epoch
        sampler = Sampler(self.network, replies, *progress, self.rank, self.ranks) if replies else None
        random = np.random.default_rng(0 if self.step is None else [self.seed, 6, self.step])
        return Models(self._score, self._score_reference, self._score_tokens, sampler, teacher, judges, random)

    def prepared(self, step: Step) -> Update:
        """As the objective wants it, which has then seen all of it. With what the reference or a teacher says of it."""
        others = self.terms.objective.prepare(examples_in(step.sequences), self.models)
        if isinstance(others, Update):
            return others._replace(examples=self._with_teacher(list(map(as_example, others.examples))))
        if others is not None:
            require(others, "objective: prepare left no example of a batch. Return at least one.", "objective")
            step = step._replace(examples=tuple(map(as_example, others)))
        examples = self._with_teacher(self._with_reference(step))
        return Update(examples, self.terms.counts(examples_in(s for example in examples for s in example)))

    def _with_reference(self, step: Step) -> list[Example]:
        if not self.reference:
            return list(step.examples)
        known = self._reference_log_probs(step)

        def with_reference(sequence: Sequence) -> Sequence:
            return sequence._replace(extras={**sequence.extras, "reference": np.array(known[key_of(sequence)])})

        return [tuple(map(with_reference, example)) for example in step.examples]

    def _with_teacher(self, examples: list[Example]) -> list[Example]:
        """Its states are large, so only the rank that trains on an example gets them."""
        if not (teacher := self.companions.teacher):
            return examples
        examples = [tuple(list(example)) for example in examples]  # noqa: C414 (a row that comes twice is two objects)
        mine = batches.assign_to_ranks(tuple(examples), self.ranks)[self.rank]
        taught = iter(teacher.with_states([sequence for example in mine for sequence in example]))
        own = {id(example): tuple(next(taught) for _ in example) for example in mine}
        return [own.get(id(example), example) for example in examples]

    def count(self, update: Update, metrics: LossMetrics) -> None:
        metrics.update(known=update if self.rank == 0 else None)

    def passes(self, update: Update, cache: GradCache) -> Iterator[Pass]:
        """This rank's. `cache` is for an objective that compares a whole update."""
        network, objective = self.network, self.terms.objective
        if isinstance(objective, BatchObjective):
            examples = numbered(update.examples)
            place = self.rank, self.ranks
            yield from cache.passes(objective, network, examples, self.micro_batches(examples), self.budget, *place)
            return

        def sums(batch: list[Sequence], is_real: bool) -> dict[str, Tensor]:
            if is_real:
                return network(batch, self.terms.sums, objective.reads_untrained)
            return dict.fromkeys(self.terms.weights, network(batch)["next_token"] * 0)

        micro_batches = self.micro_batches(update.examples)
        for number, (batch, is_real) in enumerate(micro_batches, 1):
            yield Pass(batch, partial(sums, batch, is_real), number == len(micro_batches))

    @torch.no_grad()
    def validate(self, step: Step, metrics: LossMetrics) -> None:
        update = self.prepared(step)
        self.count(update, metrics)
        for each in self.passes(update, GradCache()):
            metrics.update(each.sums())

    @torch.no_grad()
    def embed(self, sequences: list[Sequence]) -> Tensor:
        """On the host. The ranks share the work."""
        micro_batches = self.micro_batches(numbered([(sequence,) for sequence in sequences]))
        return gathered(micro_batches, [self.network.embed(batch) for batch, _ in micro_batches], self.ranks)

    def _on_all_ranks(self, values: list[float]) -> list[float]:
        return self.add_up(torch.tensor(values, dtype=torch.float32, device=self.network.device)).tolist()

    @torch.no_grad()
    def _read(
        self, examples: list[Example], reference: Reference | None, read: Callable[[Output], Iterable[Tensor]]
    ) -> dict[bytes, Tensor]:
        """What `read` gives for each of this rank's sequences, without dropout."""
        network, was_training, found = self.network, self.network.training, dict[bytes, Tensor]()
        with reference.in_place(network) if reference else nullcontext():
            network.eval()
            try:
                for batch, is_real in self.micro_batches(examples):
                    values = network(batch, read)
                    found |= dict(zip(map(key_of, batch), values, strict=True)) if is_real else {}
            finally:
                network.train(was_training)
        return found

    def _log_probs(self, examples: list[Example], reference: Reference | None) -> dict[bytes, float]:
        """Of each sequence. The ranks share the work."""
        found = self._read(examples, reference, lambda output: output.sequence_log_probs)
        keys = list(dict.fromkeys(key_of(sequence) for example in examples for sequence in example))
        mine = dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True)) if found else {}
        sums = self._on_all_ranks([mine.get(key, 0) for key in keys])
        repeats = self._on_all_ranks([key in mine for key in keys])  # a repeated row may fall to several ranks
        return {key: total / count for key, total, count in zip(keys, sums, repeats, strict=True)}

    def _reference_log_probs(self, step: Step) -> dict[bytes, float]:
        """Rank 0 keeps the store, so that all agree on what is missing."""
        reference, leads = self.reference, self.rank == 0
        assert reference
        keys = list(map(key_of, step.sequences))
        stored = reference.recall(keys) if leads else [0.0] * len(keys)
        values = self._on_all_ranks([math.nan if value is None else value for value in stored])
        known = {key: value for key, value in zip(keys, values, strict=True) if not math.isnan(value)}
        if missing := [example for example in step.examples if any(key_of(s) not in known for s in example)]:
            computed = self._log_probs(missing, reference)
            new = {key: value for key, value in computed.items() if key not in known}
            if leads:
                reference.remember(new)
            known |= new
        return known

    def _each_alone(self, sequences: list[Sequence]) -> list[Example]:
        return [(Sequence(s.ids[: self.cutoff_len], s.trained[: self.cutoff_len], images=s.images),) for s in sequences]

    def _score(self, sequences: list[Sequence]) -> Tensor:
        examples = self._each_alone(sequences)
        found = self._log_probs(examples, None)
        return torch.tensor([found[key_of(sequence)] for (sequence,) in examples])

    def _score_tokens(
        self, sequences: list[Sequence], temperature: float = 1.0, by_reference: bool = False
    ) -> list[NDArray[np.float32]]:
        def read(output: Output) -> Iterable[Tensor]:
            return output.by_sequence(output.at_temperature(temperature).token_log_probs.cpu())

        require(self.reference or not by_reference, _NO_REFERENCE, "objective")
        # A prompt's answers stay on one rank, where they share its pass.
        prompts = groupby(sequences, lambda sequence: sequence.ids[: sequence.trained.argmax()].tobytes())
        found = self._read([tuple(own) for _, own in prompts], self.reference if by_reference else None, read)
        parts = [{key: values.numpy() for key, values in found.items()}] * self.ranks
        if self.ranks > 1:
            torch.distributed.all_gather_object(parts, parts[0])
        known = ChainMap(*parts)
        return [known[key_of(sequence)] for sequence in sequences]

    def _score_reference(self, sequences: list[Sequence]) -> Tensor:
        require(self.reference, _NO_REFERENCE, "objective")
        examples = self._each_alone(sequences)
        found = self._reference_log_probs(Step(tuple(examples)))
        return torch.tensor([found[key_of(sequence)] for (sequence,) in examples])
