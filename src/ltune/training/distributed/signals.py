"""The signals that stop a run. The handler only takes note; ranks act on it together, between updates."""

import os
import signal
import stat
import threading
import time
from types import FrameType

import torch
from lightning import Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment

from ltune.training.distributed.ranks import is_first, stop_signals

_ECHO_SECONDS = 0.2
"""Launchers pass a terminal's Ctrl-C on to ranks that have had it already. That is not a second one."""


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal by which SLURM warns that the job's time is nearly up."""
    cluster = getattr(trainer.strategy, "cluster_environment", None)
    if isinstance(cluster, SLURMEnvironment):  # the user's own may name another, or want no requeueing
        return cluster.requeue_signal if cluster.auto_requeue else None
    return signal.SIGUSR1 if "SLURM_JOB_ID" in os.environ else None


def _stop_printing() -> None:
    """A hang-up takes the terminal, or the `tee`, with it. Writing to either would end the run before it has saved."""
    for descriptor in (1, 2):
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


class StopRequest:
    def __init__(self) -> None:
        self.number = 0
        """The signal that this rank has had, or 0."""
        self._time = 0.0

    def listen(self, trainer: Trainer) -> None:
        """Replace Lightning's handlers. They call collectives, which hangs, and SLURM's saves in mid-update.

        Lightning restores the originals after `fit`.
        """
        if threading.current_thread() is threading.main_thread():
            for number in filter(None, (*stop_signals(), requeue_signal(trainer))):
                signal.signal(number, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self.number:
            self.number, self._time = number, time.monotonic()
            if number == getattr(signal, "SIGHUP", None):
                _stop_printing()
            if is_first():
                try:
                    os.write(2, b"\nFinishing this update and saving. Ctrl-C now would stop at once, unsaved.\n")
                except OSError:
                    _stop_printing()
        elif number == signal.SIGINT and (
            "LOCAL_RANK" not in os.environ or time.monotonic() - self._time > _ECHO_SECONDS
        ):
            os._exit(128 + number)

    def agreed(self, trainer: Trainer) -> int:
        """The signal that any rank has had, or 0. Every rank must call this at the same point."""
        if trainer.world_size == 1:
            return self.number
        number = torch.tensor(self.number, device=trainer.strategy.root_device)
        return int(trainer.strategy.reduce(number, reduce_op="max"))
