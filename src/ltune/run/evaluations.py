"""Every evaluation of a run, each in a folder that is named by its rows and its weights."""

import json
import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ltune.atomic import json_line, write_text
from ltune.run.folder import RunFolder
from ltune.run.loader import Run

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    results: dict[str, Any]
    predictions: list[dict[str, Any]]

    @property
    def rows(self) -> str | None:
        """Their digest. The first release stored none, but it follows from the predictions."""
        return self.results.get("rows") or (rows_digest(self.predictions) if self.predictions else None)


def rows_digest(predictions: Iterable[dict[str, Any]]) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([[row["prompt"], row["reference"]] for row in predictions]).encode())


def _write(folder: RunFolder, evaluation: Evaluation) -> None:
    write_text(folder.predictions, "".join(json_line(row) + "\n" for row in evaluation.predictions))
    write_text(folder.evaluation, json.dumps(evaluation.results, indent=2) + "\n")


def _read(folder: RunFolder) -> Evaluation | None:
    if not folder.evaluation.exists():
        return None
    try:
        results, lines = json.loads(folder.evaluation.read_bytes()), folder.predictions.read_bytes().splitlines()
        evaluation = Evaluation(results, [json.loads(line) for line in lines])
        _ = results["step"], results["data"], results["examples"], results["tuned"]["loss"]
        _ = [(row["source"], row["line"], row["tuned"]) for row in evaluation.predictions], evaluation.rows
        if results["answered"] == len(lines) and (not lines or evaluation.rows == rows_digest(evaluation.predictions)):
            return evaluation
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        pass
    log.warning(f"The evaluation in {folder.path} is damaged, so it is passed over.")
    return None


def place_of(folder: RunFolder, evaluation: Evaluation) -> Path:
    results = evaluation.results
    export = [results["exported"]["digest"]] if "exported" in results else []
    key = json.dumps([evaluation.rows or results["data"], results["step"], results.get("weights"), *export])
    return folder.evaluations / xxhash.xxh3_64_hexdigest(key.encode())


def file_away(folder: RunFolder, evaluation: Evaluation) -> None:
    _write(RunFolder(place_of(folder, evaluation)), evaluation)


def keep(folder: RunFolder, evaluation: Evaluation) -> None:
    """The latest is also at the top of the run folder."""
    if (earlier := _read(folder)) and not place_of(folder, earlier).exists():
        file_away(folder, earlier)
    file_away(folder, evaluation)
    _write(folder, evaluation)


def evaluations_of(run: Run) -> dict[str, Evaluation]:
    """Those of its present weights, by their rows, the latest first."""
    kept = sorted(run.folder.evaluations.glob("*/"), key=lambda path: path.stat().st_mtime, reverse=True)
    found: dict[str, Evaluation] = {}
    for evaluation in filter(None, map(_read, [run.folder, *map(RunFolder, kept)])):
        if evaluation.rows and run.is_scored_by(evaluation.results):
            found.setdefault(evaluation.rows, evaluation)
    return found
