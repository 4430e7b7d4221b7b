"""The validation score that says which of two steps, or of two trials, is the better."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from ltune.config import CheckpointConfig
from ltune.errors import require
from ltune.reports.results import KnownScores, score_named

LOSS = "val/loss"

Rank = tuple[float, float]


class Monitor(NamedTuple):
    name: str = LOSS
    mode: str = "min"

    @classmethod
    def of(
        cls, options: CheckpointConfig, task_score: str | None, known: KnownScores, headline: str = "loss"
    ) -> "Monitor":
        """`task_score` is the name under which `data.val_score` is logged."""
        name = (task_score or f"val/{headline}") if options.monitor == "auto" else options.monitor
        if options.mode != "auto":
            return cls(name, options.mode)
        best = score_named(name.removeprefix("val/"), known).best or ("max" if name == task_score else None)
        require(
            best,
            f"checkpoint.monitor: ltune cannot tell whether more {name} is better. Set checkpoint.mode to max or min.",
        )
        return cls(name, str(best))

    def rank(self, scores: Mapping[str, float]) -> Rank:
        """The lower, the better. Fractions of a few rows are often equal, and then the loss decides."""
        require(
            self.name in scores,
            f"checkpoint.monitor is {self.name}, but validation logs "
            f"{', '.join(name for name in scores if name.startswith('val/'))}.",
        )
        score, loss = scores[self.name] * (1 if self.mode == "min" else -1), scores[LOSS]
        return (score, loss) if math.isfinite(score + loss) else (math.inf, math.inf)
