"""Runs side by side: the config keys that differ, and their scores on the same rows against the first run's."""

import json
import logging
import math
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ltune.config.files import read_yaml
from ltune.config.schema import flatten
from ltune.data.reading.rows import counted
from ltune.display import Cells
from ltune.errors import require
from ltune.reports.results import SCORE_NAMES, SHARES, Z, comparison, shortened
from ltune.run.evaluations import Evaluation, evaluations_of
from ltune.run.loader import Run

log = logging.getLogger(__name__)

_SHOWN_ROWS = 10
_BY_THE_TOKEN = {"loss", "perplexity", "token_accuracy"}


def paired_interval(first: list[Any], second: list[Any]) -> tuple[float, float] | None:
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


def _differing_keys(runs: list[Run]) -> dict[str, list[Any]]:
    configs = [flatten(read_yaml(run.folder.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output_dir")
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def _marks(row: dict[str, Any]) -> dict[str, Any]:
    """The first says whether the answer is right. The first release stored none."""
    return row.get("tuned_scores") or {"exact_match": row["tuned"] == row["reference"]}


def _loss_interval(first: Evaluation, second: Evaluation) -> tuple[float, float] | None:
    """The loss is a mean over tokens, so a row counts by its length. That takes the loss of every row."""
    pairs = list(zip(first.predictions, second.predictions, strict=True))
    has_all = all("tuned_loss" in row for pair in pairs for row in pair) and len(pairs) == first.results["examples"] > 1
    if not has_all:
        return None
    change = second.results["tuned"]["loss"] - first.results["tuned"]["loss"]
    residuals = [(b["tuned_loss"] - a["tuned_loss"] - change) * a["trained_tokens"] for a, b in pairs]
    spread = Z * stdev(residuals) / math.sqrt(len(pairs)) / fmean(row["trained_tokens"] for row in first.predictions)
    return change - spread, change + spread


def _score(name: str, evaluations: list[Evaluation], is_next_token: bool) -> dict[str, Any]:
    values = [evaluation.results["tuned"][name] for evaluation in evaluations]
    first, *others = ([marks[name] for marks in map(_marks, e.predictions) if name in marks] for e in evaluations)
    intervals = [paired_interval(first, other) if len(other) == len(first) > 0 else None for other in others]
    if name == "loss" and is_next_token:
        intervals = [_loss_interval(evaluations[0], other) for other in evaluations[1:]]
    differences = [value - values[0] for value in values[1:]]
    return {"values": values, "differences": [None, *differences], "intervals": [None, *intervals]}


def _shared_scores(evaluations: list[Evaluation]) -> list[str]:
    tuned = [evaluation.results["tuned"] for evaluation in evaluations]
    return [name for name in SCORE_NAMES | tuned[0] if all(isinstance(s.get(name), int | float) for s in tuned)]


def _scores(runs: list[Run], evaluations: list[Evaluation]) -> dict[str, Any]:
    names = _shared_scores(evaluations)
    settings = [
        (run.record.tokenizer, run.written.objective, run.written.data.train_on, run.written.data.cutoff_len)
        for run in runs
    ]
    if any(setting != settings[0] for setting in settings):
        log.warning("These runs differ in tokenizer, objective, train_on or cutoff_len, so their losses are left out.")
        names = [name for name in names if name not in _BY_THE_TOKEN]
    if len({evaluation.results.get("max_new_tokens") for evaluation in evaluations}) > 1:
        log.warning("These runs were evaluated with different --max_new_tokens.")
    is_next_token = runs[0].written.objective_part.name == "next_token"
    return {name: _score(name, evaluations, is_next_token) for name in names}


def _disagreements(evaluations: list[Evaluation]) -> list[dict[str, Any]]:
    found = []
    for rows in zip(*(evaluation.predictions for evaluation in evaluations), strict=True):
        marks = list(map(_marks, rows))
        verdict = next(name for name in marks[0] if all(name in others for others in marks))
        if len(set(correct := [others[verdict] for others in marks])) > 1:
            question = {key: rows[0][key] for key in ("source", "line", "prompt", "reference")}
            found.append(question | {"answers": [row["tuned"] for row in rows], "correct": correct})
    return found


def compare(runs: list[Run]) -> dict[str, Any]:
    """Each list in the result has an entry for each run. Scores are of the latest rows that all were scored on."""
    paths = [str(run.folder.path) for run in runs]
    require(len(set(paths)) == len(paths) > 1, "Give two or more different run folders.")
    result: dict[str, Any] = {"runs": paths, "config": _differing_keys(runs), "scores": {}, "disagreements": []}
    kept = list(map(evaluations_of, runs))
    if rows := next((rows for rows in kept[0] if all(rows in others for others in kept)), None):
        evaluations = [others[rows] for others in kept]
        result |= {key: evaluations[0].results[key] for key in ("data", "examples")}
        for path, evaluation in zip(paths, evaluations, strict=True):
            if seen := evaluation.results.get("trained_on"):
                log.warning(f"{path} was trained on {seen:,} of these rows, which flatters its scores.")
        return result | {"scores": _scores(runs, evaluations), "disagreements": _disagreements(evaluations)}
    unscored = [path for path, others in zip(paths, kept, strict=True) if not others]
    cause = f"{unscored[0]} has not been evaluated" if unscored else "These runs were scored on different rows"
    log.warning(f"{cause}, so no scores are compared. Run `ltune evaluate RUN --data FILE` on each, with one file.")
    return result


def cost_of_export(evaluation: Evaluation, is_next_token: bool) -> dict[str, Any]:
    """Its export against its tuned model, as if that were a second run."""

    def as_tuned(values: dict[str, Any]) -> dict[str, Any]:
        return values | {key.replace("export", "tuned"): values[key] for key in values if key.startswith("export")}

    pair = [evaluation, Evaluation(as_tuned(evaluation.results), list(map(as_tuned, evaluation.predictions)))]
    scores = {name: _score(name, pair, is_next_token) for name in _shared_scores(pair)}
    return {
        "changed_answers": sum(row["export"] != row["tuned"] for row in evaluation.predictions),
        "differences": {name: score["differences"][1] for name, score in scores.items()},
        "intervals": {name: score["intervals"][1] for name, score in scores.items()},
    }


def _change(name: str, difference: float, interval: tuple[float, float] | None) -> str:
    form = "+.1%" if name in SHARES else "+.4f"
    if not interval:
        return f"{difference:{form}}"
    verdict = ", may be noise" * (interval[0] <= 0 <= interval[1])
    return f"{difference:{form}} ({interval[0]:{form}} to {interval[1]:{form}}){verdict}"


def cost_table(results: dict[str, Any]) -> Cells:
    cost, answered = results["exported"], results["answered"]
    changes = [[SCORE_NAMES.get(k, k), _change(k, v, cost["intervals"][k])] for k, v in cost["differences"].items()]
    answers = [["Answers that changed", f"{cost['changed_answers']:,} of {answered:,}"]] * bool(answered)
    return [["Against the tuned model", Path(cost["path"]).name], *changes, *answers]


def comparison_tables(result: dict[str, Any], names: list[str]) -> list[Cells]:
    """`names` are the runs' headings."""
    scores, tables = result["scores"], []
    if config := result["config"]:
        cells = [
            [key, *(shortened(json.dumps(v, ensure_ascii=False, default=str)) for v in config[key])] for key in config
        ]
        tables.append([["Config", *names], *cells])
    if scores:
        columns = {name: {key: scores[key]["values"][n] for key in scores} for n, name in enumerate(names)}
        tables.append(comparison(counted(result["examples"], "example"), columns))
        changes = [
            [
                SCORE_NAMES.get(key, key),
                *(_change(key, *pair) for pair in zip(score["differences"][1:], score["intervals"][1:], strict=True)),
            ]
            for key, score in scores.items()
        ]
        tables.append([[f"Against {names[0]}", *names[1:]], *changes])
    if rows := result["disagreements"]:
        title = f"{counted(len(rows), 'row')} that only some get right" + f", the first {_SHOWN_ROWS}" * (
            len(rows) > _SHOWN_ROWS
        )
        cells = [
            [
                shortened(row["prompt"]),
                shortened(row["reference"]),
                *("right" if ok else shortened(text) for text, ok in zip(row["answers"], row["correct"], strict=True)),
            ]
            for row in rows[:_SHOWN_ROWS]
        ]
        tables.append([[title, "Reference", *names], *cells])
    return tables
