"""A run as the pages show it: also one that has not begun, or cannot be read."""

from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from ltune.config.files import read_yaml
from ltune.config.length import count_steps
from ltune.config.schema import flatten
from ltune.errors import UserError, require
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.metrics import REWARD, read_latest, read_metrics
from ltune.run.run import Run
from ltune.run.status import is_held, read_status
from ltune.web.ui.logs import LOG, tail, without_tokens
from ltune.web.ui.workspace import Workspace

_CHARTED_ROWS = 1200
_PLAIN_EVENTS = 1000
_ACTIVITIES = {"fit": "training", "evaluate": "evaluating", "export": "exporting"}
_AT_REST = ("finished", "stopped", "failed", "broken", "unreadable")


def changed_at(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except OSError:
        return 0


@lru_cache(maxsize=2048)
def _settings(path: Path, _changed: float) -> dict[str, Any]:
    """libyaml reads a page's worth of configs in the time that ltune's own loader takes for ten. It has no limits,
    so it gets only what is as plain and short as a config that ltune wrote.
    """
    try:
        text = path.read_bytes()
        events = list(islice(yaml.parse(text, yaml.CSafeLoader), _PLAIN_EVENTS))
        is_plain = len(events) < _PLAIN_EVENTS and not any(isinstance(event, yaml.AliasEvent) for event in events)
        return flatten(yaml.load(text, yaml.CSafeLoader) if is_plain else read_yaml(path))
    except (OSError, ValueError, yaml.YAMLError, AttributeError, UserError):
        return {}


@lru_cache(maxsize=2048)
def _latest(path: Path, _changed: float) -> list[dict[str, float]]:
    return read_latest(path)


@lru_cache(maxsize=16)
def _history(path: Path, _changed: float) -> list[dict[str, float]]:
    return read_metrics(path, _CHARTED_ROWS)


@lru_cache(maxsize=2)
def _opened(path: Path, _changed: float) -> Run:
    """A page that refreshes itself does not read the weights again."""
    return Run(path)


class RunView:
    """A snapshot. Each fact is read when it is first asked for."""

    def __init__(self, workspace: Workspace, path: Path) -> None:
        self.name, self.folder, self.log = workspace.name_of(path), RunFolder(path), path / LOG
        self.status, self.is_locked = read_status(self.folder), is_held(self.folder.lock)
        self.record: RunRecord | None = None
        self.settings: dict[str, Any] = {}
        self.latest: list[dict[str, float]] = []
        self.damage: str | None = None
        folder = self.folder
        try:
            for file in (folder.config, folder.record, folder.metrics, folder.evaluation, folder.predictions, self.log):
                require(not file.is_symlink() or workspace.holds(file), f"{file} leads outside {workspace.path}.")
            self.settings = _settings(folder.config, changed_at(folder.config))
            self.record = folder.read_record() if folder.record.exists() else None
            self.latest = _latest(folder.metrics, changed_at(folder.metrics))
        except UserError as error:
            self.damage = str(error)

    @property
    def is_a_run(self) -> bool:
        """Other programs leave a file named .lock too."""
        if self.status or self.folder.record.exists():
            return True
        return self.is_locked and not any(self.folder.path.glob("*/.lock"))

    @cached_property
    def changed(self) -> float:
        return max(map(changed_at, (self.folder.record, self.folder.metrics, self.folder.status, self.folder.lock)))

    @property
    def weights_changed(self) -> float:
        folder = self.folder
        return max(map(changed_at, (folder.config, folder.record, folder.last, folder.adapter, folder.model)))

    def open(self) -> Run:
        require(not self.damage, str(self.damage))
        return _opened(self.folder.path, self.weights_changed)

    @property
    def is_finished(self) -> bool:
        return bool(self.record and self.record.exported_step is not None)

    @property
    def breakdown(self) -> str | None:
        """Why training was given up. Such a run is neither resumed nor used."""
        return self.record.breakdown if self.record else None

    @property
    def failure(self) -> str | None:
        """Of the last command."""
        if self.is_locked or not (self.status and self.status.error):
            return None
        return without_tokens(str(self.status.error))

    @cached_property
    def state(self) -> str:
        if (status := self.status) and status.is_active:
            if status.state != "running":
                return status.state
            is_starting = status.command == "fit" and status.step is None
            return "starting" if is_starting else _ACTIVITIES.get(status.command, "working")
        if self.damage:
            return "unreadable"
        if self.is_locked:  # by a process that has no status, or not yet
            return "training" if self.record else "starting"
        if self.breakdown:
            return "broken"
        if self.is_finished:
            return "finished"
        return "failed" if status and status.state == "failed" and status.command == "fit" else "stopped"

    def output(self, start: int = 0) -> str:
        return "" if self.damage else tail(self.log, start)

    @property
    def is_busy(self) -> bool:
        return self.state not in _AT_REST

    @property
    def reached(self) -> int:
        """The last step that was made."""
        return int(self.latest[-1]["step"]) if self.latest else 0

    @cached_property
    def saved(self) -> int | None:
        return self.folder.newest_step()

    @property
    def has_weights(self) -> bool:
        return self.is_finished or bool(self.record and self.saved and not self.breakdown)

    @cached_property
    def total(self) -> int | None:
        """The steps of the whole run."""
        if not self.record:
            return None
        trainer = {key: self.settings.get(f"trainer.{key}") for key in ("max_epochs", "limit_train_batches")}
        with suppress(UserError, TypeError):
            limit = self.settings.get("trainer.max_steps", -1)
            return count_steps(
                limit, trainer["max_epochs"], self.record.steps_per_epoch, trainer["limit_train_batches"]
            )
        return None

    @property
    def seconds_left(self) -> float | None:
        """In updates, at their recent pace."""
        paces = [row["step_seconds"] for row in self.latest if "step_seconds" in row]
        if self.state != "training" or not (paces and self.total):
            return None
        return max(self.total - self.reached, 0) * median(paces)

    @property
    def headline(self) -> str:
        """The score that shows how the training goes."""
        return REWARD if self.record and REWARD in self.record.scores else "loss"

    def last(self, column: str) -> float | None:
        return next((row[column] for row in reversed(self.latest) if column in row), None)

    @property
    def history(self) -> list[dict[str, float]]:
        """An even sample of the metrics."""
        return [] if self.damage else _history(self.folder.metrics, changed_at(self.folder.metrics))


def all_runs(workspace: Workspace) -> list[RunView]:
    """The busy ones first, then the newest."""
    found = (RunView(workspace, path) for path in workspace.runs())
    return sorted((run for run in found if run.is_a_run), key=lambda run: (not run.is_busy, -run.changed))
