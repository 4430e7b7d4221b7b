"""What a run's first rollouts will be, and whether anything can be learnt from them. It loads the weights."""

from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any

import torch

from ltune.datamodule import DataModule
from ltune.errors import require
from ltune.model.network import Network
from ltune.model.planning.selfcheck import choose_speed_ups
from ltune.objectives.grpo import GRPO
from ltune.rollouts.groups import Group, Rollout, obstacles
from ltune.rollouts.sampler import Sampler
from ltune.training.module import Module


@dataclass(frozen=True)
class FirstRollouts:
    groups: list[Group]
    max_new_tokens: int

    @property
    def _rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group.rollouts]

    def _of_reward(self, name: str) -> dict[str, float | None]:
        """One that gives nothing but 0 and 1 has a pass rate."""
        groups = [[r.rewards[name] for r in group.rollouts if name in r.rewards] for group in self.groups]
        values = [value for group in groups for value in group]
        passes = {*values} <= {0, 1}
        return {
            "mean": fmean(values),
            "pass_rate": fmean(values) if passes else None,
            "any_passes": fmean(any(group) for group in groups if group) if passes else None,
        }

    def figures(self) -> dict[str, Any]:
        """As plain values. The groups that teach something come first."""
        rollouts = self._rollouts
        totals = [rollout.reward for rollout in rollouts if rollout.reward is not None]
        reward = fmean(totals) if totals else None
        mixed, cut = fmean(group.is_mixed for group in self.groups), fmean(r.ended != "stop" for r in rollouts)
        names = dict.fromkeys(name for rollout in rollouts for name in rollout.rewards)
        return {
            "reward": reward,
            "rewards": {name: self._of_reward(name) for name in names},
            "mixed": mixed,
            "cut": cut,
            "length": fmean(rollout.length for rollout in rollouts),
            "calls": fmean(rollout.calls for rollout in rollouts),
            "warnings": list(obstacles(reward, mixed, cut, self.max_new_tokens).values()),
            "groups": [group.record() for group in sorted(self.groups, key=lambda group: not group.is_mixed)],
        }


def first_rollouts(
    module: Module, data: DataModule, prompts: int, device: torch.device, dtype: torch.dtype
) -> FirstRollouts:
    """With the prompts and the seeds of the first update, and further prompts if that has too few."""
    config, objective = module.config, module.terms.objective
    require(isinstance(objective, GRPO), "--rollouts shows answers with their rewards, which needs objective: grpo.")
    assert isinstance(objective, GRPO)
    network = Network.load(config, data.vocabulary, device, dtype)
    choose_speed_ups(network, replace(config.model, speed=replace(config.model.speed, compile=False)))
    replies, _, judges = module.companions(data, device, dtype)
    assert replies
    sampler = Sampler(network, replies, step=0)
    sampler.check()
    examples = [data.train_examples[index] for index in islice(data.order(0), prompts)]
    return FirstRollouts(objective.roll_out(examples, sampler, judges), objective.max_new_tokens)
