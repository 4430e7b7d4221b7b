"""A prompt's rollouts with their rewards, as every rank gets them, and what they say of the training."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ltune.rollouts.episodes import Ending, Episode
from ltune.rollouts.rewards import Reward, Scoring
from ltune.rollouts.sampler import Sampler
from ltune.scores.judge import Judge
from ltune.types import Sequence


class Rollout(NamedTuple):
    sequence: Sequence
    text: str
    """All that follows the prompt."""
    ended: Ending
    reward: float | None
    """The weighted sum of the rewards that apply, if any with a weight does."""
    rewards: dict[str, float]
    calls: int
    failed_calls: int
    columns: dict[str, Any]
    """From a reward's `log_extra`."""

    @property
    def length(self) -> int:
        return int(self.sequence.trained.sum())


class Group(NamedTuple):
    prompt: str
    """Its last message."""
    rollouts: list[Rollout]
    metrics: dict[str, list[float]]
    """From a reward's `log_metric`. The first group of those that were scored together has them."""

    @property
    def rewards(self) -> NDArray[np.float64]:
        """NaN where there is none."""
        return np.array([rollout.reward for rollout in self.rollouts], np.float64)

    @property
    def is_mixed(self) -> bool:
        """Only then does it teach anything."""
        return len({rollout.reward for rollout in self.rollouts} - {None}) > 1

    def record(self, advantages: list[float] | None = None) -> dict[str, Any]:
        """As the run keeps it."""
        first = self.rollouts[0].sequence
        answers = [
            {"text": r.text, "ended": r.ended, "tokens": r.length, "reward": r.reward, "rewards": r.rewards}
            | ({"advantage": advantages[number]} if advantages else {})
            | ({"extra": r.columns} if r.columns else {})
            for number, r in enumerate(self.rollouts)
        ]
        return {"source": first.source, "line": first.line, "prompt": self.prompt, "answers": answers}


def score(
    episodes: list[Episode], size: int, rewards: list[Reward], sampler: Sampler, judges: Mapping[str, Judge]
) -> list[Group]:
    """Each `size` episodes in a row are of one prompt."""
    scoring = Scoring(episodes, sampler, judges)
    values = {reward.name: reward(scoring) for reward in rewards}

    def rollout(number: int) -> Rollout:
        episode = episodes[number]
        assert episode.ended
        earned = {name: value for name, column in values.items() if (value := column[number]) is not None}
        parts = [reward.weight * earned[reward.name] for reward in rewards if reward.weight and reward.name in earned]
        shown = episode.ids[:-1] if episode.ended == "stop" else episode.ids
        return Rollout(
            episode.sequence,
            sampler.replies.encoder.tokenizer.decode(shown),
            episode.ended,
            sum(parts) if parts else None,
            earned,
            calls=len(episode.results),
            failed_calls=sum(result.failed for result in episode.results),
            columns={name: column[number] for name, column in scoring.columns.items() if number < len(column)},
        )

    return [
        Group(episodes[at].prompt.text, list(map(rollout, range(at, at + size))), {} if at else dict(scoring.metrics))
        for at in range(0, len(episodes), size)
    ]


def logged_by_rewards(groups: list[Group]) -> dict[str, float]:
    names = dict.fromkeys(name for group in groups for name in group.metrics)
    return {name: fmean(value for group in groups for value in group.metrics.get(name, ())) for name in names}


def obstacles(reward: float | None, mixed: float, cut: float, max_new_tokens: int) -> dict[str, str]:
    """What keeps training from learning, by its kind. `mixed` is a share of the groups, and `cut` of the answers."""
    found = {}
    if reward is None:
        found["no reward"] = "Nothing can be learnt: every reward is None. Check what the rewards return."
    elif not mixed:
        found["equal"] = (
            f"Nothing can be learnt: all answers to a prompt get the same reward, {reward:.3g} on average. If they are "
            "all wrong, start from a supervised run with model.adapter, or add easier rows or a reward for partial "
            "success. If they are all right, use harder rows. If they are all alike, raise objective.temperature."
        )
    elif mixed < 0.2:
        found["mostly equal"] = (
            f"Only {mixed:.0%} of prompts get answers with different rewards, and the others teach nothing. "
            "Raise objective.samples, or set objective.resample to sample such prompts again."
        )
    if cut > 0.5:
        found["cut"] = (
            f"{cut:.0%} of the answers are cut off. Raise objective.max_new_tokens, which is {max_new_tokens}, or "
            "objective.max_turns, or start from a supervised run that has learnt to stop."
        )
    return found
