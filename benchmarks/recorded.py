"""ltune's objectives, which also write each batch's answers to answers.jsonl in the working directory, for TRL."""

import json
import zlib
from pathlib import Path
from typing import Any

import ltune


def _record(sequences: list[Any], rewards: list[float | None]) -> None:
    rows = [
        {"prompt": s.ids[~s.trained].tolist(), "answer": s.ids[s.trained].tolist(), "reward": reward}
        for s, reward in zip(sequences, rewards, strict=True)
    ]
    with Path("answers.jsonl").open("a") as file:
        print(json.dumps(rows), file=file)


class GRPO(ltune.GRPO):
    def update(self, found: list[Any], *arguments: Any) -> Any:
        rollouts = [rollout for group in found for rollout in group.rollouts]
        _record([rollout.sequence for rollout in rollouts], [rollout.reward for rollout in rollouts])
        return super().update(found, *arguments)


class Distill(ltune.Distill):
    def prepare(self, examples: list[Any], models: Any) -> Any:
        examples = super().prepare(examples, models) or examples
        _record([sequence for (sequence,) in examples], [None] * len(examples))
        return examples


def scattered(completion_ids: list[list[int]], **_: Any) -> list[float]:
    """A reward that differs for any two answers, so that no group is spared its training pass."""
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]
