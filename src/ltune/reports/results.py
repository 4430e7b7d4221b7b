"""A run's figures as small tables of text, for the terminal, the model card and the pages. No torch."""

import json
import logging
from contextlib import suppress
from typing import Any, Protocol

from ltune.data.reading.rows import counted
from ltune.display import Cells
from ltune.run.folder import RunFolder, RunRecord
from ltune.run.metrics import read_metrics

log = logging.getLogger(__name__)

_NUMBERS = {
    "loss": "Loss",
    "perplexity": "Perplexity",
    "next_token": "Next-token loss",
    "summarize": "Summarize loss",
    "predict": "Predict loss",
    "preference": "Preference loss",
    "margin": "Reward margin",
    "chosen_log_prob": "Log-probability, chosen",
    "rejected_log_prob": "Log-probability, rejected",
}
SHARES = {
    "preference_accuracy": "Preference accuracy",
    "chosen_likelier": "Chosen is likelier, by the token",
    "longer_wins": "The longer answer wins",
    "token_accuracy": "Token accuracy",
    "calls_right": "Rows with every call right",
    "right_tool": "Right tool",
    "right_arguments": "Right tool and arguments",
    "undue_call": "Calls when none is due",
    "json_equal": "Equal as JSON",
    "json_valid": "Valid JSON",
    "final_number": "Right final number",
    "exact_match": "Exact match",
    "likeliest_label": "Likeliest label is right",
    "rouge_l": "ROUGE-L",
    "macro_f1": "Macro F1",
    "invalid_label": "Invalid labels",
    "stopped": "Stops by itself",
}
SCORE_NAMES = _NUMBERS | SHARES
Z = 1.959964
"""Standard deviations on each side of a 95% interval."""
_SHOWN = 30


class Tuned(Protocol):
    """A run's present weights: a `Run`, or what can be told of one without opening them."""

    folder: RunFolder
    record: RunRecord

    @property
    def step(self) -> int: ...

    @property
    def digest(self) -> str: ...

    def is_scored_by(self, results: dict[str, Any]) -> bool: ...


def shortened(text: str, width: int = 40) -> str:
    """On one line, with both of its ends."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2]}...{text[3 - width // 2 :]}"


def _cell(scores: dict[str, Any], key: str) -> str:
    if scores.get(key) is None:
        return "-"
    if key not in SHARES:
        return f"{scores[key]:.4f}" if abs(scores[key]) < 1e6 else f"{scores[key]:.3g}"
    interval = scores.get(f"{key}_interval")
    return f"{scores[key]:.1%}" + (f" ({interval[0]:.1%} to {interval[1]:.1%})" if interval else "")


def comparison(title: str, columns: dict[str, dict[str, Any]]) -> Cells:
    present = [key for scores in columns.values() for key, value in scores.items() if isinstance(value, int | float)]
    names = {key: name for key, name in SCORE_NAMES.items() if key in present}
    names |= {key: key for key in present if key not in names}  # the user's own
    rows = [[name, *(_cell(scores, key) for scores in columns.values())] for key, name in names.items()]
    return [[title, *columns], *rows] if rows else []


def validation_table(run: Tuned, metrics: list[dict[str, float]] | None = None) -> Cells:
    """Before training, and at the last validation up to the exported step. `metrics` spares reading them again."""
    rows = [row for row in metrics or read_metrics(run.folder.metrics) if "val/loss" in row]
    rows = [row for row in rows if run.record.validated_from <= row["step"] <= run.step]
    columns = {"before": run.record.baseline} | ({f"after step {rows[-1]['step']:.0f}": rows[-1]} if rows else {})
    return comparison(
        "Validation",
        {
            when: {k.removeprefix("val/"): v for k, v in scores.items() if k.startswith("val/")}
            for when, scores in columns.items()
            if scores
        },
    )


def read_evaluation(run: Tuned) -> dict[str, Any] | None:
    """The last `evaluate`, if it was of the run's present weights."""
    if not run.folder.evaluation.exists():
        return None
    try:
        results = json.loads(run.folder.evaluation.read_bytes())
        return results if run.is_scored_by(results) and evaluation_tables(results) else None
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        log.warning(
            f"{run.folder.evaluation} is damaged, so its scores are left out. `ltune evaluate` writes it again."
        )
        return None


def read_training_rows(run: Tuned) -> dict[str, Any] | None:
    """Those with the highest loss under the run's present weights, if `evaluate` has looked for them."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads(run.folder.training_rows(run.digest).read_bytes())
        return {key: record[key] for key in ("scored", "of", "highest")}
    return None


def current_preview(run: Tuned) -> dict[str, str]:
    """Without the last step's answers, if an earlier step was exported."""
    preview = run.record.preview
    return {key: text for key, text in preview.items() if "after" not in key or preview["after_step"] == str(run.step)}


def evaluation_tables(results: dict[str, Any]) -> list[Cells]:
    by_length = {key: results[key] for key in results.keys() & {"longer_wins"}}
    columns = {name: results[name] | by_length for name in ("base", "tuned", "export") if results.get(name)}
    tables = [comparison(counted(results["examples"], "example"), columns)]
    if confusions := results["tuned"].get("confusions"):
        tables.append(
            [["Expected", "Tuned model's answer", "Count"], *([str(v) for v in row.values()] for row in confusions)]
        )
    if fields := results["tuned"].get("fields"):
        shares = [[n, *("-" if v is None else f"{v:.1%}" for v in scores.values())] for n, scores in fields.items()]
        tables.append(_first_rows([["Field of the tuned model's answer", "Precision", "Recall"], *shares]))
    if by := results.get("by"):
        tables.append(_first_rows(_groups_table(by["column"], by["groups"], list(columns))))
    return tables


def _first_rows(table: Cells) -> Cells:
    more = len(table) - 1 - _SHOWN
    return table[: _SHOWN + 1] + [[f"and {more:,} more, in evaluation.json", *[""] * (len(table[0]) - 1)]] * (more > 0)


def _groups_table(column: str, groups: list[dict[str, Any]], models: list[str]) -> Cells:
    """The score that says whether an answer is right, and the user's own."""
    first, *others = (key for key in groups[0]["tuned"] if not key.endswith("_interval"))
    shown = [(model, key) for key in (first, *(key for key in others if key not in SCORE_NAMES)) for model in models]
    return [
        [column, "Examples", *(f"{SCORE_NAMES.get(key, key)}, {model}" for model, key in shown)],
        *([shortened(g["value"]), f"{g['examples']:,}", *(_cell(g[m], key) for m, key in shown)] for g in groups),
    ]


def as_markdown(table: Cells) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
