"""Where legs are trained: in this process, or in a process each. Either way, a leg's fault ends that leg alone."""

import gc
import os
import re
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

from ltune.atomic import write_text, writing
from ltune.display import progress_bar
from ltune.errors import Stopped, UserError
from ltune.model.module import Diverged
from ltune.plugins import fault_in
from ltune.training.sweep.grid import LEG_FLAG
from ltune.training.sweep.trial import Fault, Leg

DIVERGED = 3
"""The exit code of a leg's process whose trial diverges."""
_POLL_SECONDS = 0.2


def _log_of(leg: Leg) -> Path:
    return leg.trial.folder.path.with_name(f"{leg.trial.name}.log")


def run_here(train: Callable[[list[str], int], None], legs: list[Leg]) -> Iterator[tuple[Leg, Fault | None]]:
    """One after another, which on a CPU spares each the seconds of importing torch."""
    for leg in legs:
        fault = None
        try:
            train(leg.trial.arguments, leg.until)
        except UserError as error:
            fault = Fault(str(error), isinstance(error, Diverged))
        except Exception as error:
            write_text(_log_of(leg), traceback.format_exc())
            fault = Fault(f"{fault_in(error)} See {_log_of(leg)}.")
        gc.collect()  # one model in memory at a time
        yield leg, fault


def end_with_the_sweep() -> None:
    """For the process of a leg. Its input is a pipe from the sweep, which closes however that ends."""

    def wait() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


class _Process:
    def __init__(self, leg: Leg, variables: dict[str, str]) -> None:
        self.leg, self.variables, self._log = leg, variables, _log_of(leg)
        command = [sys.executable, "-m", "ltune", "sweep", LEG_FLAG, str(leg.until), *leg.trial.arguments]
        with writing(self._log), self._log.open("ab") as log:
            self._log_start = log.tell()
            # In a session of its own, it gets a terminal's Ctrl-C once, from the sweep.
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )

    def fault(self) -> Fault | None:
        """Once it has ended."""
        self.popen.communicate()
        if not (code := self.popen.returncode):
            return None
        if code in (130, 143):  # a scheduler signals every process of a job
            raise Stopped(code - 128)
        printed = self._log.read_bytes()[self._log_start :].decode(errors="replace")
        if code in (2, DIVERGED) and (found := re.search(r"(?s)(?<!\w)Error: (.*)", printed)):
            return Fault(found[1].strip(), code == DIVERGED)
        ending = f"was killed by signal {-code}" if code < 0 else f"ended with code {code}"
        return Fault(f"Its process {ending}. See {self._log}.")


def _steps_done(leg: Leg) -> int:
    metrics = leg.trial.folder.metrics
    return min(metrics.read_bytes().count(b"\n") - 1, leg.until) if metrics.exists() else 0


def run_apart(places: list[dict[str, str]], legs: list[Leg]) -> Iterator[tuple[Leg, Fault | None]]:
    """One at a time in each place, which is a set of environment variables. What a leg prints goes to its log."""
    waiting, idle, running = list(legs), list(places), list[_Process]()
    total, done = sum(leg.until for leg in legs), sum(map(_steps_done, legs))
    bar = progress_bar("Training", total, "step", initial=done, leave=False, disable=not legs)
    try:
        while waiting or running:
            while waiting and idle:
                running.append(_Process(waiting.pop(0), idle.pop(0)))
            time.sleep(_POLL_SECONDS)
            bar.update(sum(map(_steps_done, legs)) - bar.n)
            for process in [process for process in running if process.popen.poll() is not None]:
                running.remove(process)
                idle.append(process.variables)
                yield process.leg, process.fault()
    finally:
        for process in running:
            process.popen.terminate()  # on which it finishes its update and saves
        bar.close()
        for process in running:
            process.popen.wait()
            process.popen.communicate()
