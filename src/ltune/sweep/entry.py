"""What a trial must be before any is trained: able to run, and scored on what the others are scored on."""

from dataclasses import asdict
from functools import reduce
from typing import Any, NamedTuple

import xxhash
from lightning.pytorch.strategies import ParallelStrategy

from ltune.config import Config
from ltune.config.files import with_absolute_paths
from ltune.config.schema import keys
from ltune.errors import require
from ltune.reports.results import score_named
from ltune.training.job import Job
from ltune.training.monitor import Monitor


def settings_of(config: Config, trainer: dict[str, Any]) -> dict[str, Any]:
    """By dotted keys. `trainer` is that section as it is written down."""
    values = asdict(with_absolute_paths(config))
    names = (key.name for key in keys() if not key.section and key.name != "output_dir")
    found = {name: reduce(lambda section, part: section and section[part], name.split("."), values) for name in names}
    return found | {f"trainer.{name}": value for name, value in trainer.items()}


def _follows_task(job: Job) -> bool:
    return bool(job.task_score and job.monitor.name == job.task_score.name)


def _scored_on(job: Job) -> str:
    """A digest of the rows that are answered, or else of the tokens that are predicted. Prompts may differ."""
    digest, rows, limit = xxhash.xxh3_64(), job.data.val_set, job.trainer.limit_val_batches
    assert rows
    if job.task_score and _follows_task(job):
        return xxhash.xxh3_64_hexdigest(repr(job.task_score.scored_on).encode())
    for sequence in (sequence for example in rows for sequence in example):
        digest.update(sequence.ids[sequence.trained].tobytes())
    if limit != 1 or isinstance(limit, int) or job.config.is_retriever:  # whose negatives are the batch's
        digest.update(repr((limit, job.config.data.global_batch_size, job.config.data.packing)).encode())
    return digest.hexdigest()


class Entry(NamedTuple):
    """What the sweep needs to know of a trial's job, which it then lets go."""

    steps: int
    learning_rate: float
    monitor: Monitor
    scored_on: str
    data: tuple[str, str | None]
    """The fingerprints of its training and validation tokens."""
    objective: Any
    """None if the score means the same under any."""
    is_parallel: bool
    """Whether it has several ranks of its own."""
    date: str | None
    """The one that its template prints."""

    @classmethod
    def of(cls, job: Job) -> "Entry":
        data, trainer = job.config.data, job.trainer
        require(
            (data.val or data.val_size) and trainer.limit_val_batches,
            "A sweep chooses by validation scores, and this config has none. Set data.val or data.val_size.",
        )
        cluster = trainer.strategy.cluster_environment if isinstance(trainer.strategy, ParallelStrategy) else None
        require(
            trainer.num_nodes == 1 and not (cluster and cluster.creates_processes_externally),
            "A sweep runs on one machine, and starts its own processes. Run it as one task, with trainer.num_nodes: 1.",
        )
        job.check()
        score = score_named(job.monitor.name.removeprefix("val/"), job.scores)
        is_neutral = _follows_task(job) or score.is_fraction or job.monitor.name == "val/perplexity"
        objective = None if is_neutral else job.module.terms.objective.yardstick(job.config.objective_part)
        digests = _scored_on(job), (job.data.fingerprint, job.data.val_fingerprint)
        learning_rate, date = job.config.optimizer.peak, job.data.encoder.date
        return cls(job.steps, learning_rate, job.monitor, *digests, objective, bool(cluster), date)

    def check_comparable(self, first: "Entry") -> None:
        name = self.monitor.name
        require(
            self.monitor == first.monitor,
            f"It would be ranked by {name}, and the first trial by {first.monitor.name}. Set checkpoint.monitor.",
        )
        require(
            self.scored_on == first.scored_on,
            f"Its {name} would be of other rows or tokens than the first trial's, so the two cannot be ranked. "
            "To hold out the same rows under other seeds, set data.seed. To compare other tokenizers, templates or "
            "masks, set data.val_score.",
        )
        require(
            self.objective == first.objective,
            f"Its {name} would be that of another objective than the first trial's, so the two cannot be ranked. "
            "Set data.val_score, or set checkpoint.monitor to val/perplexity or to a fraction, such as "
            "val/preference_accuracy.",
        )
