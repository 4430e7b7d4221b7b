"""One rank's forward passes over a step, for training, validation and evaluation alike."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from ltune.errors import require
from ltune.model import batches
from ltune.model.network import Network
from ltune.model.objectives.reference import Reference, key_of
from ltune.model.objectives.scores import Scores
from ltune.model.objectives.terms import Terms
from ltune.model.planning.probes import probe_sequences
from ltune.types import Example, Sequence, Step, examples_in


@dataclass(frozen=True)
class Passes:
    """Every rank must call the same methods with the same steps."""

    network: Network
    terms: Terms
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
        shares = batches.deal(step.examples, self.ranks)
        mine = [(batch, True) for batch in network.split(shares[self.rank], self.budget, coupled)]
        if isinstance(network, FSDPModule):
            passes = max(len(network.split(share, self.budget, coupled)) for share in shares)
            mine += [(probe_sequences(network.vocabulary.size)[:1], False)] * (passes - len(mine))
        return mine

    def prepared(self, step: Step) -> Step:
        """With the reference's log-probabilities, if the objective uses them. It has then seen the whole step."""
        if self.reference:
            known = self._reference_log_probs(step)
            examples = (tuple(s._replace(reference=known[key_of(s)]) for s in example) for example in step.examples)
            step = step._replace(examples=tuple(examples))
        self.terms.objective.prepare(examples_in(step.sequences), self._log_ratios)
        return step

    def count(self, step: Step, scores: Scores) -> dict[str, float]:
        counts = self.terms.counts(examples_in(step.sequences))
        scores.update(counts=counts if self.rank == 0 else None)
        return counts

    @torch.no_grad()
    def validate(self, step: Step, scores: Scores) -> None:
        step = self.prepared(step)
        self.count(step, scores)
        for batch, is_real in self.micro_batches(step):
            if is_real:
                scores.update(self.network(batch, self.terms.sums))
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

    def _log_ratios(self, sequences: list[Sequence]) -> Tensor:
        require(self.reference, "objective: log_ratios needs `uses_reference = True` in the class.")
        cut = slice(self.cutoff_len)
        examples = [(Sequence(sequence.ids[cut], sequence.trained[cut]),) for sequence in sequences]
        now, before = self._log_probs(list(examples), None), self._reference_log_probs(Step(tuple(examples)))
        return torch.tensor([now[key_of(sequence)] - before[key_of(sequence)] for (sequence,) in examples])
