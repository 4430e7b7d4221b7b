"""How a run stands, told from its folder without opening its weights."""

import os
import re
import signal
import time
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import yaml

from ltune.atomic import write_text
from ltune.config.length import count_steps
from ltune.config.schema import flatten
from ltune.errors import UserError, require
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.metrics import read_latest, read_metrics
from ltune.web.ui.home import Home
from ltune.web.ui.jobs import STOPPED, Job, JobRecord
from ltune.web.ui.locks import is_held

_CHARTED_ROWS = 1200
_ACTIVITIES = {"fit": "training", "evaluate": "evaluating", "export": "exporting"}
_AT_REST = ("finished", "stopped", "failed", "unreadable")


def changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


@lru_cache(maxsize=2048)
def _settings(path: Path, _changed: float) -> dict[str, Any]:
    """libyaml reads a page's worth of configs in the time that ltune's own loader takes for ten."""
    try:
        return flatten(yaml.load(path.read_bytes(), yaml.CSafeLoader))
    except (OSError, ValueError, yaml.YAMLError, AttributeError):
        return {}


@lru_cache(maxsize=2048)
def _latest(path: Path, _changed: float) -> list[dict[str, float]]:
    return read_latest(path)


@lru_cache(maxsize=16)
def _history(path: Path, _changed: float) -> list[dict[str, float]]:
    return read_metrics(path, _CHARTED_ROWS)


class Status:
    """A snapshot. Each fact is read when it is first asked for."""

    def __init__(self, home: Home, path: Path) -> None:
        self.name, self.folder, self.job = home.name_of(path), RunFolder(path), Job(path)
        self.is_alive = self.job.is_alive()  # first, so that a job that ends now is not taken for a killed one
        self.is_locked = is_held(self.folder.lock)
        self.last_job: JobRecord | None = self.job.read()
        self.record: RunRecord | None = None
        self.settings: dict[str, Any] = {}
        self.latest: list[dict[str, float]] = []
        self.damage: str | None = None
        folder = self.folder
        try:
            for file in (
                folder.config,
                folder.record,
                folder.metrics,
                folder.evaluation,
                folder.predictions,
                self.job.log,
            ):
                require(not file.is_symlink() or home.holds(file), f"{file} leads outside {home.path}.")
            self.settings = _settings(folder.config, changed_at(folder.config))
            self.record = folder.read_record() if folder.record.exists() else None
            self.latest = _latest(folder.metrics, changed_at(folder.metrics))
        except UserError as error:
            self.damage = str(error)

    @property
    def is_a_run(self) -> bool:
        """Other programs leave a file named .lock too."""
        return self.folder.record.exists() or bool(self.last_job) or (self.is_locked and not self._has_runs_inside)

    @property
    def _has_runs_inside(self) -> bool:
        return any(self.folder.path.glob("*/.lock"))

    @cached_property
    def changed(self) -> float:
        return max(map(changed_at, (self.folder.record, self.folder.metrics, self.job.record, self.folder.lock)))

    @property
    def is_finished(self) -> bool:
        return bool(self.record and self.record.exported_step is not None)

    @cached_property
    def failure(self) -> str | None:
        """Of the last job, unless the run has gone on since."""
        job, has_gone_on = self.last_job, changed_at(self.folder.metrics) > changed_at(self.job.record)
        if not job or self.is_alive or self.is_locked or self.damage or job.exit_code in (0, *STOPPED):
            return None
        if job.exit_code is None:
            return None if self.is_finished and job.verb == "fit" else self.job.cause(job)
        return None if has_gone_on else self.job.cause(job)

    @cached_property
    def state(self) -> str:
        if self.is_alive and self.last_job:
            if self.job.stop_requests:
                return "stopping"
            if not self.last_job.started:
                return "queued"
            if self.last_job.verb == "fit" and changed_at(self.folder.metrics) < self.last_job.started:
                return "starting"
            return _ACTIVITIES.get(self.last_job.verb, "working")
        if self.damage:
            return "unreadable"
        if self.is_locked:
            return "stopping" if self._is_told_to_stop else "training" if self.record else "starting"
        if self.is_finished:
            return "finished"
        return "failed" if self.failure and self.last_job and self.last_job.verb == "fit" else "stopped"

    @property
    def _stop_note(self) -> Path:
        """It names the process, of a run from a shell, that has been sent the signal."""
        return self.folder.path / ".stopping"

    @property
    def _is_told_to_stop(self) -> bool:
        with suppress(OSError, ValueError):
            return psutil.pid_exists(int(self._stop_note.read_text()))
        return False

    @property
    def is_busy(self) -> bool:
        return self.state not in _AT_REST

    @property
    def reached(self) -> int:
        """The last step that was made."""
        return int(self.latest[-1]["step"]) if self.latest else 0

    @cached_property
    def saved(self) -> int | None:
        return max(self.folder.saved_steps(), default=None)

    @property
    def has_weights(self) -> bool:
        return self.is_finished or bool(self.record and self.saved)

    @cached_property
    def total(self) -> int | None:
        """The steps of the whole run. An epoch's are in the summary that `fit` printed."""
        if not self.record:
            return None
        epoch = re.search(r"(?m)^Steps +([\d,]+) an epoch", "\n".join(self.record.data))
        trainer = {key: self.settings.get(f"trainer.{key}") for key in ("max_epochs", "limit_train_batches")}
        with suppress(UserError, TypeError):
            length = int(epoch[1].replace(",", "")) if epoch else None
            limit = self.settings.get("trainer.max_steps", -1)
            return count_steps(limit, trainer["max_epochs"], length, trainer["limit_train_batches"])
        return None

    @property
    def seconds_left(self) -> float | None:
        """In updates, at their recent pace."""
        paces = [row["step_seconds"] for row in self.latest if "step_seconds" in row]
        if self.state != "training" or not (paces and self.total):
            return None
        return max(self.total - self.reached, 0) * median(paces)

    def last(self, column: str) -> float | None:
        return next((row[column] for row in reversed(self.latest) if column in row), None)

    @property
    def history(self) -> list[dict[str, float]]:
        """An even sample of the metrics."""
        return [] if self.damage else _history(self.folder.metrics, changed_at(self.folder.metrics))

    def stop(self, at_once: bool) -> None:
        if self.is_alive:
            self.job.ask_to_stop(at_once)
        elif self.is_locked:
            writer = _writer(self.folder)
            write_text(self._stop_note, str(writer.pid))
            with suppress(psutil.NoSuchProcess):
                writer.send_signal(signal.SIGINT if at_once else signal.SIGTERM)


def _writer(folder: RunFolder) -> psutil.Process:
    """The process that holds the folder's lock. Others open that file for a moment, to see whether it is held."""

    def has_open(process: psutil.Process) -> bool:
        with suppress(psutil.Error):
            return process.pid != os.getpid() and any(file.path == str(folder.lock) for file in process.open_files())
        return False

    candidates = list(filter(has_open, psutil.process_iter()))
    time.sleep(0.1)
    holders = list(filter(has_open, candidates))
    require(holders, "This run belongs to another user or another machine. Stop it there, with Ctrl-C or SIGTERM.")
    return min(holders, key=psutil.Process.create_time)  # its workers have inherited the file


def all_runs(home: Home) -> list[Status]:
    """The busy ones first, then the newest."""
    found = (Status(home, path) for path in home.runs())
    return sorted((run for run in found if run.is_a_run), key=lambda run: (not run.is_busy, -run.changed))
