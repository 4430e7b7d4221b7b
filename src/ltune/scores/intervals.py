"""95% intervals of scores, and of the differences between two models' scores on the same rows."""

import math
from statistics import fmean, stdev
from typing import Any

Interval = tuple[float, float]
Z = 1.959964
"""Standard deviations on each side of a 95% interval."""


def wilson_interval(hits: float, total: int) -> Interval:
    """The 95% interval of a proportion. Unlike the normal approximation, it holds near 0 and 1 and for small counts."""
    centre = (hits + Z**2 / 2) / (total + Z**2)
    spread = Z * math.sqrt(hits * (total - hits) / total + Z**2 / 4) / (total + Z**2)
    return (0.0 if hits == 0 else centre - spread), (1.0 if hits == total else centre + spread)


def proportion(name: str, hits: list[bool]) -> dict[str, Any]:
    return {name: fmean(hits), f"{name}_interval": list(wilson_interval(sum(hits), len(hits)))}


def paired_interval(first: list[Any], second: list[Any]) -> Interval | None:
    """The 95% interval of the mean of second minus first, over the same rows.

    For right and wrong it is Bonett and Price's, which holds when few rows differ, and otherwise the normal one.
    """
    changes = [b - a for a, b in zip(first, second, strict=True)]
    if {*first, *second} <= {0, 1}:
        size = len(changes) + 2
        gained, lost = (changes.count(1) + 1) / size, (changes.count(-1) + 1) / size
        spread = Z * math.sqrt((gained + lost - (gained - lost) ** 2) / size)
        return max(gained - lost - spread, -1), min(gained - lost + spread, 1)
    if len(changes) < 2:
        return None
    spread = Z * stdev(changes) / math.sqrt(len(changes))
    return fmean(changes) - spread, fmean(changes) + spread
