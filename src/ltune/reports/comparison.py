"""Runs side by side: the config keys that differ, and their scores on the same rows against the first run's."""

import json
import logging
import math
from functools import partial
from os.path import commonprefix
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from ltune.config.schema import flatten
from ltune.data.reading.rows import counted
from ltune.display import Cells
from ltune.errors import require
from ltune.reports.pairing import on_the_same_rows
from ltune.reports.results import KnownScores, comparison, known_scores, score_named, shortened
from ltune.run.config_file import read_values
from ltune.run.evaluations import Evaluation, evaluations_of
from ltune.run.run import Run
from ltune.scores.intervals import Z, paired_interval
from ltune.types import Score

log = logging.getLogger(__name__)

_SHOWN_ROWS = 10
_LEAD = 12
"""Characters that are shown before the first that tells two values apart."""
_BY_THE_TOKEN = {"loss", "next_token", "perplexity", "token_accuracy"}


def _differing_keys(runs: list[Run]) -> dict[str, list[Any]]:
    configs = [flatten(read_values(run.folder.config)) for run in runs]
    keys = dict.fromkeys(key for config in configs for key in config if key != "output_dir")
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def _loss_interval(name: str, first: Evaluation, second: Evaluation) -> tuple[float, float] | None:
    """The loss is a mean over tokens, so a row counts by its length. That takes the loss of every row."""
    pairs = list(zip(first.predictions, second.predictions, strict=True))
    has_all = all("tuned_loss" in row for pair in pairs for row in pair) and len(pairs) == first.results["examples"] > 1
    if not has_all:
        return None
    change = second.results["tuned"][name] - first.results["tuned"][name]
    residuals = [(b["tuned_loss"] - a["tuned_loss"] - change) * a["trained_tokens"] for a, b in pairs]
    spread = Z * stdev(residuals) / math.sqrt(len(pairs)) / fmean(row["trained_tokens"] for row in first.predictions)
    return change - spread, change + spread


def _score(name: str, evaluations: list[Evaluation], is_next_token: bool) -> dict[str, Any]:
    values = [evaluation.results["tuned"][name] for evaluation in evaluations]
    by_row = ([row["tuned_scores"] for row in evaluation.predictions] for evaluation in evaluations)
    first, *others = ([scores[name] for scores in rows if name in scores] for rows in by_row)
    intervals = [paired_interval(first, other) if len(other) == len(first) > 0 else None for other in others]
    if name in ("loss", "next_token") and is_next_token:
        intervals = [_loss_interval(name, evaluations[0], other) for other in evaluations[1:]]
    differences = [value - values[0] for value in values[1:]]
    return {"values": values, "differences": [None, *differences], "intervals": [None, *intervals]}


def _shared_scores(evaluations: list[Evaluation], known: KnownScores) -> list[str]:
    tuned = [evaluation.results["tuned"] for evaluation in evaluations]
    return [name for name in {**known, **tuned[0]} if all(isinstance(s.get(name), int | float) for s in tuned)]


def _with_one_name_for_the_loss(runs: list[Run], evaluations: list[Evaluation]) -> list[Evaluation]:
    """Where next-token loss stands in for one run's own, it is the same score as a plain run's loss."""
    if all("loss" in evaluation.results["tuned"] for evaluation in evaluations):
        return evaluations
    renamed = []
    for run, (results, predictions) in zip(runs, evaluations, strict=True):
        if run.written.objective == "next_token":
            results = results | {"tuned": {"next_token" if k == "loss" else k: v for k, v in results["tuned"].items()}}
        renamed.append(Evaluation(results, predictions))
    return renamed


def _fair_token_limit(runs: list[Run], evaluations: list[Evaluation]) -> int | None:
    """The most tokens that an answer was allowed, if another run's were cut at fewer of the same tokens."""
    limits = [evaluation.results.get("max_new_tokens") or 0 for evaluation in evaluations]
    is_cut = [evaluation.results["tuned"].get("stopped", 1) < 1 for evaluation in evaluations]
    are_alike = all(limits) and len({run.record.vocabulary.size for run in runs}) == 1
    cut_sooner = any(cut and limit < max(limits) for cut, limit in zip(is_cut, limits, strict=True))
    return max(limits) if are_alike and cut_sooner else None


def _scores(runs: list[Run], evaluations: list[Evaluation]) -> dict[str, Any]:
    objectives = [
        run.written.objective if "loss" in evaluation.results["tuned"] else "next_token"
        for run, evaluation in zip(runs, evaluations, strict=True)
    ]
    evaluations = _with_one_name_for_the_loss(runs, evaluations)
    names = _shared_scores(evaluations, known_scores(*runs))
    settings = [
        (run.record.tokenizer, objective, run.written.data.train_on, run.written.data.cutoff_len)
        for run, objective in zip(runs, objectives, strict=True)
    ]
    if any(setting != settings[0] for setting in settings):
        log.info("These runs differ in tokenizer, objective, train_on or cutoff_len, so their losses are left out.")
        names = [name for name in names if name not in _BY_THE_TOKEN]
    return {name: _score(name, evaluations, objectives[0] == "next_token") for name in names}


def _disagreements(evaluations: list[Evaluation]) -> list[dict[str, Any]]:
    found = []
    for rows in zip(*(evaluation.predictions for evaluation in evaluations), strict=True):
        scores = [row["tuned_scores"] for row in rows]
        deciding = next(name for name in scores[0] if all(name in others for others in scores))
        if len(set(correct := [others[deciding] for others in scores])) > 1:
            row = {key: rows[0][key] for key in ("source", "line", "prompt", "reference")}
            found.append(row | {"answers": [each["tuned"] for each in rows], "correct": correct})
    return found


def compare(runs: list[Run]) -> dict[str, Any]:
    """Each list in the result has an entry for each run. Scores are of the latest rows that all were scored on."""
    paths = [str(run.folder.path) for run in runs]
    require(len(set(paths)) == len(paths) > 1, "Give two or more different run folders.")
    result: dict[str, Any] = {"runs": paths, "config": _differing_keys(runs), "scores": {}, "disagreements": []}
    kept = list(map(evaluations_of, runs))
    evaluations, remedy = on_the_same_rows(kept), "Run `ltune evaluate RUN --data FILE` on each, with one file."
    if not evaluations:
        unscored = [path for path, others in zip(paths, kept, strict=True) if not others]
        cause = f"{unscored[0]} has not been evaluated" if unscored else "These runs were scored on different rows"
    elif most := _fair_token_limit(runs, evaluations):
        cause, remedy = "One run's answers were cut sooner", f"Evaluate each with --max_new_tokens {most}."
    else:
        result |= {key: evaluations[0].results[key] for key in ("data", "examples")}
        result["trained_on"] = [evaluation.results["trained_on"] for evaluation in evaluations]
        return result | {"scores": _scores(runs, evaluations), "disagreements": _disagreements(evaluations)}
    log.warning(f"{cause}, so no scores are compared. {remedy}")
    return result


def cost_of_export(evaluation: Evaluation, is_next_token: bool, known: KnownScores) -> dict[str, Any]:
    """Its export against its tuned model, as if that were a second run."""

    def as_tuned(values: dict[str, Any]) -> dict[str, Any]:
        return values | {key.replace("export", "tuned"): values[key] for key in values if key.startswith("export")}

    pair = [evaluation, Evaluation(as_tuned(evaluation.results), list(map(as_tuned, evaluation.predictions)))]
    scores = {name: _score(name, pair, is_next_token) for name in _shared_scores(pair, known)}
    return {
        "changed_answers": sum(row["export"] != row["tuned"] for row in evaluation.predictions),
        "differences": {name: score["differences"][1] for name, score in scores.items()},
        "intervals": {name: score["intervals"][1] for name, score in scores.items()},
    }


def _change(score: Score, difference: float, interval: tuple[float, float] | None) -> str:
    form = "+.1%" if score.is_fraction else "+.4f"
    if not interval:
        return f"{difference:{form}}"
    caveat = ", may be noise" if interval[0] <= 0 <= interval[1] else ""
    return f"{difference:{form}} ({interval[0]:{form}} to {interval[1]:{form}}){caveat}"


def cost_table(results: dict[str, Any], known: KnownScores) -> Cells:
    cost, answered = results["exported"], results["answered"]
    scores = {key: score_named(key, known) for key in cost["differences"]}
    changes = [[s.title, _change(s, cost["differences"][key], cost["intervals"][key])] for key, s in scores.items()]
    answers = [["Answers that changed", f"{cost['changed_answers']:,} of {answered:,}"]] if answered else []
    return [["Against the tuned model", Path(cost["path"]).name], *changes, *answers]


def _told_apart(texts: list[str]) -> list[str]:
    """Each shortened, but never by the place where it first departs from its nearest other."""

    def shown(text: str) -> str:
        if shortened(text) == text:
            return text
        start = max(max((len(commonprefix([text, other])) for other in texts if other != text), default=0) - _LEAD, 0)
        stop = start + 3 * _LEAD
        return ("..." if start else "") + text[start:stop] + ("..." if stop < len(text) else "")

    return list(map(shown, texts))


def comparison_tables(result: dict[str, Any], names: list[str], known: KnownScores) -> list[Cells]:
    """`names` are the runs' headings."""
    scores, tables = result["scores"], []
    if config := result["config"]:
        as_text = partial(json.dumps, ensure_ascii=False, default=str)
        tables.append([["Config", *names], *([key, *_told_apart(list(map(as_text, config[key])))] for key in config)])
    if scores:
        columns = {name: {key: scores[key]["values"][n] for key in scores} for n, name in enumerate(names)}
        tables.append(comparison(counted(result["examples"], "example"), columns, known))
        if any(seen := result["trained_on"]):
            tables[-1].append(["Rows that it was trained on", *("-" if n is None else f"{n:,}" for n in seen)])
        changes = []
        for key, found in scores.items():
            score, pairs = score_named(key, known), zip(found["differences"][1:], found["intervals"][1:], strict=True)
            changes.append([score.title, *(_change(score, *pair) for pair in pairs)])
        tables.append([[f"Against {names[0]}", *names[1:]], *changes])
    if rows := result["disagreements"]:
        title = f"{counted(len(rows), 'row')} that only some get right"
        if len(rows) > _SHOWN_ROWS:
            title += f", the first {_SHOWN_ROWS}"
        tables.append([[title, "Reference", *names]])
        for row in rows[:_SHOWN_ROWS]:
            answers = ("right" if right else text for text, right in zip(row["answers"], row["correct"], strict=True))
            tables[-1].append([shortened(text) for text in (row["prompt"], row["reference"], *answers)])
    return tables
