"""A comparison of runs as tables of text, for the terminal and the pages."""

import json
from typing import Any

from ltune.data.reading.rows import counted
from ltune.display import Cells
from ltune.reports.excerpts import told_apart
from ltune.reports.results import (
    KnownScores,
    better_end,
    change_cell,
    comparison,
    first_rows,
    percent,
    score_cell,
    score_named,
    shortened,
)
from ltune.types import Score

_SHOWN_ROWS = 10
_NARROW = 40
"""Values up to this many characters stand side by side, and longer ones below each other."""
_RECALL = Score("Recall", "max", True)


def _config_tables(config: dict[str, list[Any]], names: list[str]) -> list[Cells]:
    narrow, wide = [], []
    for key, values in config.items():
        texts = [json.dumps(value, ensure_ascii=False, default=str) for value in values]
        if max(map(len, texts)) <= _NARROW:
            narrow.append([key, *texts])
        else:
            wide.append([["Config", key], *map(list, zip(names, told_apart(texts), strict=True))])
    return [[["Config", *names], *narrow], *wide] if narrow else wide


def _changes(score: Score, found: dict[str, Any]) -> list[str]:
    return [change_cell(score, *pair) for pair in zip(found["differences"][1:], found["intervals"][1:], strict=True)]


def _score_tables(result: dict[str, Any], names: list[str], known: KnownScores) -> list[Cells]:
    scores = result["scores"]
    rows = [["Scores on", result["rows"]], *(["Also shared, with --data", other] for other in result["other_rows"])]
    columns = {name: {key: scores[key]["values"][n] for key in scores} for n, name in enumerate(names)}
    values = comparison(counted(result["examples"], "example"), columns, known)
    if any(seen := result["trained_on"]):
        values.append(["Rows that it was trained on", *("-" if n is None else f"{n:,}" for n in seen)])
    changes = [[f"Against {names[0]}", *names[1:], "Better if"]]
    for key, found in scores.items():
        score = score_named(key, known)
        changes.append([score.title, *_changes(score, found), better_end(score) or "-"])
    return [rows, values, changes]


def _fields_table(fields: dict[str, Any], names: list[str]) -> Cells:
    table = [["Field: recall / precision", *names, *(f"Recall of {name} against {names[0]}" for name in names[1:])]]
    for name, found in sorted(fields.items(), key=lambda item: -max(map(abs, item[1]["differences"][1:]))):
        pairs = zip(found["recall"], found["precision"], strict=True)
        table.append([name, *(" / ".join(map(percent, pair)) for pair in pairs), *_changes(_RECALL, found)])
    return first_rows(table, "--json")


def _groups_table(by: dict[str, Any], names: list[str], known: KnownScores) -> Cells:
    key, score = by["score"], score_named(by["score"], known)
    headings = [*(f"{score.title}, {name}" for name in names), *(f"{name} against {names[0]}" for name in names[1:])]
    table = [[by["column"], "Examples", *headings]]
    for group in by["groups"]:
        values = (score_cell({key: value}, key, known) for value in group["values"])
        table.append([shortened(group["value"]), f"{group['examples']:,}", *values, *_changes(score, group)])
    return first_rows(table, "--json")


def _disagreements_table(rows: list[dict[str, Any]], names: list[str]) -> Cells:
    more = f", the first {_SHOWN_ROWS}" if len(rows) > _SHOWN_ROWS else ""
    table = [["Line", f"{counted(len(rows), 'row')} that only some get right{more}"]]
    for row in rows[:_SHOWN_ROWS]:
        wrong = [(n, text) for n, text, right in zip(names, row["answers"], row["correct"], strict=True) if not right]
        reference, *answers = told_apart([row["reference"], *(text for _, text in wrong)])
        table += [[str(row["line"]), shortened(row["prompt"], 200)], ["  Reference", reference]]
        table += [[f"  Wrong in {name}", text] for (name, _), text in zip(wrong, answers, strict=True)]
    return table


def comparison_tables(result: dict[str, Any], names: list[str], known: KnownScores) -> list[Cells]:
    """`names` are the runs' headings."""
    tables = _config_tables(result["config"], names)
    if result["scores"]:
        tables += _score_tables(result, names, known)
    if result.get("fields"):
        tables.append(_fields_table(result["fields"], names))
    if result.get("by"):
        tables.append(_groups_table(result["by"], names, known))
    if result["disagreements"]:
        tables.append(_disagreements_table(result["disagreements"], names))
    return tables
