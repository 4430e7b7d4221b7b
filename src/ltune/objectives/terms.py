"""A config's objective as training and evaluation use it: checked, and with the terms that every run measures."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ltune import plugins
from ltune.config import Config
from ltune.errors import require
from ltune.model.kernels.cross_entropy import Plain
from ltune.model.output import Output
from ltune.objectives.objective import Models, Objective, Update
from ltune.objectives.registry import build_objective
from ltune.types import Example, Score, Sequence, as_example

_ALWAYS = ("next_token", "token_accuracy")


class LossTerms:
    def __init__(self, objective: Objective) -> None:
        self.objective = objective
        self.weights = dict.fromkeys(_ALWAYS, 0.0) | dict(objective.weights)

    @classmethod
    def of(cls, config: Config) -> "LossTerms":
        return cls(build_objective(config))

    @property
    def scores(self) -> dict[str, Score]:
        return {**self.objective.scores, **self.objective.encoder().scores}

    def counts(self, examples: list[Example]) -> dict[str, float]:
        tokens = sum(int(s.trained.sum()) for example in examples for s in example if s.imitated)
        return self.objective.counts(examples) | dict.fromkeys(_ALWAYS, tokens)

    def sums(self, output: Output) -> dict[str, Tensor]:
        """Cross-entropy may cost a pass through the head of its own, so it is left out where nothing reads it."""
        is_validating = not torch.is_grad_enabled()
        is_read = self.weights["next_token"] or (is_validating and any(s.imitated for s in output.sequences))
        always = output.next_token_sums(guess=is_validating) if is_read else {}
        return self.objective.sums(output) | always

    def names(self, validating: bool) -> list[str]:
        """The scores that are logged. The terms of the loss are among them if it has several."""
        weighted = [name for name, weight in self.weights.items() if weight]
        others = [name for name, weight in self.weights.items() if not weight and name not in _ALWAYS]
        names = ["loss", "perplexity", "token_accuracy"] if validating else ["loss"]
        names += weighted + others if len(weighted) > 1 else others
        return list(dict.fromkeys([self.objective.headline, *names]))

    def dry_run(self, name: str, examples: list[Example], vocabulary_size: int) -> None:
        """Try the objective on made-up logits, so that a fault in it shows before the weights load."""
        require(
            any(self.weights.values()),
            f"objective: every weight of {name} is 0, so nothing can be learnt.",
            "objective",
        )
        with plugins.blaming("objective", name), torch.enable_grad():
            examples = self._prepared([tuple(map(self._shortened, example)) for example in examples])
            batch = [sequence for example in examples for sequence in example]
            slots = [np.arange(len(sequence.ids)) for sequence in batch]
            shape = max(map(len, slots)), max(vocabulary_size, *(int(sequence.ids.max()) + 1 for sequence in batch))
            logits = torch.randn(shape, generator=torch.Generator().manual_seed(0), requires_grad=True)
            counts = self.objective.counts(examples)
            sums = self.objective.sums(Output(batch, slots, Plain(logits), logits.device))
            doubled = self.objective.sums(Output(batch * 2, slots * 2, Plain(logits), logits.device))
        own = [term for term in self.weights if term not in _ALWAYS]
        for method, result in {"counts": counts, "sums": sums}.items():
            require(
                isinstance(result, dict) and result.keys() - set(_ALWAYS) == set(own),
                f"objective: {name}.{method} must return a dict with the keys of its weights: {', '.join(own)}.",
                "objective",
            )
        for term in own:
            total = sums[term]
            require(
                isinstance(total, Tensor) and not total.ndim and (total.requires_grad or not self.weights[term]),
                f"objective: {name}.sums must give {term} as one number, a sum that gradients can flow through.",
                "objective",
            )
            require(
                not abs(doubled[term] / total - 1) < 1e-3,
                f"objective: {name}.sums gives the same {term} for twice the rows, as a mean does. "
                "Return a sum, which ltune divides by counts(examples).",
                "objective",
            )

    def _prepared(self, examples: list[Example]) -> list[Example]:
        def made_up(sequences: list[Sequence]) -> Tensor:
            return -torch.ones(len(sequences))

        def for_tokens(sequences: list[Sequence], temperature: float = 1.0, by_reference: bool = False) -> list[Any]:
            return [-np.ones(sequence.trained.sum(), np.float32) for sequence in sequences]

        others = self.objective.prepare(examples, Models(made_up, made_up, for_tokens))
        others = others.examples if isinstance(others, Update) else others
        return [tuple(map(self._as_batched, as_example(example))) for example in others or examples]

    def _as_batched(self, sequence: Sequence) -> Sequence:
        extras = {**sequence.extras, "reference": np.array(-1.0)} if self.objective.uses_reference else sequence.extras
        return sequence._replace(follows=sequence.follows and self.objective.coupled, extras=extras)

    def _shortened(self, sequence: Sequence) -> Sequence:
        """A few tokens from where training begins."""
        start = max(int(sequence.trained.argmax()) - 1, 0)
        return sequence._replace(ids=sequence.ids[start : start + 16], trained=sequence.trained[start : start + 16])
