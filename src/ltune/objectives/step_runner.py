"""One rank's forward passes over a step, for training, validation and evaluation alike."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ltune.errors import require
from ltune.model import batches
from ltune.model.network import Network
from ltune.model.planning.probes import probe_sequences
from ltune.objectives.metrics import LossMetrics
from ltune.objectives.objective import Models
from ltune.objectives.reference import Reference, key_of
from ltune.objectives.terms import LossTerms
from ltune.types import Example, Sequence, Step, as_example, examples_in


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

    def micro_batches(self, step: Step) -> list[tuple[list[Sequence], bool]]:
        """This rank's, each with whether it counts. FSDP needs equally many passes on every rank."""
        network, coupled = self.network, self.terms.objective.coupled
        shares = batches.assign_to_ranks(step.examples, self.ranks)
        mine = [(batch, True) for batch in network.split(shares[self.rank], self.budget, coupled)]
        if isinstance(network, FSDPModule):
            passes = max(len(network.split(share, self.budget, coupled)) for share in shares)
            mine += [(probe_sequences(network.vocabulary.size)[:1], False)] * (passes - len(mine))
        return mine

    def prepared(self, step: Step) -> Step:
        """As the objective wants it, which has then seen all of it. With the reference's log-probabilities, if used."""
        models = Models(self._score, self._score_reference)
        if (others := self.terms.objective.prepare(examples_in(step.sequences), models)) is not None:
            require(others, "objective: prepare left no example of a batch. Return at least one.", "objective")
            step = step._replace(examples=tuple(map(as_example, others)))
        if not self.reference:
            return step
        known = self._reference_log_probs(step)

        def with_reference(sequence: Sequence) -> Sequence:
            return sequence._replace(extras={**sequence.extras, "reference": np.array(known[key_of(sequence)])})

        return step._replace(examples=tuple(tuple(map(with_reference, example)) for example in step.examples))

    def count(self, step: Step, metrics: LossMetrics) -> dict[str, float]:
        counts = self.terms.counts(examples_in(step.sequences))
        metrics.update(counts=counts if self.rank == 0 else None)
        return counts

    @torch.no_grad()
    def validate(self, step: Step, metrics: LossMetrics) -> None:
        step = self.prepared(step)
        self.count(step, metrics)
        for batch, is_real in self.micro_batches(step):
            if is_real:
                metrics.update(self.network(batch, self.terms.sums, self.terms.objective.reads_untrained))
            else:
                self.network(batch)

    def _on_all_ranks(self, values: list[float]) -> list[float]:
        return self.add_up(torch.tensor(values, dtype=torch.float32, device=self.network.device)).tolist()

    @torch.no_grad()
    def _log_probs(self, examples: list[Example], reference: Reference | None) -> dict[bytes, float]:
        """Of each sequence, without dropout. The ranks share the work."""
        network, step, was_training = self.network, Step(tuple(examples)), self.network.training
        found: dict[bytes, Tensor] = {}
        with reference.in_place(network) if reference else nullcontext():
            network.eval()
            try:
                for batch, is_real in self.micro_batches(step):
                    values = network(batch, lambda output: output.sequence_log_probs)
                    found |= dict(zip(map(key_of, batch), values, strict=True)) if is_real else {}
            finally:
                network.train(was_training)
        keys = list(dict.fromkeys(map(key_of, step.sequences)))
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
        return [(Sequence(s.ids[: self.cutoff_len], s.trained[: self.cutoff_len]),) for s in sequences]

    def _score(self, sequences: list[Sequence]) -> Tensor:
        examples = self._each_alone(sequences)
        found = self._log_probs(examples, None)
        return torch.tensor([found[key_of(sequence)] for (sequence,) in examples])

    def _score_reference(self, sequences: list[Sequence]) -> Tensor:
        require(
            self.reference, "objective: reference_log_probs needs `uses_reference = True` in the class.", "objective"
        )
        examples = self._each_alone(sequences)
        found = self._reference_log_probs(Step(tuple(examples)))
        return torch.tensor([found[key_of(sequence)] for (sequence,) in examples])
