"""A config's objective as training and evaluation use it: checked, and with the terms that every run measures."""

import numpy as np
import torch
from torch import Tensor

from ltune import plugins
from ltune.config import Config
from ltune.errors import require
from ltune.model.objectives.llama2vec import Llama2Vec
from ltune.model.objectives.objective import NextToken, Objective
from ltune.model.objectives.output import Output
from ltune.model.objectives.preference import DPO, IPO, KTO, ORPO, SimPO
from ltune.model.speed.cross_entropy import Plain
from ltune.types import REJECTED, Example, Sequence

OBJECTIVES: dict[str, type[Objective]] = {
    "next_token": NextToken,
    "llama2vec": Llama2Vec,
    **{kind.__name__.lower(): kind for kind in (DPO, IPO, ORPO, SimPO, KTO)},
}
_ALWAYS = ("next_token", "token_accuracy")


class Terms:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.weights = dict.fromkeys(_ALWAYS, 0.0) | dict(objective.weights)

    @classmethod
    def of(cls, config: Config) -> "Terms":
        part = config.objective_part
        kind = OBJECTIVES.get(part.name) or plugins.find_subclass(part.name, "objective", Objective)
        return cls(plugins.construct(kind, "objective", part))

    def counts(self, examples: list[Example]) -> dict[str, float]:
        tokens = sum(int(s.trained.sum()) for example in examples for s in example if s.role != REJECTED)
        return self.objective.counts(examples) | dict.fromkeys(_ALWAYS, tokens)

    def sums(self, output: Output) -> dict[str, Tensor]:
        always = output.next_token_sums(guess=not torch.is_grad_enabled())
        return self.objective.sums(output) | always

    def names(self, validating: bool) -> list[str]:
        """The scores that are logged. The terms of the loss are among them if it has several."""
        weighted = [name for name, weight in self.weights.items() if weight]
        others = [name for name, weight in self.weights.items() if not weight and name not in _ALWAYS]
        names = ["loss", *("perplexity", "token_accuracy") * validating, *weighted * (len(weighted) > 1), *others]
        return list(dict.fromkeys(names))

    def rehearse(self, name: str, examples: list[Example], vocabulary_size: int) -> None:
        """Try the objective on made-up logits, so that a fault in it shows before the weights load."""
        require(any(self.weights.values()), f"objective: every weight of {name} is 0, so nothing can be learnt.")
        examples = [tuple(self._shortened(sequence) for sequence in example) for example in examples]
        batch = [sequence for example in examples for sequence in example]
        slots = [np.arange(len(sequence.ids)) for sequence in batch]
        shape = max(map(len, slots)), max(vocabulary_size, *(int(sequence.ids.max()) + 1 for sequence in batch))
        logits = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with plugins.blaming("objective", name), torch.enable_grad():
            self.objective.prepare(examples, lambda sequences: torch.zeros(len(sequences)))
            results = {
                "counts": self.objective.counts(examples),
                "sums": self.objective.sums(Output(batch, slots, Plain(logits), logits.device)),
            }
        own = [term for term in self.weights if term not in _ALWAYS]
        for method, result in results.items():
            require(
                isinstance(result, dict) and result.keys() - set(_ALWAYS) == set(own),
                f"objective: {name}.{method} must return a dict with the keys of its weights: {', '.join(own)}.",
            )
        for term in own:
            total = results["sums"][term]  # type: ignore[index]
            require(
                isinstance(total, Tensor) and not total.ndim and (total.requires_grad or not self.weights[term]),
                f"objective: {name}.sums must give {term} as one number, a sum that gradients can flow through.",
            )

    def _shortened(self, sequence: Sequence) -> Sequence:
        """A few tokens from where training begins."""
        start = max(int(sequence.trained.argmax()) - 1, 0)
        window, reference = slice(start, start + 16), -1.0 if self.objective.uses_reference else None
        follows = sequence.follows and self.objective.coupled
        ids, trained = sequence.ids[window], sequence.trained[window]
        return sequence._replace(ids=ids, trained=trained, reference=reference, follows=follows)
