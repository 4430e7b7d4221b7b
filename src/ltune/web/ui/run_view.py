"""A run as the pages show it: also one that has not begun, one that cannot be read, and a sweep of them."""

import os
import re
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import yaml

from ltune.config.files import read_yaml
from ltune.config.length import count_steps
from ltune.config.schema import flatten
from ltune.errors import UserError, require
from ltune.reports.results import score_named, with_common_scores
from ltune.run.config_file import read_values
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.log import LOG, first_command
from ltune.run.metrics import REWARD, read_last, read_latest, read_metrics
from ltune.run.run import Run
from ltune.run.status import is_held, read_status
from ltune.scores.retrieval import HEADLINE
from ltune.sweep.state import FILE as SWEEP_FILE
from ltune.web.ui.forms.grid import Grid
from ltune.web.ui.logs import tail
from ltune.web.ui.sweeps import Sweep, read_sweep
from ltune.web.ui.wording import in_page_terms
from ltune.web.ui.workspace import Workspace, is_free, with_flag_paths, with_paths

_CHARTED_ROWS = 1200
_PLAIN_EVENTS = 1000
_ACTIVITIES = {"fit": "training", "evaluate": "evaluating", "export": "exporting", "sweep": "sweeping"}
_BUSY = ("queued", "starting", "stopping", "working", *_ACTIVITIES.values())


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


@lru_cache(maxsize=4096)
def _last(path: Path, column: str, _changed: float) -> float | None:
    with suppress(UserError):
        return read_last(path, column)
    return None


@lru_cache(maxsize=16)
def _history(path: Path, _changed: float) -> list[dict[str, float]]:
    return read_metrics(path, _CHARTED_ROWS)


@lru_cache(maxsize=2)
def _opened(path: Path, _changed: float) -> Run:
    """A page that refreshes itself does not read the weights again."""
    return Run(path)


class Headline(NamedTuple):
    column: str
    title: str


class RunView:
    """A snapshot. Each fact is read when it is first asked for."""

    def __init__(self, workspace: Workspace, path: Path) -> None:
        self.name, self.folder, self.log = workspace.name_of(path), RunFolder(path), path / LOG
        self.status, self.is_locked = read_status(self.folder), is_held(self.folder.lock)
        self.record: RunRecord | None = None
        self.settings: dict[str, Any] = {}
        self.latest: list[dict[str, float]] = []
        self.sweep: Sweep | None = None
        self.damage: str | None = None
        self._workspace, folder = workspace, self.folder
        try:
            for file in (folder.config, folder.record, folder.metrics, folder.evaluation, folder.predictions, self.log):
                require(not file.is_symlink() or workspace.holds(file), f"{file} leads outside {workspace.path}.")
            self.settings = _settings(folder.config, changed_at(folder.config))
            self.record = folder.read_record() if folder.record.exists() else None
            self.latest = _latest(folder.metrics, changed_at(folder.metrics))
            if changed := changed_at(path / SWEEP_FILE):
                self.sweep = read_sweep(path, changed)
                self.settings = flatten(self.shell_config) if self.shell_config else self.settings
        except UserError as error:
            self.damage = str(error)

    @property
    def is_a_run(self) -> bool:
        """Other programs leave a file named .lock too."""
        if self.status or self.sweep or self.folder.record.exists():
            return True
        return self.is_locked and not any(self.folder.path.glob("*/.lock"))

    @property
    def is_from_a_page(self) -> bool:
        """Whether a page has written its config.yaml, and queued a command on that."""
        command = first_command(self.log)
        return self.log.exists() and (command is None or bool(re.match(r"\w+ --config .*config\.yaml", command)))

    @property
    def knows_its_command(self) -> bool:
        """A config.yaml that ltune has not written is the user's, and lacks whatever flags it was run with."""
        if self.sweep:
            is_stored = self.is_from_a_page or self.shell_config
            return bool(is_stored) and self.sweep.grid_in(self._workspace.path) == self.sweep.grid
        return bool(self.record or self.is_from_a_page or (self.status and self.status.arguments))

    @property
    def is_free(self) -> bool:
        """Whether a new run may take its folder, and write a config.yaml there."""
        return is_free(self.folder) and (self.knows_its_command or not os.path.lexists(self.folder.config))

    @cached_property
    def shell_config(self) -> dict[str, Any] | None:
        """That of a sweep from a shell, which has no config.yaml of its own."""
        return self.sweep.config if self.sweep and not self.is_from_a_page else None

    def read_values(self) -> dict[str, Any]:
        return self.shell_config or read_values(self.folder.config)

    @cached_property
    def grid(self) -> Grid | None:
        """If it is a sweep. One that has yet to pass its checks is known by its command."""
        if self.sweep:
            return self.sweep.grid
        with suppress(UserError, ValueError):
            if self.status and self.status.arguments[:1] == ["sweep"]:
                return Grid.of_flags(self.status.arguments)
        return None

    @property
    def inputs(self) -> list[Path]:
        """What it would read again. It has a copy of its first adapter, and needs a teacher only to train."""
        found = []

        def note(key: str, name: str) -> str:
            is_copied = key == "model.adapter.name_or_path" and self.folder.parent.is_dir()
            if "\0" not in name and not (is_copied or (key == "objective.teacher" and self.is_finished)):
                found.append(Path(os.path.realpath(self._workspace.from_here(name))))
            return name

        with_paths(self.settings, note)
        if self.grid and not (self.sweep and self.sweep.round is None):  # a trial that has yet to begin has no config
            grid = self.sweep.grid_in(self._workspace.path) if self.sweep else self.grid
            for key, texts in grid.axes.items():
                for text in texts:
                    with_flag_paths(key, text, note)
        return found

    @cached_property
    def trials(self) -> list["RunView"]:
        """Those that have begun."""
        paths = (trial.folder.path for trial in self.sweep.halving.trials) if self.sweep else ()
        return [RunView(self._workspace, path) for path in paths if path.is_dir() and not path.is_symlink()]

    @cached_property
    def trial_of(self) -> "RunView | None":
        path = self.folder.path
        if path == self._workspace.path or not (path.parent / SWEEP_FILE).exists():
            return None
        parent = RunView(self._workspace, path.parent)
        return parent if parent.sweep and path.name in parent.sweep.outcomes else None

    @property
    def winner(self) -> "RunView | None":
        trial = self.sweep and self.sweep.winner
        return next((each for each in self.trials if trial and each.folder.path == trial.folder.path), None)

    @property
    def is_being_swept(self) -> bool:
        return bool(self.trial_of and self.trial_of.is_busy)

    def state_of(self, trial: str) -> str:
        """By this sweep's marks alone."""
        assert self.sweep
        outcome = self.sweep.outcomes[trial]
        return outcome if outcome != "due" else "waiting" if self.is_busy else "stopped"

    @property
    def objective(self) -> Any:
        return self.settings.get("objective.name", self.settings.get("objective"))

    @property
    def is_retriever(self) -> bool:
        return self.objective == "contrastive"

    @property
    def gives_embeddings(self) -> bool:
        return self.is_retriever or self.objective == "llama2vec"

    @cached_property
    def changed(self) -> float:
        folder = self.folder
        return max(
            map(changed_at, (folder.record, folder.metrics, folder.status, folder.lock, folder.path / SWEEP_FILE))
        )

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
        """Why training was given up. The weights of such a run are not used."""
        return self.record.breakdown if self.record else None

    @property
    def has_blown_up(self) -> bool:
        """Whether resuming with the same settings would fail in the same way."""
        return bool(self.record and (self.record.breakdown or self.record.divergence))

    @property
    def has_ended_early(self) -> bool:
        """Runs of earlier releases kept no reason. One that `ltune merge` made has no steps of its own."""
        if not self.record or self.record.exported_step is None or self.folder.recipe.exists():
            return False
        return bool(self.record.early_end) or max(self.reached, self.record.exported_step) < (self.total or 0)

    @property
    def can_resume(self) -> bool:
        """A trial is its sweep's to resume, until that is over."""
        if self.trial_of and self.trial_of.sweep:
            return self.trial_of.sweep.round is None and bool(self.saved)
        if self.sweep and self.sweep.round is None and "failed" not in self.sweep.outcomes.values():
            return False
        return bool(self.settings) and self.knows_its_command and bool(self.saved or not self.is_finished)

    @property
    def failure(self) -> str | None:
        """Of the last command."""
        if self.is_locked or not (self.status and self.status.error):
            return None
        return in_page_terms(str(self.status.error), self._workspace.path, self.status.command)

    @cached_property
    def state(self) -> str:
        if (status := self.status) and status.is_active:
            if status.state != "running":
                return status.state
            is_starting = status.command in ("fit", "sweep") and status.step is None
            return "starting" if is_starting else _ACTIVITIES.get(status.command, "working")
        if self.damage:
            return "unreadable"
        if self.is_locked:  # by a process that has no status, or not yet
            return "sweeping" if self.sweep else "training" if self.record else "starting"
        return self._state_at_rest()

    def _state_at_rest(self) -> str:
        in_sweep = self.trial_of and self.trial_of.state_of(self.folder.path.name)
        if self.sweep and self.sweep.round is None:
            return "finished" if self.sweep.winner else "failed"
        if self.is_finished:
            return "winner" if in_sweep == "winner" else "ended early" if self.has_ended_early else "finished"
        if in_sweep and in_sweep not in ("winner", "finished"):  # or else it has been trained on since
            return in_sweep
        if self.has_blown_up:
            return "broken" if self.breakdown else "diverged"
        status = self.status
        return "failed" if status and status.state == "failed" and status.command in ("fit", "sweep") else "stopped"

    def output(self, start: int = 0) -> str:
        return "" if self.damage else tail(self.log, start)

    @property
    def is_busy(self) -> bool:
        return self.state in _BUSY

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

    def headline(self, part: str) -> Headline:
        """The score of `train` or `val` that shows how the training goes. A retriever's loss depends on its batch."""
        if self.is_retriever and part == "val":
            name = own if (own := self.settings.get("data.val_score")) not in (None, "auto") else HEADLINE
            return Headline(f"val/{name}", score_named(str(name), with_common_scores({})).title)
        name = REWARD if self.record and REWARD in self.record.scores else "loss"
        return Headline(f"{part}/{name}", name)

    def last(self, column: str) -> float | None:
        found = next((row[column] for row in reversed(self.latest) if column in row), None)
        if found is None and self.latest and self.has_validation:
            return _last(self.folder.metrics, column, changed_at(self.folder.metrics))
        return found

    @property
    def has_validation(self) -> bool:
        return any(self.settings.get(key) for key in ("data.val", "data.val.path", "data.val_size"))

    @property
    def history(self) -> list[dict[str, float]]:
        """An even sample of the metrics."""
        return [] if self.damage else _history(self.folder.metrics, changed_at(self.folder.metrics))


def all_inputs(workspace: Workspace) -> list[Path]:
    return [path for run in workspace.runs() for path in RunView(workspace, run).inputs]


def _place(run: RunView) -> tuple[int, float]:
    if run.status and run.state == "queued":
        return 1, run.status.began
    return 0 if run.is_busy else 2, -run.changed


def all_runs(workspace: Workspace) -> list[RunView]:
    """Those at work, the queue in its order, and then the newest. A sweep stands for its trials."""
    found = (RunView(workspace, path) for path in workspace.runs())
    return sorted((run for run in found if run.is_a_run and not run.trial_of), key=_place)
