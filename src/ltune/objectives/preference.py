"""Learning from preferences. Each loss is a mean over the rows of an update."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from ltune.errors import require
from ltune.model.output import Answers, Output
from ltune.objectives.objective import Models, Objective
from ltune.types import Example, Score, Sequence

_LOGGED = {"preference_accuracy": 0.0, "margin": 0.0, "chosen_log_prob": 0.0, "rejected_log_prob": 0.0}
_SCORES = {
    "preference": Score("Preference loss", "min"),
    "margin": Score("Reward margin"),
    "chosen_log_prob": Score("Log-probability, chosen"),
    "rejected_log_prob": Score("Log-probability, rejected"),
    "preference_accuracy": Score("Preference accuracy", "max", is_fraction=True),
    "chosen_likelier": Score("Chosen is likelier, by the token", "max", is_fraction=True),
}


def _positive(name: str, value: float, or_zero: bool = False) -> float:
    fits = 0 < value < math.inf or (or_zero and value == 0)
    require(fits, f"objective.{name} must be {'0 or more' if or_zero else 'above 0'}, not {value}.")
    return value


def _wins(margins: Tensor) -> Tensor:
    """A tie counts half, so that a model that is still its reference scores what chance does."""
    return (margins.sign() + 1).sum() / 2


def _sums(losses: Tensor, margins: Tensor, output: Output) -> dict[str, Tensor]:
    return {
        "preference": losses.sum(),
        "preference_accuracy": _wins(margins),
        "margin": margins.sum(),
        "chosen_log_prob": output.chosen.log_prob.sum(),
        "rejected_log_prob": output.rejected.log_prob.sum(),
    }


class Pairwise(Objective):
    """A loss on the margin by which the chosen answer's reward exceeds the rejected one's."""

    weights: Mapping[str, float] = {"preference": 1.0, **_LOGGED, "chosen_likelier": 0.0}
    scores = _SCORES
    rows = "pairs"
    coupled = True

    def reward(self, answers: Answers) -> Tensor:
        raise NotImplementedError("a pairwise objective needs a method reward(self, answers)")

    def loss(self, margins: Tensor) -> Tensor:
        return softplus(-margins)

    def counts(self, examples: list[Example]) -> dict[str, float]:
        return dict.fromkeys(self.weights, len(examples))

    def sums(self, output: Output) -> dict[str, Tensor]:
        margins = self.reward(output.chosen) - self.reward(output.rejected)
        likelier = _wins(output.chosen.mean_log_prob - output.rejected.mean_log_prob)
        return _sums(self.loss(margins), margins, output) | {"chosen_likelier": likelier}


class DPO(Pairwise):
    """Direct preference optimization (arXiv 2305.18290)."""

    uses_reference = True

    def __init__(self, beta: float = 0.1, label_smoothing: float = 0.0, nll_weight: float = 0.0) -> None:
        require(0 <= label_smoothing < 0.5, "objective.label_smoothing must be from 0 to below 0.5.")
        self.beta, self.label_smoothing = _positive("beta", beta), label_smoothing
        self.weights = {**self.weights, "next_token": _positive("nll_weight", nll_weight, or_zero=True)}

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.log_ratio

    def loss(self, margins: Tensor) -> Tensor:
        return (1 - self.label_smoothing) * softplus(-margins) + self.label_smoothing * softplus(margins)


class IPO(Pairwise):
    """Identity preference optimization (arXiv 2310.12036): a fixed gap between mean log-ratios is the aim."""

    uses_reference = True

    def __init__(self, beta: float = 0.1) -> None:
        self.beta = _positive("beta", beta)

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.log_ratio / answers.length

    def loss(self, margins: Tensor) -> Tensor:
        return ((margins - 0.5) / self.beta).square()


class ORPO(Pairwise):
    """Odds ratio preference optimization (arXiv 2403.07691): supervised training that also shuns the rejected."""

    def __init__(self, beta: float = 0.1) -> None:
        self.weights = {**self.weights, "preference": _positive("beta", beta), "next_token": 1.0}

    def reward(self, answers: Answers) -> Tensor:
        mean = answers.mean_log_prob.clamp(max=-1e-7)  # a certain answer has infinite odds
        return mean - (-mean.expm1()).log()


class SimPO(Pairwise):
    """Simple preference optimization (arXiv 2405.14734). `gamma` is the margin to reach: by default, half of `beta`."""

    def __init__(self, beta: float = 2.0, gamma: float | None = None) -> None:
        self.beta = _positive("beta", beta)
        self.gamma = beta / 2 if gamma is None else _positive("gamma", gamma, or_zero=True)

    def reward(self, answers: Answers) -> Tensor:
        return self.beta * answers.mean_log_prob

    def loss(self, margins: Tensor) -> Tensor:
        return softplus(self.gamma - margins)


def _mismatched(first: Sequence, second: Sequence) -> Sequence:
    """The prompt of the first, with the answer of the second."""
    prompt, answer = slice(int(first.trained.argmax())), slice(int(second.trained.argmax()), None)
    return Sequence.of(
        first.id_list()[prompt] + second.id_list()[answer],
        np.concatenate([first.trained[prompt], second.trained[answer]]),
    )


class KTO(Objective):
    """Kahneman-Tversky optimization (arXiv 2402.01306), on single answers that are good or bad."""

    weights: Mapping[str, float] = {"preference": 1.0, **_LOGGED}
    scores = _SCORES
    rows = "labelled"
    coupled = uses_reference = True

    def __init__(self, beta: float = 0.1, desirable_weight: float = 1.0, undesirable_weight: float = 1.0) -> None:
        self.beta = _positive("beta", beta)
        self.desirable_weight = _positive("desirable_weight", desirable_weight)
        self.undesirable_weight = _positive("undesirable_weight", undesirable_weight)
        self._drift = 0.0
        """The paper's z: by how much the model has come to favour just any answer."""

    def prepare(self, examples: list[Example], models: Models) -> None:
        rows = [example[0] for example in examples]
        crossed = list(map(_mismatched, rows, rows[1:] + rows[:1]))
        self._drift = max(float(models(crossed).mean()), 0) if len(rows) > 1 else 0

    def counts(self, examples: list[Example]) -> dict[str, float]:
        bad = sum(not example[0].imitated for example in examples)
        sides = {"chosen_log_prob": len(examples) - bad, "rejected_log_prob": bad}
        return {**dict.fromkeys(self.weights, len(examples)), **sides}

    def sums(self, output: Output) -> dict[str, Tensor]:
        good, bad = output.chosen, output.rejected
        is_good = good.length > 0
        margins = self.beta * torch.where(is_good, good.log_ratio - self._drift, self._drift - bad.log_ratio)
        weights = torch.where(is_good, self.desirable_weight, self.undesirable_weight)
        return _sums(weights * torch.sigmoid(-margins), margins, output)
