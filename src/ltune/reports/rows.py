"""Scores that follow from the rows of `predictions.jsonl`: their means, also for each value of a column. No torch."""

from collections import defaultdict
from contextlib import suppress
from statistics import fmean
from typing import Any

from ltune.data.reading.rows import BadRow
from ltune.data.shapes.records import as_json, parsed
from ltune.data.shapes.selectors import MISSING, cell
from ltune.errors import did_you_mean, require
from ltune.scores.intervals import Statistics, proportion
from ltune.scores.overlap import corpus_statistics
from ltune.scores.retrieval import MEANS
from ltune.scores.tasks import JsonTask

Predictions = list[dict[str, Any]]
BOOTSTRAPPED = ("rouge_l", "judge_grade", "judge_prefers_tuned", *MEANS)
"""The means that are neither of right and wrong, nor the user's own."""


def references_of(row: dict[str, Any]) -> list[str]:
    return row.get("references") or [row["reference"]]


def closest_reference(row: dict[str, Any], model: str) -> str:
    return row.get(f"{model}_reference", row["reference"])


def overlap_statistics(predictions: Predictions, model: str) -> dict[str, Statistics]:
    references = tuple(tuple(references_of(row)) for row in predictions)
    return corpus_statistics(tuple(row[model] for row in predictions), references)


def field_scores(predictions: Predictions, model: str) -> dict[str, Any]:
    references = [closest_reference(row, model) for row in predictions]
    return JsonTask().details([row[model] for row in predictions], references).get("fields", {})


def mean_scores(predictions: Predictions, model: str, bootstrap: bool = True) -> dict[str, Any]:
    """Each over the rows that have it. Where some have none, `scored_rows` counts the others."""
    columns = defaultdict(list)
    for prediction in predictions:
        for name, value in prediction[f"{model}_scores"].items():
            columns[name].append(value)
    means: dict[str, Any] = {}
    for name, values in columns.items():
        if isinstance(values[0], bool):
            means |= proportion(name, values)
        else:
            is_resampled = bootstrap and name in BOOTSTRAPPED
            means |= Statistics.of_mean(values).as_scores(name) if is_resampled else {name: fmean(values)}
    partial = {name: len(values) for name, values in columns.items() if len(values) < len(predictions)}
    return means | ({"scored_rows": partial} if partial else {})


def _opened(row: dict[str, Any]) -> dict[str, Any]:
    """With the objects that its cells hold as JSON text, as a CSV's do."""
    opened = dict(row)
    for name, value in row.items():
        if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
            with suppress(BadRow):
                opened[name] = parsed(value, name)
    return opened


def _value(row: dict[str, Any], path: str) -> Any:
    return cell(_opened(row), path) if (value := cell(row, path)) is MISSING else value


def _paths(row: dict[str, Any], prefix: str = "") -> list[str]:
    inner = {name: value for name, value in row.items() if isinstance(value, dict)}
    return [prefix + name for name in row] + [path for n in inner for path in _paths(inner[n], f"{prefix}{n}.")]


def check_column(predictions: Predictions, path: str) -> None:
    rows = [prediction.get("row", {}) for prediction in predictions]
    if all(_value(row, path) is MISSING for row in rows):
        paths = list(dict.fromkeys(path for row in rows[:100] for path in _paths(_opened(row))))
        require(paths, "--by: these answers were stored without their rows. Run `ltune evaluate` again.")
        hint = f"{did_you_mean(path, paths)} They have: {', '.join(paths[:30])}."
        require(False, f"--by: the rows have no column {path}.{hint}")


def groups_of(predictions: Predictions, path: str) -> dict[str, list[int]]:
    """The rows' indices for each value of a column, or of a path into one. The commonest is first."""
    groups = defaultdict(list)
    for number, prediction in enumerate(predictions):
        value = _value(prediction.get("row", {}), path)
        groups[value if isinstance(value, str) else as_json(None if value is MISSING else value, path)].append(number)
    return dict(sorted(groups.items(), key=lambda item: -len(item[1])))


def grouped_scores(
    predictions: Predictions, path: str, models: list[str], bootstrap: bool = False
) -> list[dict[str, Any]]:
    groups = {value: [predictions[n] for n in numbers] for value, numbers in groups_of(predictions, path).items()}
    return [
        {"value": value, "examples": len(rows)} | {model: mean_scores(rows, model, bootstrap) for model in models}
        for value, rows in groups.items()
    ]
