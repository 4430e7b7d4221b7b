"""The pages of a run and of a comparison. Each needs no network and runs no script."""

import heapq
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader

from ltune.atomic import write_text
from ltune.display import Cells
from ltune.reports.charts import Chart, comparison_charts, run_charts
from ltune.reports.results import (
    closing_table,
    current_preview,
    evaluation_tables,
    headings,
    known_scores,
    validation_table,
)
from ltune.reports.rollouts import watched
from ltune.run.evaluations import latest_evaluation, read_training_rows
from ltune.run.metrics import read_metrics
from ltune.run.run import Run

_SHOWN_ANSWERS = 25


def _worst(predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The wrong answers, from the highest loss down, or a retriever's from the lowest rank up."""
    wrong = (row for row in predictions if row.get("tuned_correct") is False)
    return heapq.nlargest(_SHOWN_ANSWERS, wrong, key=lambda r: r.get("tuned_loss", -r["tuned_scores"].get("mrr", 0)))


def _answers(run: Run, predictions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if predictions:
        return predictions[:: max(len(predictions) // _SHOWN_ANSWERS, 1)][:_SHOWN_ANSWERS]
    preview = current_preview(run)
    if not {"before", "after"} <= preview.keys():
        return []
    columns = {"prompt": "prompt", "reference": "expected", "base": "before", "tuned": "after"}
    return [{column: preview[key] for column, key in columns.items()}]


def _render(template: str, charts: list[Chart], tables: list[Cells], **values: Any) -> str:
    loader = PackageLoader("ltune.reports", ".")
    pages = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return pages.get_template(template).render(charts=charts, tables=filter(None, tables), **values)


def write_comparison(runs: dict[str, Run], tables: list[Cells]) -> Path:
    """Into the first run's folder."""
    metrics = {name: read_metrics(run.folder.metrics) for name, run in runs.items()}
    path = next(iter(runs.values())).folder.evaluations / "comparison.html"
    write_text(path, _render("layout.html.jinja", comparison_charts(metrics), tables, title=" against ".join(runs)))
    return path


def write_report(run: Run) -> None:
    rows, evaluation = read_metrics(run.folder.metrics), latest_evaluation(run)
    predictions = evaluation.predictions if evaluation else []
    scores = evaluation_tables(evaluation.results, known_scores(run)) if evaluation else [closing_table(run)]
    html = _render(
        "page.html.jinja",
        run_charts(rows, run.record.baseline),
        [*scores, validation_table(run)],
        models=headings(evaluation.results) if evaluation else {"base": "base", "tuned": "tuned"},
        title=run.folder.path.name,
        run=run,
        minutes=sum(row.get("step_seconds", 0) for row in rows) / 60,
        peak=max((row.get("peak_memory_bytes", 0) for row in rows), default=0) / 2**30,
        answers=_answers(run, predictions),
        watched=watched(run.folder),
        worst=_worst(predictions),
        training=read_training_rows(run) if run.folder.evaluations.is_dir() else None,
        shown=_SHOWN_ANSWERS,
        config=run.folder.config.read_text(encoding="utf-8"),
    )
    write_text(run.folder.report, html)
