"""The pages of a run and of a comparison. Each needs no network and runs no script."""

import json
import math
import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, PackageLoader

from ltune.atomic import write_text
from ltune.display import Cells
from ltune.reports.results import current_preview, evaluation_tables, read_evaluation, validation_table
from ltune.run.loader import Run
from ltune.run.metrics import BASIC_COLUMNS, read_metrics

Points = list[tuple[float, float]]
_LEFT, _TOP, _WIDTH, _HEIGHT = 52, 10, 290, 160
_MAX_POINTS = 400
_SHOWN_ANSWERS = 25
_COLOURS = 6


def _thinned(points: Points) -> Points:
    size = -(-len(points) // _MAX_POINTS)
    groups = (points[at : at + size] for at in range(0, len(points), size))
    return [(group[-1][0], fmean(value for _, value in group)) for group in groups]


def _chart(title: str, series: dict[str, Points]) -> dict[str, Any] | None:
    finite = {name: [point for point in points if math.isfinite(point[1])] for name, points in series.items()}
    lines = {name: _thinned(points) for name, points in finite.items() if points}
    if not lines:
        return None
    steps, values = zip(*(point for points in lines.values() for point in points), strict=True)
    last, lowest, highest = max(steps) or 1, min(0, *values), max(0, *values) if any(values) else 1
    unit = 10.0 ** math.floor(math.log10((highest - lowest) / 4))
    spacing = next(unit * n for n in (1, 2, 5, 10) if 4 * unit * n >= highest - lowest)
    ticks = [n * spacing for n in range(math.floor(lowest / spacing), math.ceil(highest / spacing) + 1)]

    def place(step: float, value: float) -> tuple[float, float]:
        return round(_LEFT + _WIDTH * step / last, 1), round(
            _TOP + _HEIGHT * (ticks[-1] - value) / (ticks[-1] - ticks[0]), 1
        )

    return {
        "title": title,
        "colours": {name: number % _COLOURS + 1 if name else 1 for number, name in enumerate(series)},
        "lines": {name: [place(*point) for point in points] for name, points in lines.items()},
        "y_ticks": [(place(0, value)[1], f"{value:g}") for value in ticks],
        "x_ticks": [(place(step, 0)[0], f"{step:,}") for step in sorted({0, int(last) // 2, int(last)})],
    }


def _answers(run: Run, evaluated: bool) -> list[dict[str, Any]]:
    if evaluated and run.folder.predictions.exists():
        with suppress(ValueError), run.folder.predictions.open(encoding="utf-8", newline="\n") as file:
            spacing = max(sum(1 for _ in file) // _SHOWN_ANSWERS, 1)
            file.seek(0)
            return [json.loads(line) for line in islice(file, 0, spacing * _SHOWN_ANSWERS, spacing)]
    preview = current_preview(run)
    if not {"before", "after"} <= preview.keys():
        return []
    return [
        {
            "prompt": preview["prompt"],
            "reference": preview["expected"],
            "base": preview["before"],
            "tuned": preview["after"],
        }
    ]


def _render(template: str, charts: list[dict[str, Any] | None], tables: list[Cells], **values: Any) -> str:
    pages = Environment(
        loader=PackageLoader("ltune.reports", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    return pages.get_template(template).render(charts=filter(None, charts), tables=filter(None, tables), **values)


def write_comparison(runs: dict[str, Run], tables: list[Cells]) -> Path:
    """Into the first run's folder."""
    metrics = {name: read_metrics(run.folder.metrics) for name, run in runs.items()}
    columns = dict.fromkeys(
        key for rows in metrics.values() for row in rows for key in row if "/" in key or key == "lr"
    )
    charts = [
        _chart(key, {name: [(row["step"], row[key]) for row in rows if key in row] for name, rows in metrics.items()})
        for key in columns
    ]
    path = next(iter(runs.values())).folder.evaluations / "comparison.html"
    write_text(path, _render("layout.html.jinja", charts, tables, title=" against ".join(runs)))
    return path


def write_report(run: Run) -> None:
    rows, evaluation = read_metrics(run.folder.metrics), read_evaluation(run)

    def column(name: str) -> Points:
        return [(row["step"], row[name]) for row in rows if name in row]

    def both(name: str) -> dict[str, Points]:
        before = [(0.0, run.record.baseline[f"val/{name}"])] if f"val/{name}" in run.record.baseline else []
        return {"train": column(f"train/{name}"), "validation": before + column(f"val/{name}"), "": column(name)}

    others = (re.sub("^(train|val)/", "", name) for row in rows for name in row if name not in BASIC_COLUMNS)
    timed = [row for row in rows if row.get("step_seconds")]
    charts = [
        _chart("Loss", both("loss")),
        *(_chart(name, both(name)) for name in dict.fromkeys(others)),
        _chart("Learning rate", {"": column("lr")}),
        _chart("Tokens a second", {"": [(row["step"], row.get("tokens", 0) / row["step_seconds"]) for row in timed]}),
    ]
    tables = [*(evaluation_tables(evaluation) if evaluation else []), validation_table(run)]
    html = _render(
        "page.html.jinja",
        charts,
        tables,
        title=run.folder.path.name,
        run=run,
        minutes=sum(row["step_seconds"] for row in timed) / 60,
        peak=max((row.get("peak_memory_bytes", 0) for row in rows), default=0) / 2**30,
        answers=_answers(run, evaluation is not None),
        config=run.folder.config.read_text(encoding="utf-8"),
    )
    write_text(run.folder.report, html)
