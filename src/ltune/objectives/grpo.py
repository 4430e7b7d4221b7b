"""Learning from rewards (GRPO, arXiv 2402.03300): each prompt is answered several times, and the answers that earn
more than their group become likelier.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ltune import plugins
from ltune.config.parts import Part, check
from ltune.data.tokens.encode import Encoder
from ltune.engine.replies import Replies
from ltune.errors import require
from ltune.model.output import Output
from ltune.objectives.objective import Models, Objective, Update
from ltune.rollouts import groups
from ltune.rollouts.calling import can_interrupt
from ltune.rollouts.episodes import Limits, check_template, play
from ltune.rollouts.groups import Group
from ltune.rollouts.prompts import EnvironmentEncoder, Prompt, PromptEncoder
from ltune.rollouts.rewards import KEY, Judged, OfEnvironment, Reward, build_reward
from ltune.rollouts.sampler import Sampler
from ltune.rollouts.tools import ENVIRONMENT, Toolbox
from ltune.scores.judge import Judge
from ltune.types import Example, Score, Sequence

Scale = Literal["group", "batch", "none"]
Judges = Mapping[str, Judge]


class Variant(NamedTuple):
    ratio: Literal["token", "mean", "sum"]
    """Whether each token has its own ratio to the policy that sampled it, or its answer's, from their logarithms."""
    mean_over: Literal["tokens", "answers", "limit"]
    """All tokens alike; each answer's, then the answers; or as if every answer had `max_new_tokens`."""
    scale: Scale
    clip_low: float
    clip_high: float


VARIANTS = {
    "dapo": Variant("token", "tokens", "group", 0.2, 0.28),  # arXiv 2503.14476
    "grpo": Variant("token", "answers", "group", 0.2, 0.2),
    "dr_grpo": Variant("token", "limit", "none", 0.2, 0.2),  # arXiv 2503.20783
    "gspo": Variant("mean", "answers", "group", 3e-4, 4e-4),  # arXiv 2507.18071
    "rloo": Variant("sum", "answers", "none", 0.2, 0.2),  # arXiv 2402.14740
}
_LEAST_DEVIATION = 1e-4
_MOST_CORRECTION = 2.0
"""Of a token's weight, where training finds it likelier than the sampler did."""
_KL_STRIDE = 16
"""Without a KL term, one rollout in so many is scored by the reference, for the log alone."""
_OF_ROLLOUTS = {
    "length": Score("Tokens in an answer"),
    "cut": Score("Answers that are cut off", "min", is_fraction=True),
    "entropy": Score("Entropy"),
    "kl": Score("KL from the start"),
    "mixed": Score("Groups with different rewards", is_fraction=True),
    "sampler_gap": Score("Gap between sampling and training", "min"),
    "capped": Score("Tokens whose correction is capped", "min", is_fraction=True),
}
_OF_TOOLS = {"calls": Score("Tool calls in an answer"), "failed_calls": Score("Calls that fail", "min", True)}
_OF_REUSE = {"clipped": Score("Tokens that are clipped", is_fraction=True)}
_TAKEN = [
    "loss",
    "policy",
    "reward",
    "perplexity",
    "next_token",
    "token_accuracy",
    *_OF_ROLLOUTS,
    *_OF_TOOLS,
    "clipped",
]


def advantages_of(rewards: NDArray[np.float64], scale: Scale, leave_one_out: bool) -> NDArray[np.float64]:
    """[groups, samples]. A reward of NaN takes no part, and equal rewards give exactly 0."""
    known = np.ma.masked_invalid(rewards)
    advantages, count = known - known.mean(1, keepdims=True), known.count(1, keepdims=True)
    if leave_one_out:
        advantages = advantages * count / np.maximum(count - 1, 1)
    if scale != "none" and known.count() > 1:
        advantages /= _LEAST_DEVIATION + known.std(1 if scale == "group" else None, ddof=1, keepdims=True)
    return np.ma.filled(advantages * (known.max(1, keepdims=True) > known.min(1, keepdims=True)), 0)


def _with(sequence: Sequence, **extras: Any) -> Sequence:
    return sequence._replace(extras={**sequence.extras, **extras})


class GRPO(Objective):
    """docs/grpo.md has the arguments."""

    rows = PromptEncoder
    headline = "reward"
    uses_reference = True
    uses_dropout = False
    learning_rate = 1e-4

    def __init__(
        self,
        rewards: list[str | dict] | str | None = None,
        samples: int = 8,
        max_new_tokens: int = 256,
        temperature: float = 1.0,
        loss: Literal["dapo", "grpo", "dr_grpo", "gspo", "rloo"] = "dapo",
        beta: float = 0.0,
        clip_low: float | None = None,
        clip_high: float | None = None,
        scale_rewards: Scale | None = None,
        updates: int = 1,
        resample: int = 0,
        train_cut: bool = True,
        tools: list[str] | None = None,
        environment: str | None = None,
        max_turns: int = 8,
        tool_seconds: float | None = 30.0,
    ) -> None:
        check("objective.samples", samples >= 2, f"must be at least 2, since answers are compared. It is {samples}.")
        counts = {"max_new_tokens": max_new_tokens, "updates": updates, "max_turns": max_turns}
        for name, value in (counts | {"temperature": temperature, "tool_seconds": tool_seconds}).items():
            check(f"objective.{name}", value is None or 0 < value < math.inf, f"must be above 0, not {value}.")
        clips = {name: clip for name, clip in (("clip_low", clip_low), ("clip_high", clip_high)) if clip is not None}
        for name, value in (clips | {"beta": beta, "resample": resample}).items():
            check(f"objective.{name}", 0 <= value < math.inf, f"must be 0 or more, not {value}.")
        for name in clips:
            check(f"objective.{name}", updates > 1, "has no effect on a batch's first update. Raise objective.updates.")
        self.samples, self.max_new_tokens, self.updates = samples, max_new_tokens, updates
        self.temperature, self.beta, self.resample, self.train_cut = temperature, beta, resample, train_cut
        variant = VARIANTS[loss]
        self.variant = variant._replace(scale=scale_rewards or variant.scale, **clips)  # type: ignore[arg-type]
        self.is_rloo = loss == "rloo"
        self.toolbox, self.limits = Toolbox(tools or [], environment), Limits(max_new_tokens, max_turns, tool_seconds)

        self.rewards: list[Reward] = []
        for named in [rewards] if isinstance(rewards, str) else rewards or []:
            self.rewards.append(build_reward(named, _TAKEN + [reward.name for reward in self.rewards]))
        if environment and self._is_rewarding(environment):
            self.rewards.append(OfEnvironment("environment"))
        require(
            any(reward.weight for reward in self.rewards),
            f"{KEY} must say what a good answer is, as in\n  objective: {{name: grpo, rewards: [final_number]}}",
            KEY,
        )
        self.judges = {r.name: (r.model, r.rubric) for r in self.rewards if isinstance(r, Judged)}
        own = {reward.name: Score(f"Reward: {reward.name}", "max", reward.is_fraction) for reward in self.rewards}
        self.scores = {"reward": Score("Reward", "max"), **own, **_OF_ROLLOUTS}
        self.scores |= (_OF_TOOLS if self.toolbox else {}) | (_OF_REUSE if updates > 1 else {})
        self.weights = {"policy": 1.0} | dict.fromkeys(self.scores, 0.0)

    def yardstick(self, part: Part) -> Any:
        """Validation is greedy, and knows nothing of how the updates are made."""
        return [part.arguments.get(name) for name in ("rewards", "tools", "environment")]

    def _is_rewarding(self, environment: str) -> bool:
        found = plugins.find(environment, ENVIRONMENT)
        return hasattr(found if isinstance(found, type) else self.toolbox.environments(1)[0], "get_reward")

    @classmethod
    def encoder(cls, arguments: Mapping[str, Any] = {}) -> type[Encoder]:
        return EnvironmentEncoder if arguments.get("environment") else super().encoder()

    def check(self, examples: list[Example], encoder: Encoder) -> None:
        replies, prompts, lora = Replies(encoder), list(map(Prompt.of, examples)), encoder.config.model.lora
        check(
            "model.lora.dropout",
            not (lora and lora.dropout),
            "would have another model trained than the one that samples the answers. Remove it.",
        )
        check_template(replies, self.toolbox)
        for reward in self.rewards:
            reward.check(prompts, replies)
        check(
            "objective.tool_seconds",
            not self.toolbox or self.limits.seconds is None or can_interrupt(),
            "needs a signal, which Windows and threads other than the main one do not get. Set it to null.",
        )

    # Sampling

    def roll_out(self, examples: list[Example], sampler: Sampler, judges: Judges) -> list[Group]:
        """Each prompt's group."""
        return self._groups(dict(enumerate(examples)), sampler, judges, range(self.samples), self.temperature)

    def answer(self, examples: list[Example], sampler: Sampler, judges: Judges) -> list[Group]:
        """Each prompt's greedy answer, as a group of one."""
        return self._groups(dict(enumerate(examples)), sampler, judges, range(1), temperature=0)

    def _groups(
        self, rows: dict[int, Example], sampler: Sampler, judges: Judges, numbers: range, temperature: float
    ) -> list[Group]:
        """The rows go by their places in the batch, and the samples by their numbers."""

        def work(prompts: list[tuple[Prompt, int]]) -> list[Group]:
            episodes = play(sampler, prompts, numbers, temperature, self.toolbox, self.limits)
            return groups.score(episodes, len(numbers), self.rewards, sampler, judges)

        # Where batches are not part of the run, a row's seed must not depend on its place in one.
        places = {n: example[0].line if sampler.is_validating else n for n, example in rows.items()}
        return sampler.shared(work, [(Prompt.of(example), sampler.seed(places[n])) for n, example in rows.items()])

    def _resampled(self, first: list[Group], examples: list[Example], sampler: Sampler, judges: Judges) -> list[Group]:
        found = dict(enumerate(first))
        for attempt in range(1, self.resample + 1):
            if again := {number: examples[number] for number, group in found.items() if not group.is_mixed}:
                numbers = range(attempt * self.samples, (attempt + 1) * self.samples)
                found |= zip(again, self._groups(again, sampler, judges, numbers, self.temperature), strict=True)
        return list(found.values())

    def _measured(self, found: list[Group]) -> dict[str, tuple[float, float]]:
        """The sum and the count of what needs no further pass."""
        rollouts = [rollout for group in found for rollout in group.rollouts]
        columns: dict[str, list[Any]] = {
            "reward": [rollout.reward for rollout in rollouts if rollout.reward is not None],
            **{r.name: [each.rewards[r.name] for each in rollouts if r.name in each.rewards] for r in self.rewards},
            "length": [rollout.length for rollout in rollouts],
            "cut": [rollout.ended != "stop" for rollout in rollouts],
            "calls": [rollout.calls for rollout in rollouts],
        }
        failed = sum(rollout.failed_calls for rollout in rollouts), sum(columns["calls"])
        return {name: (sum(values), len(values)) for name, values in columns.items()} | {"failed_calls": failed}

    def prepare(self, examples: list[Example], models: Models) -> Update:
        sampler, judges = models.sampler, models.judges
        assert sampler
        if sampler.is_validating:  # where the loss is the negative of the reward
            measured = self._measured(self.answer(examples, sampler, judges))
            total, count = measured["reward"]
            return Update.of([], {}, measured | {"policy": (-total, count)})
        first = self.roll_out(examples, sampler, judges)
        found = self._resampled(first, examples, sampler, judges)
        sampled = np.concatenate([rollout.sequence.extras["sampled"] for group in first for rollout in group.rollouts])
        # From the first samples, since those that replace equal ones are no fair sample.
        measured = self._measured(first) | {"entropy": (-float(sampled.sum()), len(sampled))}
        return self.update(found, models, measured)._replace(logged=groups.logged_by_rewards(first))

    # Learning

    def update(self, found: list[Group], models: Models, measured: dict[str, tuple[float, float]]) -> Update:
        """The sequences that need a training pass, each with its advantage."""
        rollouts, rewards = [r for group in found for r in group.rollouts], np.stack([g.rewards for g in found])
        sequences, score = [r.sequence for r in rollouts], partial(models.token_log_probs, temperature=self.temperature)
        has_kl_term = bool(self.beta) and not self.is_rloo
        if has_kl_term:
            starts = score(sequences, by_reference=True)
            sequences = [_with(sequence, start=start) for sequence, start in zip(sequences, starts, strict=True)]
        else:
            compared = sequences if self.beta else sequences[::_KL_STRIDE]
            own = score(compared) if self.beta else [sequence.extras["sampled"] for sequence in compared]
            drifts = list(map(np.subtract, score(compared, by_reference=True), own))
            measured = measured | {"kl": (sum(float((np.expm1(d) - d).sum()) for d in drifts), sum(map(len, drifts)))}
            if self.beta:  # RLOO takes the KL off the reward
                rewards = rewards + self.beta * np.reshape([drift.sum() for drift in drifts], rewards.shape)

        advantages = advantages_of(rewards, self.variant.scale, leave_one_out=self.is_rloo)
        counted = [n for n, rollout in enumerate(rollouts) if self.train_cut or rollout.ended == "stop"]
        trained = {n: _with(sequences[n], advantage=np.array(advantages.flat[n], np.float32)) for n in counted}
        trained = {n: sequence for n, sequence in trained.items() if has_kl_term or advantages.flat[n]}
        if self.updates > 1 and trained:
            olds = score(list(trained.values()))
            trained = {n: _with(sequence, old=old) for (n, sequence), old in zip(trained.items(), olds, strict=True)}

        size = rewards.shape[1]
        examples = [
            tuple(trained[n] for n in range(at, at + size) if n in trained) for at in range(0, rewards.size, size)
        ]
        divisors = {
            "tokens": sum(rollouts[n].length for n in counted),
            "answers": len(rollouts),
            "limit": len(rollouts) * self.max_new_tokens,
        }
        counts = dict.fromkeys(("sampler_gap", "capped", "clipped", "kl"), sum(rollouts[n].length for n in trained))
        measured = measured | {"mixed": (sum(group.is_mixed for group in found), len(found))}
        update = Update.of(
            list(filter(None, examples)), counts | {"policy": divisors[self.variant.mean_over]}, measured
        )
        return update._replace(rollouts=[g.record(own) for g, own in zip(found, advantages.tolist(), strict=True)])

    def _log_ratios(self, output: Output, log_probs: Tensor, old: Tensor) -> Tensor:
        """For each token. An answer's ratio keeps each token's own gradient, so that each can have its own weight."""
        if self.variant.ratio == "token":
            return log_probs - old
        own, lengths = log_probs - log_probs.detach(), output.for_tokens(output.lengths)
        total = output.for_tokens(output.sum_by_sequence(log_probs.detach() - old))
        return total / lengths + own if self.variant.ratio == "mean" else total + lengths * own

    def sums(self, output: Output) -> dict[str, Tensor]:
        variant, log_probs = self.variant, output.at_temperature(self.temperature).token_log_probs
        old = output.token_extra("old") if self.updates > 1 else log_probs.detach()
        advantages, ratios = (
            output.for_tokens(output.extra("advantage")),
            self._log_ratios(output, log_probs, old).exp(),
        )
        free, held = ratios * advantages, ratios.clamp(1 - variant.clip_low, 1 + variant.clip_high) * advantages
        # The sampler rounds in another way. Corrected by the answer, a long one would gather all its tokens' errors.
        gaps = old - output.token_extra("sampled")
        losses = -torch.minimum(free, held) * gaps.exp().clamp(max=_MOST_CORRECTION)
        sums = {
            "sampler_gap": gaps.abs().sum(),
            "capped": (gaps > math.log(_MOST_CORRECTION)).sum(),
            "clipped": (held < free).sum(),
        }
        if "start" in output.sequences[0].extras:
            drifts = output.token_extra("start") - log_probs
            kl = drifts.expm1() - drifts
            losses, sums["kl"] = losses + self.beta * kl * (log_probs - old).exp(), kl.sum()
        if variant.mean_over == "answers":
            losses = losses / output.for_tokens(output.lengths)
        return sums | {"policy": losses.sum()}
