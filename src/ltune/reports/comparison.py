"""Runs side by side: the config keys that differ, and their scores on the same rows against the first run's."""

import logging
from pathlib import Path
from statistics import fmean
from typing import Any

from ltune.config.schema import flatten
from ltune.config.values import is_existing_path
from ltune.errors import require
from ltune.reports.differences import Column, Difference, difference, field_differences, loss_difference, shared_scores
from ltune.reports.pairing import on_the_same_rows
from ltune.reports.results import better_end, known_scores, rows_name, score_named
from ltune.reports.rows import check_column, field_scores, groups_of
from ltune.run.config_file import read_values
from ltune.run.evaluations import Evaluation, evaluations_of
from ltune.run.merged import read_recipe
from ltune.run.run import Run

log = logging.getLogger(__name__)

_BY_THE_TOKEN = {"loss", "next_token", "perplexity", "token_accuracy"}


def _differing_keys(runs: list[Run]) -> dict[str, list[Any]]:
    configs = [flatten(read_values(run.folder.config) | {"merge": read_recipe(run.folder) or None}) for run in runs]
    for config in configs:  # an objective without arguments is written as its name alone
        config["objective"] = config.pop("objective.name", config.get("objective"))
    keys = dict.fromkeys(key for config in configs for key in config if key != "output_dir")
    values = {key: [config.get(key) for config in configs] for key in keys}
    return {key: row for key, row in values.items() if any(value != row[0] for value in row)}


def _columns(evaluations: list[Evaluation]) -> list[Column]:
    return [Column(results["tuned"], predictions) for results, predictions in evaluations]


def _against_the_first(changes: list[Difference]) -> dict[str, Any]:
    return {"differences": [None, *(c.value for c in changes)], "intervals": [None, *(c.interval for c in changes)]}


def _score(name: str, evaluations: list[Evaluation], is_next_token: bool) -> dict[str, Any]:
    (first, *others), results = _columns(evaluations), evaluations[0].results
    has_every_loss = len(first.predictions) + results["repeated_prompts"] == results["examples"]
    is_loss = name in ("loss", "next_token") and is_next_token and has_every_loss
    changes = [(loss_difference if is_loss else difference)(name, first, other) for other in others]
    return {"values": [column.scores[name] for column in (first, *others)]} | _against_the_first(changes)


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
    known = known_scores(*runs)
    names = shared_scores(_columns(evaluations), list(known))
    if any(results.get("judge") != evaluations[0].results.get("judge") for results, _ in evaluations):
        names = [name for name in names if not name.startswith("judge_")]
    settings = [
        (run.record.tokenizer, objective, run.written.data.train_on, run.written.data.cutoff_len)
        for run, objective in zip(runs, objectives, strict=True)
    ]
    if any(setting != settings[0] for setting in settings):
        log.info("These runs differ in tokenizer, objective, train_on or cutoff_len, so their losses are left out.")
        names = [name for name in names if name not in _BY_THE_TOKEN]
    better = {name: {"better": better_end(score_named(name, known))} for name in names}
    return {name: _score(name, evaluations, objectives[0] == "next_token") | better[name] for name in names}


def _disagreements(evaluations: list[Evaluation]) -> list[dict[str, Any]]:
    found = []
    for rows in zip(*(evaluation.predictions for evaluation in evaluations), strict=True):
        scores = [row["tuned_scores"] for row in rows]
        deciding = next(name for name in scores[0] if all(name in others for others in scores))
        if len(set(correct := [others[deciding] for others in scores])) > 1:
            shown = "source", "line", "images", "image_files", "prompt", "reference"
            row = {key: rows[0][key] for key in shown if key in rows[0]}
            found.append(row | {"answers": [each["tuned"] for each in rows], "correct": correct})
    return found


def _fields(evaluations: list[Evaluation]) -> dict[str, Any]:
    """Where the references are JSON objects. The differences are of the recall."""
    first, *others = columns = _columns(evaluations)
    if not all("json_equal" in column.scores for column in columns):
        return {}
    scores = [field_scores(column.predictions, "tuned") for column in columns]
    changes = [field_differences(first, other) for other in others]
    return {
        name: {part: [own[name][part] for own in scores] for part in ("precision", "recall")}
        | _against_the_first([each[name] for each in changes])
        for name in scores[0]
        if all(name in each for each in changes)
    }


def _groups(evaluations: list[Evaluation], path: str) -> dict[str, Any]:
    """The task's main score for each value of a column."""
    (results, predictions), groups = evaluations[0], []
    require(predictions, "--by is for answers, and these rows have none. Remove it.")
    check_column(predictions, path)
    each = [rows[0]["tuned_scores"] for _, rows in evaluations]
    name = next(name for name in (results.get("headline", ""), *each[0]) if all(name in scores for scores in each))
    for value, numbers in groups_of(predictions, path).items():
        parts = [[rows[number] for number in numbers] for _, rows in evaluations]
        means = [fmean(row["tuned_scores"][name] for row in rows) for rows in parts]
        first, *others = (Column({name: mean}, rows) for mean, rows in zip(means, parts, strict=True))
        changes = _against_the_first([difference(name, first, other) for other in others])
        groups.append({"value": value, "examples": len(numbers), "values": means} | changes)
    return {"column": path, "score": name, "groups": groups}


def _is_of(evaluation: Evaluation, data: str) -> bool:
    path = Path(data).expanduser()
    return any(name == data or Path(name).resolve() == path.resolve() for name in evaluation.results["data"])


def compare(runs: list[Run], data: str | None = None, by: str | None = None) -> dict[str, Any]:
    """Each list in the result has an entry for each run.

    Scores are of the latest rows that all were scored on, or of the latest such rows of the file `data`.
    """
    paths = [str(run.folder.path) for run in runs]
    require(len(set(paths)) == len(paths) > 1, "Give two or more different run folders.")
    result: dict[str, Any] = {"runs": paths, "config": _differing_keys(runs), "scores": {}, "disagreements": []}
    kept = list(map(evaluations_of, runs))
    shared, remedy = on_the_same_rows(kept), "Run `ltune evaluate RUN --data FILE` on each, with one file."
    names = [rows_name(each[0].results) for each in shared]
    evaluations = next((each for each in shared if not data or any(_is_of(one, data) for one in each)), None)
    if not evaluations:
        offer = f" They share: {'; '.join(dict.fromkeys(names))}." if names else ""
        absent = ", and there is no such file" if data and not is_existing_path(data) else ""
        require(not data, f"--data: not all of these runs have been evaluated on {data}{absent}.{offer} {remedy}")
        unscored = [path for path, others in zip(paths, kept, strict=True) if not others]
        cause = f"{unscored[0]} has not been evaluated" if unscored else "These runs were scored on different rows"
    elif most := _fair_token_limit(runs, evaluations):
        cause, remedy = "One run's answers were cut sooner", f"Evaluate each with --max_new_tokens {most}."
    else:
        first = evaluations[0].results
        others = [name for name, each in zip(names, shared, strict=True) if each[0].results["data"] != first["data"]]
        result |= {"data": first["data"], "rows": rows_name(first), "other_rows": list(dict.fromkeys(others))}
        result |= {"examples": first["examples"], "trained_on": [each.results["trained_on"] for each in evaluations]}
        result |= {"scores": _scores(runs, evaluations), "fields": _fields(evaluations)}
        return (
            result | {"disagreements": _disagreements(evaluations)} | ({"by": _groups(evaluations, by)} if by else {})
        )
    require(not by, f"--by: {cause}, so there are no scores to group. {remedy}")
    log.warning(f"{cause}, so no scores are compared. {remedy}")
    return result
