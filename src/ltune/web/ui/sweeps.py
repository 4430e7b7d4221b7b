"""A sweep as `sweep.json` has it: which trials are still in, and which has won."""

from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from ltune.config import CheckpointConfig
from ltune.errors import UserError
from ltune.reports.results import with_common_scores
from ltune.run.folder import RunFolder, RunRecord
from ltune.sweep.grid import combinations
from ltune.sweep.halving import Halving
from ltune.sweep.result import edges
from ltune.sweep.state import SweepState
from ltune.sweep.trial import Trial
from ltune.training.monitor import Monitor
from ltune.web.ui.forms.grid import Grid


class Sweep(NamedTuple):
    grid: Grid
    halving: Halving
    round: int | None
    """The one that is being trained, from 0. None once all are over."""
    outcomes: dict[str, str]
    """By each trial's name: winner, finished, dropped, diverged, failed, or due while it is still in."""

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


@lru_cache(maxsize=256)
def read_sweep(path: Path, _changed: float) -> Sweep:
    identity, marks = SweepState(path).stored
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
    return Sweep(grid, halving, number, outcomes)
