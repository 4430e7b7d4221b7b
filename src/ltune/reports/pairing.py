"""An evaluation of each run, all on the same rows."""

from statistics import fmean
from typing import Any

from ltune.reports.rows import overlap_statistics, references_of
from ltune.run.evaluations import Evaluation, beside_the_text


def _key(row: dict[str, Any]) -> tuple[Any, ...]:
    return row["line"], row["prompt"], *beside_the_text(row), *references_of(row)


def _narrowed(evaluation: Evaluation, keys: set[tuple[Any, ...]]) -> Evaluation:
    """With the scores that follow from its rows' own."""
    results, rows = evaluation.results, [row for row in evaluation.predictions if _key(row) in keys]
    by_row = [row["tuned_scores"] for row in rows]
    names = dict.fromkeys(name for row in by_row for name in row)
    tuned = {name: fmean(row[name] for row in by_row if name in row) for name in names}
    if "stopped" in results["tuned"]:
        tuned["stopped"] = fmean(row["tuned_stopped"] for row in rows)
    if "bleu" in results["tuned"]:
        tuned |= {name: statistics.value for name, statistics in overlap_statistics(rows, "tuned").items()}
    loss = None
    if all("tuned_loss" in row for row in rows):
        loss = fmean([row["tuned_loss"] for row in rows], [row["trained_tokens"] for row in rows])
    scores: dict[str, Any] = {"loss" if "loss" in results["tuned"] else "next_token": loss} | tuned
    counts = {"examples": len(rows), "repeated_prompts": 0, "trained_on": results["trained_on"] and len(rows)}
    return Evaluation(results | counts | {"tuned": scores, "is_narrowed": True}, rows)


def _one_of_each(kept: list[list[Evaluation]], first: Evaluation) -> list[Evaluation] | None:
    same = [next((other for other in others if other.rows == first.rows), None) for others in kept]
    if first.rows and all(same):
        return list(filter(None, same))
    # Of one file, each run has left out the rows that it was trained on.
    sample = first.results.get("sample")
    alike = [next((other for other in others if other.results.get("sample") == sample), None) for others in kept]
    if not (sample and all(alike)):
        return None
    evaluations = list(filter(None, alike))
    shared = set.intersection(*({_key(row) for row in evaluation.predictions} for evaluation in evaluations))
    return [_narrowed(evaluation, shared) for evaluation in evaluations] if shared else None


def on_the_same_rows(kept: list[list[Evaluation]]) -> list[list[Evaluation]]:
    """Every such choice. `kept` has each run's evaluations, and both have the first run's latest first."""
    return list(filter(None, (_one_of_each(kept, first) for first in kept[0])))
