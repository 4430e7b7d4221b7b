"""Checks of GRPO and of distillation, each against its formula on plain logits."""

import zlib
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer

from ltune.doctor.findings import within
from ltune.doctor.random_inputs import TokenRows, write_model, write_rows
from ltune.doctor.reference import load_float32, next_token_loss
from ltune.doctor.shapes import SMALL
from ltune.doctor.trial import LIMITS, ROWS, STEPS, Site, Trial
from ltune.run.metrics import read_metrics
from ltune.run.rollouts import read_rollouts
from ltune.types import IGNORE


def scattered(completion_ids: list[list[int]], log_extra: Callable[[str, Any], None], **_: Any) -> list[float]:
    """A reward that differs for any two answers. It has the run keep their tokens."""
    log_extra("ids", completion_ids)
    return [zlib.crc32(str(ids).encode()) / 2**32 for ids in completion_ids]


def _rewarded_rows(group: dict[str, Any]) -> TokenRows:
    prompt, rewards = ROWS[group["line"] - 1]["input_ids"], [answer["reward"] for answer in group["answers"]]
    return [
        {
            "input_ids": prompt + answer["extra"]["ids"],
            "labels": [IGNORE] * len(prompt) + answer["extra"]["ids"],
            "advantage": (answer["reward"] - fmean(rewards)) / (stdev(rewards) + 1e-4),
        }
        for answer in group["answers"]
    ]


def rewards(site: Site, changes: dict[str, Any]) -> str:
    """The reference trains on the answers that the run has sampled."""
    prompts = [{"prompt": " ".join(f"w{token}" for token in row["input_ids"])} for row in ROWS]
    objective = {"name": "grpo", "rewards": [f"{__name__}.scattered"], "samples": 4, "max_new_tokens": 8}
    changes = changes | {"objective": objective, "tokenizer.chat_template": "none"}
    trial = Trial(site, changes | {"data.train": write_rows(site.scratch / "prompts.jsonl", prompts)}).fit()
    gap = max(row["train/sampler_gap"] for row in read_metrics(trial.run.metrics))
    sampling = within(LIMITS[site.dtype], gap, "a sampled token's log-probability")
    updates: list[TokenRows] = [[] for _ in range(STEPS)]
    for group in read_rollouts(trial.run.rollouts):
        updates[group["step"] - 1] += _rewarded_rows(group)
    update = trial.compare(updates=updates, loss=lambda model, row: row["advantage"] * next_token_loss(model, row))
    return f"{update}, and {sampling}"


def distillation(site: Site, changes: dict[str, Any]) -> str:
    if not (folder := site.scratch / "teacher").exists():
        write_model(folder, SMALL | {"num_hidden_layers": SMALL["num_hidden_layers"] + 1})
    teacher, trial = (
        load_float32(folder),
        Trial(site, changes | {"objective": {"name": "distill", "teacher": str(folder)}}),
    )
    words = len(AutoTokenizer.from_pretrained(folder))

    def divergence(student: nn.Module, row: dict[str, Any]) -> Tensor:
        ids, trained = torch.tensor([row["input_ids"]]), torch.tensor(row["labels"][1:]) != IGNORE
        own, taught = (model(ids).logits[0, :-1][trained, :words].log_softmax(1) for model in (student, teacher))
        return (taught.exp().detach() * (taught.detach() - own)).sum()

    return trial.fit().compare(loss=divergence)
