"""Who sets the learning rate of each update, and what a resume keeps of the optimizer."""

import inspect
import logging
import math
from typing import Any

from lightning import Trainer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ltune.config import OptimizerConfig
from ltune.errors import require
from ltune.model.optimizers import restore_paged
from ltune.training.optim.schedules import build_schedule

log = logging.getLogger(__name__)


class LRSchedule:
    """ltune's schedule scales the rates that the optimizer was made with, unless it came with a scheduler."""

    def __init__(self, trainer: Trainer, options: OptimizerConfig, steps: int, saved: dict[str, Any] | None) -> None:
        """`saved` is the optimizer's state that Lightning is about to restore."""
        require(len(trainer.optimizers) == 1, "module: configure_optimizers must return one optimizer.", "module")
        self._trainer, self._optimizer = trainer, trainer.optimizers[0]
        self._schedulers = trainer.lr_scheduler_configs
        require(
            not any(isinstance(entry.scheduler, ReduceLROnPlateau) for entry in self._schedulers),
            "module: configure_optimizers returns a scheduler that needs a metric. Use one that follows the step.",
            "module",
        )
        self._peaks = [group["lr"] for group in self._optimizer.param_groups]
        self.steps, self._schedule = steps, build_schedule(options, steps)
        self._paged: dict[str, Any] | None = None
        self._resumed_at = float(saved["param_groups"][0]["lr"]) if saved else None
        if saved:
            self._keep_settings(saved)

    def _keep_settings(self, saved: dict[str, Any]) -> None:
        """The state is restored, but what the optimizer was made with stands: the config may have changed."""
        groups = self._optimizer.param_groups
        require(
            [len(group["params"]) for group in groups] == [len(group["params"]) for group in saved["param_groups"]],
            "The checkpoint's optimizer has other groups of weights. Undo the change to configure_optimizers.",
        )
        settings = {*inspect.signature(type(self._optimizer)).parameters, "name", "weight_decay"} - {"params", "lr"}
        for stored, group in zip(saved["param_groups"], groups, strict=True):
            stored |= {key: group[key] for key in settings & group.keys()}
        if getattr(self._optimizer, "is_paged", False):  # Lightning would move all of it to the GPU
            self._paged, saved["state"] = dict(saved), {}

    def start(self) -> None:
        """Once Lightning has restored the optimizer and the step."""
        if self._paged:
            restore_paged(self._optimizer, self._paged)
            self._paged = None
        if self._schedulers:
            return
        self._set_rates()
        before, now = self._resumed_at, self._optimizer.param_groups[0]["lr"]
        if before is not None and not math.isclose(before, now, rel_tol=0.05):
            log.warning(
                f"The learning rate jumps from {before:.3g} to {now:.3g}: the schedule is laid out anew over "
                f"{self.steps:,} steps, with today's optimizer settings. optimizer.lr scales it."
            )

    @property
    def learning_rate(self) -> float:
        """For the coming update. LoRA+ raises that of the B matrices beyond it."""
        groups = self._optimizer.param_groups
        return float(next((group for group in groups if group.get("name") != "lora_b"), groups[0])["lr"])

    def advance(self) -> None:
        """After an update."""
        trainer = self._trainer
        for entry in self._schedulers:
            done = trainer.global_step if entry.interval == "step" else trainer.current_epoch + 1
            if (entry.interval == "step" or trainer.is_last_batch) and done % entry.frequency == 0:
                trainer.lightning_module.lr_scheduler_step(entry.scheduler, None)
        if not self._schedulers:
            self._set_rates()

    def _set_rates(self) -> None:
        for group, peak in zip(self._optimizer.param_groups, self._peaks, strict=True):
            group["lr"] = peak * self._schedule(self._trainer.global_step)
