"""95% intervals of scores, and of the differences between two models' scores on the same rows."""

import math
from collections.abc import Callable, Sequence
from statistics import NormalDist, fmean, stdev
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Interval = tuple[float, float]
Z = 1.959964
"""Standard deviations on each side of a 95% interval."""
_RESAMPLES = 1000


def _student(count: int) -> float:
    """What stands for Z when the deviation is itself estimated, from so many rows."""
    return Z + (Z**3 + Z) / (4 * (count - 1)) + (5 * Z**5 + 16 * Z**3 + 3 * Z) / (96 * (count - 1) ** 2)


def wilson_interval(hits: float, total: int) -> Interval:
    """The 95% interval of a proportion. Unlike the normal approximation, it holds near 0 and 1 and for small counts."""
    centre = (hits + Z**2 / 2) / (total + Z**2)
    spread = Z * math.sqrt(hits * (total - hits) / total + Z**2 / 4) / (total + Z**2)
    return (0.0 if hits == 0 else centre - spread), (1.0 if hits == total else centre + spread)


def proportion(name: str, hits: list[bool]) -> dict[str, Any]:
    return {name: fmean(hits), f"{name}_interval": list(wilson_interval(sum(hits), len(hits)))}


def paired_interval(first: list[Any], second: list[Any]) -> Interval | None:
    """The 95% interval of the mean of second minus first, over the same rows.

    For right and wrong it is Bonett and Price's, which holds when few rows differ, and otherwise Student's.
    """
    changes = [b - a for a, b in zip(first, second, strict=True)]
    if {*first, *second} <= {0, 1}:
        size = len(changes) + 2
        gained, lost = (changes.count(1) + 1) / size, (changes.count(-1) + 1) / size
        spread = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
        return max(gained - lost - spread, -1), min(gained - lost + spread, 1)
    if len(changes) < 2:
        return None
    spread = _student(len(changes)) * stdev(changes) / math.sqrt(len(changes))
    return fmean(changes) - spread, fmean(changes) + spread


def loss_interval(changes: Sequence[float], tokens: Sequence[int]) -> Interval | None:
    """Of the change in a loss, from each row's own. The loss is a mean over tokens, so a row counts by its length."""
    if len(changes) < 2:
        return None
    change = fmean(changes, tokens)
    residuals = [(own - change) * count for own, count in zip(changes, tokens, strict=True)]
    spread = _student(len(changes)) * stdev(residuals) / math.sqrt(len(changes)) / fmean(tokens)
    return change - spread, change + spread


class Statistics(NamedTuple):
    """A score of a whole set, as counts that add up over its rows."""

    rows: NDArray[np.float64]
    score: Callable[[NDArray[np.float64]], float]
    """From the sum of any choice of the rows."""

    @classmethod
    def of_mean(cls, values: Sequence[float]) -> "Statistics":
        return cls(np.array([[value, 1.0] for value in values]), lambda totals: float(totals[0] / totals[1]))

    def minus(self, other: "Statistics") -> "Statistics":
        """On the same rows, so that a resample takes the same ones for both."""
        width = self.rows.shape[1]
        return Statistics(np.hstack([self.rows, other.rows]), lambda t: self.score(t[:width]) - other.score(t[width:]))

    @property
    def value(self) -> float:
        return self.score(self.rows.sum(0))

    def interval(self) -> Interval | None:
        """By a seeded percentile bootstrap, widened as Student's t is, since it is too narrow for few rows."""
        count, random = len(self.rows), np.random.default_rng(0)
        if count < 2:
            return None
        draws = (np.bincount(random.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
        scores = [self.score(times @ self.rows) for times in draws]
        tail = NormalDist().cdf(-_student(count) * math.sqrt(count / (count - 1)))
        low, high = np.quantile(scores, [tail, 1 - tail]).tolist()
        return low, high

    def as_scores(self, name: str) -> dict[str, Any]:
        interval = self.interval()
        return {name: self.value} | ({f"{name}_interval": list(interval)} if interval else {})
