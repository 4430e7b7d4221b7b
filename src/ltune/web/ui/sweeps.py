"""A sweep as `sweep.json` has it: which trials are still in, and which has won."""

import glob
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ltune.config import CheckpointConfig
from ltune.config.files import load_yaml
from ltune.errors import UserError
from ltune.reports.results import with_common_scores
from ltune.run.folder import RunFolder, RunRecord
from ltune.sweep.grid import combinations
from ltune.sweep.halving import Halving
from ltune.sweep.result import edges
from ltune.sweep.state import Given, SweepState
from ltune.sweep.trial import Trial
from ltune.training.monitor import Monitor
from ltune.web.ui.forms.grid import Grid
from ltune.web.ui.workspace import Workspace, with_flag_paths, with_paths


class Sweep(NamedTuple):
    grid: Grid
    halving: Halving
    round: int | None
    """The one that is being trained, from 0. None once all are over."""
    outcomes: dict[str, str]
    """By each trial's name: winner, finished, dropped, diverged, failed, or due while it is still in."""
    config: dict[str, Any] | None
    """What its command gave all trials. Earlier releases did not keep that."""
    origin: Path | None
    """The folder that its command was run in."""

    def grid_in(self, folder: Path) -> Grid:
        """As a command in that folder would have to write it."""
        origin, axes = self.origin, self.grid.axes
        if origin is None or origin == folder:
            return self.grid
        absolute = partial(_absolute, origin)
        return self.grid._replace(axes={key: [with_flag_paths(key, t, absolute) for t in axes[key]] for key in axes})

    @property
    def winner(self) -> Trial | None:
        return next((trial for trial in self.halving.trials if self.outcomes[trial.name] == "winner"), None)

    @property
    def hints(self) -> list[str]:
        return edges(self.halving, self.winner) if self.winner else []


def _record(folder: RunFolder) -> RunRecord | None:
    with suppress(UserError):
        return folder.read_record()
    return None


def _rate(folder: RunFolder, text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return record.chosen.get("optimizer.lr", 0) if text == "auto" and (record := _record(folder)) else 0


def _monitor(trials: list[Trial], mode: str) -> Monitor:
    """A mark's first score is the one that ranks."""
    for trial in trials:
        for name in (next(iter(mark.scores)) for mark in trial.marks.values() if mark.scores):
            known = with_common_scores(record.scores if (record := _record(trial.folder)) else {})
            return Monitor(name, mode) if mode != "auto" else Monitor.of(CheckpointConfig(), name, known)
    return Monitor()


def _absolute(folder: Path, _key: str, name: str) -> str:
    origin = Workspace(folder)
    return str(origin.from_here(name)) if glob.has_magic(name) or origin.has(name) else name


def _config(given: Given) -> dict[str, Any] | None:
    with suppress(yaml.YAMLError, ValueError, AttributeError, UserError):
        values = with_paths(load_yaml(given.config), partial(_absolute, Path(given.folder)))
        return {key: value for key, value in values.items() if key != "output_dir"}
    return None


@lru_cache(maxsize=256)
def read_sweep(path: Path, _changed: float) -> Sweep:
    identity, marks = (state := SweepState(path)).stored
    grid, trials = Grid(dict(identity.get("--over", [])), identity.get("--factor", 2)), []
    for name, settings in combinations(grid.axes).items():
        rate = _rate(folder := RunFolder(path / name), settings.get("optimizer.lr", ""))
        trials.append(Trial(folder, settings, [], 0, rate, False, marks.get(name, {})))
    halving = Halving(trials, grid.factor, _monitor(trials, identity.get("checkpoint.mode", "auto")))
    number, outcomes = halving.open_round, {trial.name: halving.status(trial) for trial in trials}
    if number is not None:
        outcomes |= {trial.name: "due" for trial in halving.entrants(number) if outcomes[trial.name] != "finished"}
    elif best := halving.best:
        outcomes[best.name] = "winner"
    given = state.given
    return Sweep(grid, halving, number, outcomes, given and _config(given), given and Path(given.folder))
