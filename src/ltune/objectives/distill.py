"""Distillation: at each token of an answer, the student learns the teacher's whole distribution.

The answers are the rows' own, or the student's samples (arXiv 2306.13649).
"""

import math
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np
from torch import Tensor

from ltune.config.parts import check
from ltune.data.tokens.encode import Encoder
from ltune.engine.coroutines import Completion, Request
from ltune.engine.sampling import Sampling
from ltune.errors import require
from ltune.model.hardware import hardware_of
from ltune.model.kernels.divergence import divergence
from ltune.model.output import Output
from ltune.objectives.objective import Models, Objective
from ltune.objectives.teacher import Teacher, TeacherOptions
from ltune.rollouts.prompts import PromptEncoder
from ltune.rollouts.sampler import Sampler, as_sequence
from ltune.types import Example, Score


def _prompt(example: Example) -> list[int]:
    """What comes before the row's last answer."""
    ids, trained = example[-1].ids, example[-1].trained
    starts = np.flatnonzero(trained[1:] & ~trained[:-1]) + 1
    return ids[: starts[-1] if len(starts) else None].tolist()


class Distill(Objective):
    """docs/distillation.md has the arguments."""

    scores: Mapping[str, Score] = {"divergence": Score("Divergence from the teacher", "min")}

    def __init__(
        self,
        teacher: str | None = None,
        beta: float = 0.0,
        on_policy: float = 0.0,
        temperature: float = 1.0,
        nll_weight: float = 0.0,
        max_new_tokens: int | None = None,
        teacher_quantization: Literal["nf4", "fp4", "int8"] | None = None,
        store_gib: float = 10.0,
    ) -> None:
        require(
            teacher,
            "objective.teacher must name a run, a model or an adapter, as in\n"
            "  objective: {name: distill, teacher: runs/large}",
            "objective",
        )
        for name, value in {"beta": beta, "on_policy": on_policy}.items():
            check(f"objective.{name}", 0 <= value <= 1, f"must be from 0 to 1, not {value}.")
        for name, value in {"nll_weight": nll_weight, "store_gib": store_gib}.items():
            check(f"objective.{name}", 0 <= value < math.inf, f"must be 0 or more, not {value}.")
        check("objective.temperature", 0 < temperature < math.inf, f"must be above 0, not {temperature}.")
        check("objective.nll_weight", not nll_weight or on_policy < 1, "needs the rows' own answers. Lower on_policy.")
        if max_new_tokens is not None:
            check("objective.max_new_tokens", max_new_tokens > 0, f"must be above 0, not {max_new_tokens}.")
            check("objective.max_new_tokens", on_policy, "limits the student's answers. Set objective.on_policy too.")
        self.teacher = TeacherOptions(str(teacher), teacher_quantization, int(store_gib * 2**30))
        self.beta, self.on_policy, self.temperature = beta, on_policy, temperature
        self.max_new_tokens = (max_new_tokens or 256) if on_policy else 0
        self.weights = {"divergence": 1.0, "next_token": nll_weight}
        self._teacher: Teacher | None = None

    @classmethod
    def encoder(cls, arguments: Mapping[str, Any] = {}) -> type[Encoder]:
        """If the student writes all answers, the rows need have none."""
        return PromptEncoder if str(arguments.get("on_policy")) in ("1", "1.0") else super().encoder()

    def check(self, examples: list[Example], encoder: Encoder) -> None:
        require(
            not self.on_policy or not (encoder.config.data.packing or any(e[-1].trained[1:].all() for e in examples)),
            "objective.on_policy needs a prompt in each row, for the student to answer. Plain text has none, and "
            "data.packing and data.train_on: all hide it. Set it to 0, or remove those keys.",
            "objective",
        )

    def prepare(self, examples: list[Example], models: Models) -> list[Example] | None:
        self._teacher = models.teacher
        if not (sampler := models.sampler):
            return None
        # Validation uses the rows' own answers where they have any, so that its scores can be compared between steps.
        share = 0 if sampler.is_validating else self.on_policy
        draws = np.random.default_rng(sampler.seed()).random(len(examples))
        own = [n for n, example in enumerate(examples) if draws[n] < share or not example[-1].trained.any()]
        return list((dict(enumerate(examples)) | self._answered({n: examples[n] for n in own}, sampler)).values())

    def _answered(self, rows: dict[int, Example], sampler: Sampler) -> dict[int, Example]:
        requests = [
            Request(
                _prompt(example),
                Sampling(self.max_new_tokens, self.temperature, seed=sampler.seed(0 if sampler.is_validating else n)),
            )
            for n, example in rows.items()
        ]
        answers: list[Completion] = sampler.shared(sampler.generate, requests) if requests else []
        return {
            n: (as_sequence(request.prompt, answer)._replace(source=example[0].source, line=example[0].line),)
            for (n, example), request, answer in zip(rows.items(), requests, answers, strict=True)
        }

    def sums(self, output: Output) -> dict[str, Tensor]:
        assert self._teacher
        teacher, most = self._teacher.logits(output.sequences), hardware_of(output.device).chunk_logits
        options = self._teacher.tokens, self.beta, self.temperature, most
        return {"divergence": divergence(output.predictions, output.token_slots, teacher, *options).sum()}
