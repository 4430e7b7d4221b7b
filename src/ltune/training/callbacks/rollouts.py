"""Keeping a run's rollouts, following one prompt through the run, and saying early when nothing is being learnt."""

import logging
from statistics import fmean
from typing import Any

from lightning import Callback, Trainer

from ltune.datamodule import DataModule
from ltune.model.device import without_lightning_casts
from ltune.objectives.grpo import GRPO
from ltune.rollouts.groups import obstacles
from ltune.run.folder import RunFolder
from ltune.run.rollouts import append_rollouts, rewind_rollouts
from ltune.training.callbacks.metrics import Stopwatch

log = logging.getLogger(__name__)

_LOOKS = 4
"""At the watched prompt, after the one before training."""
_FAIR_SAMPLE = 16
"""The fewest groups from which a warning is drawn."""


class Rollouts(Callback):
    def __init__(self, objective: GRPO, data: DataModule, folder: RunFolder, stopwatch: Stopwatch) -> None:
        self._objective, self._data, self._folder, self._stopwatch = objective, data, folder, stopwatch
        self._recent: list[dict[str, float]] = []
        """The results of the updates since the last verdict, once for each of their groups."""
        self._said: set[str] = set()

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            for path in (self._folder.rollouts, self._folder.watched):
                rewind_rollouts(path, trainer.global_step or -1)
        if not trainer.global_step:
            self._watch(trainer, pl_module)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any) -> None:
        step, total = trainer.global_step, pl_module.total_steps
        if trainer.is_global_zero:
            append_rollouts(self._folder.rollouts, step, pl_module.rollouts)
        self._recent += [pl_module.results] * len(pl_module.rollouts)
        if len(self._recent) >= _FAIR_SAMPLE:
            self._warn(step)
        if step * _LOOKS // total > (step - 1) * _LOOKS // total:
            self._watch(trainer, pl_module)

    def _watch(self, trainer: Trainer, module: Any) -> None:
        """A held-out prompt if there is one. It changes nothing in the training."""
        self._stopwatch.pause()
        example = self._data.val_set[0] if self._data.val_set else self._data.first_example
        models = module.runner(is_training=False).models
        with without_lightning_casts(module.device):
            (group,) = self._objective.roll_out([example], models.sampler, models.judges)
        if trainer.is_global_zero:
            append_rollouts(self._folder.watched, trainer.global_step, [group.record()])
        self._stopwatch.resume()

    def _warn(self, step: int) -> None:
        """Of each kind, once."""
        recent, self._recent = self._recent, []
        rewards = [results["train/reward"] for results in recent if "train/reward" in results]
        mixed, cut = (fmean(results[f"train/{name}"] for results in recent) for name in ("mixed", "cut"))
        found = obstacles(fmean(rewards) if rewards else None, mixed, cut, self._objective.max_new_tokens)
        for kind in found.keys() - self._said:
            log.warning(f"At step {step:,}: {found[kind]}")
        self._said |= found.keys()
