"""Successive halving. All its choices follow from the marks, so a sweep resumes by going through its rounds again."""

import logging
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ltune.data.reading.rows import counted
from ltune.sweep.trial import Fault, Mark, Segment, Trial
from ltune.training.monitor import Monitor, Rank

log = logging.getLogger(__name__)

Runner = Callable[[list[Segment]], Iterator[tuple[Segment, Fault | None]]]
"""Trains the segments, and yields each one as it ends."""


class Round(NamedTuple):
    trials: int
    fraction: float
    """How far each gets, as a fraction of its own steps."""


def plan_rounds(trials: int, factor: int) -> list[Round]:
    """Two trials at least reach the end, so the winner has beaten its nearest rival on their final weights."""
    sizes = [trials]
    while factor > 1 and sizes[-1] > 2:
        sizes.append(max(math.ceil(sizes[-1] / factor), 2))
    return [Round(size, factor ** (number + 1 - len(sizes))) for number, size in enumerate(sizes)]


class Halving:
    def __init__(self, trials: list[Trial], factor: int, monitor: Monitor) -> None:
        self.trials, self.rounds, self.monitor = trials, plan_rounds(len(trials), factor), monitor

    def run(self, runner: Runner, on_mark: Callable[[], None]) -> None:
        """The place of a trial that diverges or fails goes to the best of those that were dropped."""
        for number, (_, fraction) in enumerate(self.rounds):
            goal = "the end" if fraction == 1 else f"1/{round(1 / fraction)} of the steps"
            log.info(
                f"Round {number + 1} of {len(self.rounds)}: {counted(len(self.entrants(number)), 'trial')} to {goal}"
            )
            while due := self._due(number):
                for trial, mark in self._marks(due, fraction, runner):
                    trial.marks[number] = mark
                    on_mark()
                    log.info(f"  {trial.name}: {self._told(mark)}")

    def _standing(self, number: int) -> list[Trial]:
        """The trials that a round may take, the best first. The rounds before it are over."""
        standing = self.trials
        if number:
            before, size = self._standing(number - 1), self.rounds[number - 1].trials
            standing = sorted(before[:size], key=lambda trial: self._rank(trial.marks[number - 1])) + before[size:]
        return [trial for trial in standing if not trial.marks.get(number, Mark()).fault]

    def entrants(self, number: int) -> list[Trial]:
        return self._standing(number)[: self.rounds[number].trials]

    def _due(self, number: int) -> list[Trial]:
        return [trial for trial in self.entrants(number) if number not in trial.marks]

    @property
    def open_round(self) -> int | None:
        """The first that is not over."""
        return next((number for number in range(len(self.rounds)) if self._due(number)), None)

    def _marks(self, trials: list[Trial], fraction: float, runner: Runner) -> Iterator[tuple[Trial, Mark]]:
        """A trial that is there already, by an early end or since the run is short, needs no training."""
        segments = []
        for trial in trials:
            segment = Segment(trial, math.ceil(fraction * trial.steps))
            if trial.exported_step or (segment.until < trial.steps and trial.latest.step == segment.until):
                yield trial, trial.read_mark(self.monitor, segment.until)
            else:
                segments.append(segment)
        for segment, fault in runner(segments):
            yield segment.trial, Mark(fault=fault) if fault else segment.trial.read_mark(self.monitor, segment.until)

    def _rank(self, mark: Mark) -> Rank:
        assert mark.scores
        return self.monitor.rank(mark.scores)

    def _told(self, mark: Mark) -> str:
        if mark.fault:
            return mark.fault.message.partition("\n")[0]
        assert mark.scores
        return f"{self.monitor.name} {mark.scores[self.monitor.name]:.4f} at step {mark.step:,}"

    def status(self, trial: Trial) -> str:
        if fault := trial.latest.fault:
            return "diverged" if fault.diverged else "failed"
        return "finished" if len(self.rounds) - 1 in trial.marks else "dropped"

    @property
    def best(self) -> Trial | None:
        finished = [trial for trial in self.trials if self.status(trial) == "finished"]
        return min(finished, key=lambda trial: self._rank(trial.latest), default=None)
