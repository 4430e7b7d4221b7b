"""SIGTERM and Ctrl-C. The handler only takes note; ranks act on it together, between updates."""

import os
import signal
import threading
import time
from types import FrameType

import torch
from lightning import Trainer

_ECHO_SECONDS = 0.2
"""Launchers pass a terminal's Ctrl-C on to ranks that have had it already. That is not a second one."""


class StopRequest:
    def __init__(self) -> None:
        self._signal, self._time = 0, 0.0

    def listen(self) -> None:
        """Replace Lightning's handlers: one calls a collective, which hangs.

        Lightning restores the originals after `fit`.
        """
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._handle)
            signal.signal(signal.SIGINT, self._handle)

    def _handle(self, number: int, _: FrameType | None) -> None:
        if not self._signal:
            self._signal, self._time = number, time.monotonic()
            if os.environ.get("LOCAL_RANK", "0") == "0":
                os.write(2, b"\nFinishing this update and saving. Ctrl-C now would stop at once, unsaved.\n")
        elif number == signal.SIGINT and (
            "LOCAL_RANK" not in os.environ or time.monotonic() - self._time > _ECHO_SECONDS
        ):
            os._exit(128 + number)

    def agreed(self, trainer: Trainer) -> int:
        """The signal that any rank has had, or 0. Every rank must call this at the same point."""
        if trainer.world_size == 1:
            return self._signal
        return int(
            trainer.strategy.reduce(torch.tensor(self._signal, device=trainer.strategy.root_device), reduce_op="max")
        )
