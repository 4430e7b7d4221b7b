"""Every evaluation of a run, each in a folder that is named by its rows and its weights."""

import json
import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ltune.atomic import json_line, write_text
from ltune.run import migrations
from ltune.run.folder import RunFolder
from ltune.run.run import Run

log = logging.getLogger(__name__)

VARIANTS = ("schema", "dimensions")
"""With one of these, an evaluation is not of the model as it was trained."""


class Evaluation(NamedTuple):
    results: dict[str, Any]
    predictions: list[dict[str, Any]]

    @property
    def rows(self) -> str | None:
        """Their digest."""
        return self.results["rows"]


def beside_the_text(row: dict[str, Any]) -> list[Any]:
    """What else makes two predictions be of one row: its images, or the corpus that its query searched."""
    return [*row.get("images", ()), *([row["corpus"], *row["grades"].values()] if "corpus" in row else ())]


def rows_digest(predictions: Iterable[dict[str, Any]]) -> str:
    rows = [[row["prompt"], *row.get("references", [row["reference"]]), *beside_the_text(row)] for row in predictions]
    return xxhash.xxh3_64_hexdigest(json.dumps(rows).encode())


def _write(folder: RunFolder, evaluation: Evaluation) -> None:
    write_text(folder.predictions, "".join(json_line(row) + "\n" for row in evaluation.predictions))
    write_text(folder.evaluation, json.dumps(evaluation.results, indent=2) + "\n")


def read_evaluation(run: Run, folder: RunFolder) -> Evaluation | None:
    """`folder` is the run's own, or one in its `evaluations`."""
    if not folder.evaluation.exists():
        return None
    try:
        results, lines = json.loads(folder.evaluation.read_bytes()), folder.predictions.read_bytes().splitlines()
        evaluation = Evaluation(results, [json.loads(line) for line in lines])
        rows = rows_digest(evaluation.predictions) if lines else None
        migrations.evaluation(*evaluation, rows, run.record.format_version, run.snapshot)
        _ = results["data"], results["examples"], results["tuned"].keys()
        _ = [(row["source"], row["line"], row["tuned"]) for row in evaluation.predictions]
        if results["answered"] == len(lines) and rows in (None, evaluation.rows):
            return evaluation
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        pass
    log.warning(f"The evaluation in {folder.path} is damaged, so it is passed over. `ltune evaluate` writes it again.")
    return None


def place_of(folder: RunFolder, evaluation: Evaluation) -> Path:
    results = evaluation.results
    export = [results["exported"]["digest"]] if "exported" in results else []
    variants = [results[name] for name in VARIANTS if name in results]
    key = json.dumps([evaluation.rows or results["data"], results["step"], results["weights"], *export, *variants])
    return folder.evaluations / xxhash.xxh3_64_hexdigest(key.encode())


def file_away(folder: RunFolder, evaluation: Evaluation) -> None:
    _write(RunFolder(place_of(folder, evaluation)), evaluation)


def keep(run: Run, evaluation: Evaluation) -> None:
    """The latest is also at the top of the run folder."""
    folder = run.folder
    if (earlier := read_evaluation(run, folder)) and not place_of(folder, earlier).exists():
        file_away(folder, earlier)
    file_away(folder, evaluation)
    _write(folder, evaluation)


def latest_evaluation(run: Run) -> Evaluation | None:
    """The last `evaluate`, if it was of the run's present weights."""
    evaluation = read_evaluation(run, run.folder)
    return evaluation if evaluation and run.is_scored_by(evaluation.results) else None


def read_training_rows(run: Run) -> dict[str, Any] | None:
    """Those with the highest loss under the run's present weights, if `evaluate` has looked for them."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads(run.folder.training_rows(run.digest).read_bytes())
        return {key: record[key] for key in ("scored", "of", "highest")}
    return None


def evaluations_of(run: Run) -> list[Evaluation]:
    """Those of its present weights, without any of the `VARIANTS`, the latest first."""
    kept = sorted(run.folder.evaluations.glob("*/"), key=lambda path: path.stat().st_mtime, reverse=True)
    found = filter(None, (read_evaluation(run, folder) for folder in (run.folder, *map(RunFolder, kept))))
    return [each for each in found if run.is_scored_by(each.results) and not each.results.keys() & VARIANTS]
