"""A second process to run checks in.

A kernel can crash or hang, and after some CUDA errors every later call fails. A new process hides none of the rest.
"""

import gc
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any, TypeVar

import psutil
from tqdm import tqdm

from ltune.doctor.findings import Check, Finding, Wrong, examine
from ltune.errors import first_line

T = TypeVar("T")
_LAUNCHERS = ("SLURM_", "TORCHELASTIC_", "RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_")


class Lost(Wrong):
    """The process crashed or hung."""


def _begin(log: Path) -> None:
    gc.set_threshold(50_000)  # a third of the time of importing would go to collections
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the command ends this process
    for name in [name for name in os.environ if name.startswith(_LAUNCHERS)]:
        del os.environ[name]  # a check is no rank of the job that it runs in
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())


class Worker:
    def __init__(self, log: Path) -> None:
        """`log` takes all that the process prints."""
        self._log = log
        self._pool: ProcessPoolExecutor | None = None
        self._process: psutil.Process | None = None

    def call(self, seconds: float | None, function: Callable[..., T], *arguments: Any) -> T:
        try:
            if not self._pool:
                self._pool = ProcessPoolExecutor(1, get_context("spawn"), _begin, (self._log,))
                self._process = psutil.Process(self._pool.submit(os.getpid).result())
            return self._pool.submit(function, *arguments).result(seconds)
        except (BrokenProcessPool, TimeoutError) as error:
            self._kill()
            printed = self._log.read_text(errors="replace") if self._log.exists() else ""
            what = "its process died" if isinstance(error, BrokenProcessPool) else f"it hung for {seconds:g} seconds"
            raise Lost(f"{what}\n{printed[-2000:]}") from None
        except (KeyboardInterrupt, SystemExit):
            self._kill()
            raise

    def examine(self, seconds: float | None, name: str, check: Check) -> Finding:
        started = time.perf_counter()
        try:
            finding = self.call(seconds, examine, name, check)
        except Lost as error:
            return Finding(name, "failed", first_line(error), round(time.perf_counter() - started, 2), str(error))
        if finding.status == "failed" and "CUDA" in str(finding.traceback):
            self._kill()
        return finding

    def _kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in (*self._process.children(recursive=True), self._process) if self._process else ():
                process.kill()
        self.stop()

    def stop(self) -> None:
        """The next call starts a new process."""
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
        self._pool = self._process = None
