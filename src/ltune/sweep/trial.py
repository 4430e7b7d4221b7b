"""A trial: an ordinary run, trained a segment at a time, with a mark at the end of each segment."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from ltune.run.folder import RunFolder
from ltune.run.metrics import read_metrics
from ltune.sweep.grid import Settings
from ltune.training.monitor import LOSS, Monitor


class Fault(NamedTuple):
    message: str
    diverged: bool = False
    """It would happen again. Other faults, such as a full disk, may be gone on another day."""


class Mark(NamedTuple):
    step: int | None = None
    scores: dict[str, float] | None = None
    """The monitored one, and the loss."""
    fault: Fault | None = None


@dataclass
class Trial:
    folder: RunFolder
    settings: Settings
    arguments: list[str]
    """Those of its `ltune fit`."""
    steps: int
    learning_rate: float
    """Its `optimizer.lr`, as a number."""
    exports_best: bool
    marks: dict[int, Mark] = field(default_factory=dict)
    """By round, from 0."""

    @property
    def name(self) -> str:
        return self.folder.path.name

    @property
    def latest(self) -> Mark:
        return self.marks[max(self.marks)] if self.marks else Mark()

    @property
    def exported_step(self) -> int | None:
        """None until it has finished, which early stopping may bring about in any round."""
        return self.folder.read_record().exported_step if self.folder.record.exists() else None

    def read_mark(self, monitor: Monitor, step: int) -> Mark:
        """The scores of the weights that it has exported, or would export if it ended at `step`."""
        exported = self.exported_step
        rows = [row for row in read_metrics(self.folder.metrics) if {monitor.name, LOSS} <= row.keys()]
        first = exported or (1 if self.exports_best else step)
        rows = [row for row in rows if first <= row["step"] <= (exported or step)]
        if not rows:
            return Mark(fault=Fault(f"{self.folder.metrics} has no {monitor.name} for step {exported or step}."))
        row = min(rows, key=monitor.rank)
        scores = {name: row[name] for name in (monitor.name, LOSS)}
        for name, value in scores.items():
            if not math.isfinite(value):
                return Mark(fault=Fault(f"The {name} of step {row['step']:.0f} is {value}.", diverged=True))
        return Mark(int(row["step"]), scores)


class Segment(NamedTuple):
    trial: Trial
    until: int
    """The step after which it pauses."""
