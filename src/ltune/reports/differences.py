"""How far one model's scores are from another's on the same rows, with paired intervals. No torch."""

from statistics import fmean
from typing import Any, NamedTuple

from ltune.reports.rows import BOOTSTRAPPED, Predictions, closest_reference, overlap_statistics
from ltune.scores.intervals import Interval, Statistics, loss_interval, paired_interval
from ltune.scores.overlap import CORPUS_SCORES
from ltune.scores.tasks import right_fields

_FEWEST_RESAMPLED = 6
"""Fewer rows all change one way by chance more than one time in twenty, and then so does every resample."""


class Column(NamedTuple):
    """One model's part of an evaluation."""

    scores: dict[str, Any]
    predictions: Predictions
    model: str = "tuned"
    """What its keys in the predictions start with."""

    def by_row(self, name: str) -> list[Any]:
        """None where a row has no such score."""
        if name == "stopped":
            return [row.get(f"{self.model}_stopped") for row in self.predictions]
        return [row[f"{self.model}_scores"].get(name) for row in self.predictions]

    @property
    def right_fields(self) -> list[dict[str, bool]]:
        return [right_fields(row[self.model], closest_reference(row, self.model)) for row in self.predictions]


class Difference(NamedTuple):
    value: float
    interval: Interval | None = None

    def as_json(self) -> dict[str, Any]:
        return {"difference": self.value, "interval": self.interval and list(self.interval)}


def shared_scores(columns: list[Column], order: list[str]) -> list[str]:
    names = dict.fromkeys([*order, *columns[0].scores])
    return [name for name in names if all(isinstance(column.scores.get(name), int | float) for column in columns)]


def _resampled(change: Statistics) -> Interval | None:
    return change.interval() if len(change.rows) >= _FEWEST_RESAMPLED else None


def _in_pairs(first: list[Any], second: list[Any], is_resampled: bool = False) -> Difference | None:
    """Over the rows that both have a score for."""
    pairs = [pair for pair in zip(first, second, strict=True) if None not in pair]
    if not pairs:
        return None
    changes = [b - a for a, b in pairs]
    if is_resampled:
        return Difference(fmean(changes), _resampled(Statistics.of_mean(changes)))
    return Difference(fmean(changes), paired_interval([a for a, _ in pairs], [b for _, b in pairs]))


def difference(name: str, first: Column, second: Column) -> Difference:
    """Second minus first."""
    value = second.scores[name] - first.scores[name]
    if name in CORPUS_SCORES:
        before, after = (overlap_statistics(column.predictions, column.model).get(name) for column in (first, second))
        return Difference(value, _resampled(after.minus(before)) if before and after else None)
    return _in_pairs(first.by_row(name), second.by_row(name), name in BOOTSTRAPPED) or Difference(value)


def loss_difference(name: str, first: Column, second: Column) -> Difference:
    """Of a next-token loss that covers these rows and no others."""
    before, after = (list[Any](row.get(f"{c.model}_loss") for row in c.predictions) for c in (first, second))
    value = second.scores[name] - first.scores[name]
    if None in before or None in after:
        return Difference(value)
    changes = [b - a for a, b in zip(before, after, strict=True)]
    return Difference(value, loss_interval(changes, [row["trained_tokens"] for row in first.predictions]))


def field_differences(first: Column, second: Column) -> dict[str, Difference]:
    """In each field's recall."""
    before, after = first.right_fields, second.right_fields
    names = dict.fromkeys(name for fields in before for name in fields)
    found = {name: _in_pairs([row.get(name) for row in before], [row.get(name) for row in after]) for name in names}
    return {name: change for name, change in found.items() if change}
