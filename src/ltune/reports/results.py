"""A run's figures as small tables of text, for the terminal, the model card and the pages. No torch."""

from collections.abc import Mapping
from typing import Any

from ltune.data.reading.rows import counted
from ltune.display import Cells
from ltune.run.metrics import read_metrics
from ltune.run.run import Run
from ltune.types import Score

KnownScores = Mapping[str, Score]
_LOSSES = {
    "loss": Score("Loss", "min"),
    "perplexity": Score("Perplexity", "min"),
    "next_token": Score("Next-token loss", "min"),
}
_FRACTIONS = {
    "token_accuracy": Score("Token accuracy", "max", True),
    "calls_right": Score("Rows with every call right", "max", True),
    "right_tool": Score("Right tool", "max", True),
    "right_arguments": Score("Right tool and arguments", "max", True),
    "undue_call": Score("Calls when none is due", "min", True),
    "json_equal": Score("Equal as JSON", "max", True),
    "json_valid": Score("Valid JSON", "max", True),
    "final_number": Score("Right final number", "max", True),
    "exact_match": Score("Exact match", "max", True),
    "likeliest_label": Score("Likeliest label is right", "max", True),
    "rouge_l": Score("ROUGE-L", "max", True),
    "macro_f1": Score("Macro F1", "max", True),
    "invalid_label": Score("Invalid labels", "min", True),
    "stopped": Score("Stops by itself", "max", True),
}
NOT_SAMPLED = "not in the sample"
_SHOWN = 30


def with_common_scores(own: KnownScores) -> KnownScores:
    """An objective's own, among those that any run may have, in the order of their tables."""
    return {**_LOSSES, **own, **_FRACTIONS}


def known_scores(*runs: Run) -> KnownScores:
    return with_common_scores({name: score for run in runs for name, score in run.record.scores.items()})


def score_named(name: str, known: KnownScores) -> Score:
    """One of the user's own goes by its name."""
    return known.get(name, Score(name))


def shortened(text: str, width: int = 40) -> str:
    """On one line, with both of its ends."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2]}...{text[3 - width // 2 :]}"


def _cell(scores: dict[str, Any], key: str, known: KnownScores) -> str:
    if scores.get(key) is None:
        return "-"
    if not score_named(key, known).is_fraction:
        return f"{scores[key]:.4f}" if abs(scores[key]) < 1e6 else f"{scores[key]:.3g}"
    interval = scores.get(f"{key}_interval")
    return f"{scores[key]:.1%}" + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")


def comparison(title: str, columns: dict[str, dict[str, Any]], known: KnownScores) -> Cells:
    present = [key for scores in columns.values() for key, value in scores.items() if isinstance(value, int | float)]
    keys = dict.fromkeys(key for key in (*known, *present) if key in present)
    rows = [[score_named(key, known).title, *(_cell(each, key, known) for each in columns.values())] for key in keys]
    return [[title, *columns], *rows] if rows else []


def _validation_scores(logged: dict[str, float]) -> dict[str, float]:
    return {name.removeprefix("val/"): value for name, value in logged.items() if name.startswith("val/")}


def validation_table(run: Run, metrics: list[dict[str, float]] | None = None) -> Cells:
    """Before training, and at the last validation up to the exported step. `metrics` spares reading them again."""
    rows = [row for row in metrics or read_metrics(run.folder.metrics) if "val/loss" in row]
    rows = [row for row in rows if run.record.validated_from <= row["step"] <= run.step]
    logged = {"before": run.record.baseline}
    if rows:
        logged[f"after step {rows[-1]['step']:.0f}"] = rows[-1]
    columns = {when: _validation_scores(scores) for when, scores in logged.items() if scores}
    return comparison("Validation", columns, known_scores(run))


def current_preview(run: Run) -> dict[str, str]:
    """Without the last step's answers, if an earlier step was exported."""
    preview = run.record.preview
    return {key: text for key, text in preview.items() if "after" not in key or preview["after_step"] == str(run.step)}


def _scored_rows(results: dict[str, Any]) -> str:
    """A stream keeps no record of its rows."""
    examples, trained_on = counted(results["examples"], "example"), results["trained_on"]
    how_many = {None: "perhaps", results["examples"]: "all"}.get(trained_on) or f"{trained_on:,}"
    return examples if trained_on == 0 else f"{examples}, {how_many} trained on"


def _counts(results: dict[str, Any]) -> dict[str, int]:
    """The rows that the scores do not cover."""
    counts = {f"Left out: {reason}": count for reason, count in results["left_out"].items()}
    if 0 < results["answered"] < results["examples"]:
        counts["In the loss alone: too long, or no answer to imitate"] = results["examples"] - results["answered"]
    return counts


def evaluation_tables(results: dict[str, Any], known: KnownScores) -> list[Cells]:
    baselines = {key: results[key] for key in results.keys() & known.keys()}
    columns = {name: results[name] | baselines for name in ("base", "tuned", "export") if results.get(name)}
    counts = [[name, *[f"{count:,}"] * len(columns)] for name, count in _counts(results).items()]
    tables = [comparison(_scored_rows(results), columns, known) + counts]
    if confusions := results["tuned"].get("confusions"):
        rows = [list(map(str, confusion.values())) for confusion in confusions]
        tables.append([["Expected", "Tuned model's answer", "Count"], *rows])
    if fields := results["tuned"].get("fields"):
        rows = [[n, *("-" if v is None else f"{v:.1%}" for v in scores.values())] for n, scores in fields.items()]
        tables.append(_first_rows([["Field of the tuned model's answer", "Precision", "Recall"], *rows]))
    if by := results.get("by"):
        tables.append(_first_rows(_groups_table(by["column"], by["groups"], list(columns), known)))
    return tables


def _first_rows(table: Cells) -> Cells:
    if (more := len(table) - 1 - _SHOWN) <= 0:
        return table
    return [*table[: _SHOWN + 1], [f"and {more:,} more, in evaluation.json", *[""] * (len(table[0]) - 1)]]


def _groups_table(column: str, groups: list[dict[str, Any]], models: list[str], known: KnownScores) -> Cells:
    """The score that says whether an answer is right, and the user's own."""
    first, *others = (key for key in groups[0]["tuned"] if not key.endswith("_interval"))
    shown = [(model, key) for key in (first, *(key for key in others if key not in known)) for model in models]
    table = [[column, "Examples", *(f"{score_named(key, known).title}, {model}" for model, key in shown)]]
    for group in groups:
        cells = (_cell(group[model], key, known) for model, key in shown)
        table.append([shortened(group["value"]), f"{group['examples']:,}", *cells])
    return table


def as_markdown(table: Cells) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
