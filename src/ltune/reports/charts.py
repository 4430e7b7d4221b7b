"""Line charts of a run's metrics, laid out for the `figure` macro of charts.html.jinja. No torch."""

import math
import re
from collections.abc import Callable
from statistics import fmean
from typing import NamedTuple

from ltune.run.metrics import BASIC_COLUMNS, REWARD

Points = list[tuple[float, float]]
MetricRows = list[dict[str, float]]
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 10, 290, 160
_MAX_POINTS = 400
_COLOURS = 6
_LOG_RATIO = 30


class Chart(NamedTuple):
    """In the drawing's coordinates."""

    title: str
    colours: dict[str, int]
    lines: dict[str, Points]
    y_ticks: list[tuple[float, str]]
    x_ticks: list[tuple[float, str]]


def _thinned(points: Points) -> Points:
    size = math.ceil(len(points) / _MAX_POINTS)
    groups = (points[at : at + size] for at in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _even_ticks(lowest: float, highest: float) -> list[float]:
    lowest, highest = min(0, lowest), max(0, highest) if lowest or highest else 1
    unit = 10.0 ** math.floor(math.log10((highest - lowest) / 4))
    spacing = next(unit * n for n in (1, 2, 5, 10) if 4 * unit * n >= highest - lowest)
    return [n * spacing for n in range(math.floor(lowest / spacing), math.ceil(highest / spacing) + 1)]


def _powers_of_ten(lowest: float, highest: float) -> list[float]:
    first, last = math.floor(math.log10(lowest)), math.ceil(math.log10(highest))
    stride = math.ceil((last - first) / 5)
    return [10.0**power for power in reversed(range(last, first - stride, -stride))]


def chart(title: str, series: dict[str, Points]) -> Chart | None:
    """None if there is nothing to draw. A series whose name is empty gets no legend."""
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items()}
    lines = {name: _thinned(points) for name, points in finite.items() if points}
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last, lowest, highest = max(steps) or 1, min(values), max(values)
    # A loss that falls this far would lie flat on the axis for most of its run.
    is_log = title.lower().endswith("loss") and 0 < _LOG_RATIO * lowest < highest
    ticks = (_powers_of_ten if is_log else _even_ticks)(lowest, highest)
    scaled: Callable[[float], float] = math.log if is_log else float

    def place(step: float, value: float) -> tuple[float, float]:
        height = (scaled(ticks[-1]) - scaled(value)) / (scaled(ticks[-1]) - scaled(ticks[0]))
        return round(_LEFT + _WIDTH * step / last, 1), round(_TOP + _HEIGHT * height, 1)

    return Chart(
        f"{title}, log scale" if is_log else title,
        colours={name: number % _COLOURS + 1 if name else 1 for number, name in enumerate(series)},
        lines={name: [place(*point) for point in points] for name, points in lines.items()},
        y_ticks=[(place(0, value)[1], f"{value:g}") for value in ticks],
        x_ticks=[(place(step, lowest)[0], f"{step:,}") for step in sorted({0, int(last) // 2, int(last)})],
    )


def _column(rows: MetricRows, name: str) -> Points:
    return [(row["step"], row[name]) for row in rows if name in row]


def _names(rows: MetricRows) -> list[str]:
    return list(dict.fromkeys(name for names in dict.fromkeys(map(tuple, rows)) for name in names))


def run_charts(rows: MetricRows, baseline: dict[str, float]) -> list[Chart]:
    """`baseline` has the validation scores before the first update."""

    def both(name: str) -> dict[str, Points]:
        before = [(0.0, baseline[f"val/{name}"])] if f"val/{name}" in baseline else []
        validation = before + _column(rows, f"val/{name}")
        return {"train": _column(rows, f"train/{name}"), "validation": validation, "": _column(rows, name)}

    others = (re.sub("^(train|val)/", "", name) for name in _names(rows) if name not in BASIC_COLUMNS)
    speeds = [(row["step"], row.get("tokens", 0) / row["step_seconds"]) for row in rows if row.get("step_seconds")]
    has_reward = f"train/{REWARD}" in _names(rows)
    charts = [
        chart("Reward", both(REWARD)) if has_reward else chart("Loss", both("loss")),
        *(chart(name, both(name)) for name in dict.fromkeys(others) if not (has_reward and name == REWARD)),
        chart("Loss, which stays near 0", {"": _column(rows, "train/loss")}) if has_reward else None,
        chart("Learning rate", {"": _column(rows, "lr")}),
        chart("Tokens a second", {"": speeds}),
    ]
    return list(filter(None, charts))


def comparison_charts(runs: dict[str, MetricRows]) -> list[Chart]:
    """A chart for each score, with a line for each run."""
    keys = dict.fromkeys(key for rows in runs.values() for key in _names(rows) if "/" in key or key == "lr")
    ordered = sorted(keys, key=lambda key: not key.endswith(f"/{REWARD}"))
    return list(filter(None, (chart(k, {name: _column(rows, k) for name, rows in runs.items()}) for k in ordered)))
