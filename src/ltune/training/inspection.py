"""What a config would train on, and what that would cost. It loads no weights, unless it is asked for rollouts."""

from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from ltune.config import Config
from ltune.config.files import with_absolute_paths
from ltune.config.length import count_steps
from ltune.data.reading.reader import STREAM_ROWS
from ltune.datamodule import DataModule
from ltune.loading.lineage import inherited_prompts
from ltune.model.device import choose_dtype
from ltune.reports.summary import Summary, spans, summarize
from ltune.training.distributed.slurm import device_count
from ltune.training.estimate import Estimate, estimate
from ltune.training.first_rollouts import FirstRollouts, first_rollouts
from ltune.training.learner import refuse_sampling
from ltune.training.optim.schedules import nothing_to_learn
from ltune.training.parts import build_data, build_module, check_parts
from ltune.training.trainer import device_kind


@dataclass(frozen=True)
class Inspection:
    data: DataModule
    summary: Summary
    steps: int
    memory: Estimate
    warnings: list[str]
    rollouts: FirstRollouts | None = None

    def samples(self, count: int) -> list[dict[str, Any]]:
        """The first rows of each source, as runs of trained and masked text."""
        corpus, encoder = self.data.train_set, self.data.encoder
        firsts = (np.flatnonzero(corpus.members[:, 0] == n)[:count] for n in range(len(corpus.stores)))
        return [
            {
                "source": s.source,
                "line": s.line,
                "side": encoder.side_of(s),
                "spans": [(trained, encoder.tokenizer.decode(ids)) for trained, ids in spans(s)],
                **({"images": [{"path": i.source, "tokens": i.tokens} for i in s.images]} if s.images else {}),
            }
            for indices in firsts
            for index in indices
            for s in corpus[index]
        ]

    def figures(self, samples: int) -> dict[str, Any]:
        """As plain values."""
        return asdict(self.summary) | {
            "steps": self.steps,
            "peak_memory_bytes": self.memory.total,
            "available_memory_bytes": self.memory.available,
            "memory": self.memory.parts,
            "memory_setting": self.memory.setting,
            "longest_row_that_fits": self.memory.longest_row,
            "warnings": self.warnings,
            "balance": self.summary.balance and self.summary.balance.figures,
            "samples": self.samples(samples),
            **({"rollouts": self.rollouts.figures()} if self.rollouts else {}),
        }


def inspect(config: Config, trainer: dict[str, Any], gpu_bytes: int | None = None, prompts: int = 0) -> Inspection:
    """`trainer` is that section with all its keys. With `gpu_bytes`, memory is estimated for a GPU of that size.

    Rollouts are sampled for so many `prompts`.
    """
    config, device = with_absolute_paths(config), device_kind(trainer["accelerator"])
    if config.data.streaming and not config.data.max_train_examples:  # it may have no end
        config = replace(config, data=replace(config.data, max_train_examples=STREAM_ROWS))
    data, module = build_data(config), build_module(config, trainer)
    dtype = choose_dtype(config.model.dtype, trainer["precision"], device)
    check_parts(module, data, device, dtype)
    summary = summarize(data, module.step_size, inherited_prompts(config))
    length = None if data.config.data.streaming else summary.steps_per_epoch
    steps = count_steps(trainer["max_steps"], trainer["max_epochs"], length, trainer["limit_train_batches"])
    ranks = max(trainer["num_nodes"] * (device_count(trainer["devices"]) or 1), 1)  # one needs the most memory
    batches, is_sharded = islice(data.epochs(module.step_size), steps), trainer["strategy"] == "fsdp"
    if is_sharded:
        refuse_sampling(module.terms.objective)
    memory = estimate(module, data, batches, device, trainer["precision"], ranks, is_sharded, gpu_bytes)
    warnings = [*memory.warnings, *summary.warnings(trainer["max_steps"], trainer["max_epochs"])]
    if reason := nothing_to_learn(data.config.optimizer, steps):
        warnings.append(reason)
    rollouts = first_rollouts(module, data, prompts, device, dtype) if prompts else None
    return Inspection(data, summary, steps, memory, warnings, rollouts)
