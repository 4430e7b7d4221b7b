"""A run's figures as small tables of text, for the terminal, the model card and the pages. No torch."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ltune.data.reading.rows import counted
from ltune.display import Cells
from ltune.run.metrics import REWARD, read_metrics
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
    "bleu": Score("BLEU", "max", True),
    "chrf": Score("chrF", "max", True),
    "macro_f1": Score("Macro F1", "max", True),
    "invalid_label": Score("Invalid labels", "min", True),
    "stopped": Score("Stops by itself", "max", True),
}
_RANKINGS = {
    "ndcg_at_10": Score("nDCG@10", "max"),
    "recall_at_100": Score("Recall@100", "max", True),
    "mrr": Score("MRR", "max"),
    "hit_at_1": Score("First passage is relevant", "max", True),
}
_VERDICTS = {
    "judge_grade": Score("Judge's grade, 1 to 5", "max"),
    "judge_prefers_tuned": Score("Judge prefers tuned to it", None, True),
    "judge_unreadable": Score("Unreadable verdicts"),
}
NOT_SAMPLED = "not in the sample"
_SHOWN = 30


def with_common_scores(own: KnownScores) -> KnownScores:
    """An objective's own, among those that any run may have, in the order of their tables."""
    first = {REWARD: own[REWARD]} if REWARD in own else {}
    return {**first, **_LOSSES, **own, **_RANKINGS, **_FRACTIONS, **_VERDICTS}


def known_scores(*runs: Run) -> KnownScores:
    return with_common_scores({name: score for run in runs for name, score in run.record.scores.items()})


def score_named(name: str, known: KnownScores) -> Score:
    """One of the user's own goes by its name."""
    return known.get(name, Score(name))


def shortened(text: str, width: int = 40) -> str:
    """On one line, with both of its ends."""
    text = " ".join(text.split())
    return text if len(text) <= width else f"{text[: width // 2]}...{text[3 - width // 2 :]}"


def percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


def score_cell(scores: dict[str, Any], key: str, known: KnownScores) -> str:
    if (value := scores.get(key)) is None:
        return "-"
    form = ".1%" if score_named(key, known).is_fraction else "," if isinstance(value, int) else ".4f"
    form = ".3g" if abs(value) >= 1e6 else ".2f" if key == "judge_grade" else form
    interval, count = scores.get(f"{key}_interval"), scores.get("scored_rows", {}).get(key)
    bounds = f" ({interval[0]:{form}} to {interval[1]:{form}})" if interval else ""
    return f"{value:{form}}{bounds}" + (f" on {counted(count, 'row')}" if count else "")


def better_end(score: Score) -> str | None:
    return {"max": "higher", "min": "lower", None: None}[score.best]


def change_cell(score: Score, difference: float, interval: Sequence[float] | None) -> str:
    """It is called better or worse only where its interval says so."""
    form = "+.1%" if score.is_fraction else "+.4f"
    if not interval:
        return f"{difference:{form}}"
    verdict = (", better" if (difference > 0) == (score.best == "max") else ", worse") if score.best else ""
    verdict = ", may be noise" if interval[0] <= 0 <= interval[1] else verdict
    return f"{difference:{form}} ({interval[0]:{form}} to {interval[1]:{form}}){verdict}"


def comparison(title: str, columns: dict[str, dict[str, Any]], known: KnownScores) -> Cells:
    present = [key for scores in columns.values() for key, value in scores.items() if isinstance(value, int | float)]
    keys = dict.fromkeys(key for key in (*known, *present) if key in present)
    rows = [
        [score_named(key, known).title, *(score_cell(each, key, known) for each in columns.values())] for key in keys
    ]
    return [[title, *columns], *rows] if rows else []


def _validation_scores(logged: dict[str, float]) -> dict[str, float]:
    scores = {name.removeprefix("val/"): value for name, value in logged.items() if name.startswith("val/")}
    is_repeated = REWARD in scores and scores.get("loss") == -scores[REWARD]
    return {name: value for name, value in scores.items() if name != "loss" or not is_repeated}


def validation_table(run: Run, metrics: list[dict[str, float]] | None = None) -> Cells:
    """Before training, and at the last validation up to the exported step. `metrics` spares reading them again."""
    rows = [row for row in metrics or read_metrics(run.folder.metrics) if "val/loss" in row]
    rows = [row for row in rows if run.record.validated_from <= row["step"] <= run.step]
    logged = {"before": run.record.baseline}
    if rows:
        logged[f"after step {rows[-1]['step']:.0f}"] = rows[-1]
    columns = {when: _validation_scores(scores) for when, scores in logged.items() if scores}
    return comparison("Validation", columns, known_scores(run))


def current_preview(run: Run) -> dict[str, Any]:
    """Without the last step's answers, if an earlier step was exported."""
    preview = run.record.preview
    return {key: text for key, text in preview.items() if "after" not in key or preview["after_step"] == str(run.step)}


def closing_table(run: Run) -> Cells:
    """The task's score that `fit` ended on."""
    if not (closing := run.record.preview.get("closing")) or closing["step"] != run.step:
        return []
    rows = counted(closing["of"], "validation prompt")
    title = (f"{closing['answered']:,} of {rows}" if closing["answered"] < closing["of"] else rows) + (
        ", all trained on" if closing["is_trained_on"] else ""
    )
    return comparison(title, {"tuned, with its 95% interval": closing["scores"]}, known_scores(run))


def rows_name(results: dict[str, Any], shown: Callable[[str], str] = str) -> str:
    """Which rows an evaluation is of. `shown` spells a path."""
    sources = zip(results["data"], results["parts"], strict=True)
    name = ", ".join(f"{shown(path)} ({part})" if part else shown(path) for path, part in sources)
    if results["held_out"]:
        name = f"rows that were held out of {name}"
    name = f"a sample of {name}" if NOT_SAMPLED in results["left_out"] else name
    return f"{name}, without the rows that any run was trained on" if results.get("is_narrowed") else name


def _scored_rows(results: dict[str, Any]) -> str:
    """A stream keeps no record of its rows."""
    examples, trained_on = counted(results["examples"], "example"), results["trained_on"]
    how_many = {None: "perhaps", results["examples"]: "all"}.get(trained_on) or f"{trained_on:,}"
    return examples if trained_on == 0 else f"{examples}, {how_many} trained on"


def _counts(results: dict[str, Any]) -> dict[str, int]:
    """The rows that the scores cover, if those are not simply the examples, and the rows that they do not."""
    answered, repeated, counts = results["answered"], results["repeated_prompts"], dict[str, int]()
    if "passages" in results:
        counts |= {"Queries": answered, "Passages searched": results["passages"]}
    elif repeated or results.get("references", 0) > answered:
        counts |= {"Prompts, each scored once": answered, "References": results["references"]}
    counts |= {f"Left out: {reason}": count for reason, count in results["left_out"].items()}
    if answered and (unanswered := results["examples"] - answered - repeated):
        counts["In the loss alone: too long, or no answer to imitate"] = unanswered
    return counts


def headings(results: dict[str, Any]) -> dict[str, str]:
    """Of the models that were scored, by their keys."""
    found = {key: key for key in ("base", "prompted", "tuned", "export") if results.get(key)}
    for key, other in results.get("against", {}).items():
        found[key] = other["name"] + (f" [{key.rpartition('_')[2]}]" if other["name"] in found.values() else "")
    return found


def legend_table(results: dict[str, Any]) -> Cells:
    """How the columns beside base and tuned came about. It names no path or address, so it can be published."""
    names, rows, prompting = headings(results), [], results.get("prompting")
    given = ["an instruction"] if prompting and prompting["system"] else []
    given += [counted(len(prompting["shots"]), "training row")] if prompting and prompting["shots"] else []
    how = f"with {' and '.join(given)}" if given else "with the prompts alone"
    if "prompted" in names:
        rows.append(["prompted", f"The base model, {how}"])
    for key, other in results.get("against", {}).items():
        seen = f", and trained on {other['trained_on']:,} of these rows" if other.get("trained_on") else ""
        kinds = {"file": "A file", "run": f"A run{seen}", "model": f"A model, {how}", "endpoint": f"An endpoint, {how}"}
        rows.append([names[key], kinds.get(other["kind"], "A search by words, with English stems")])
    if width := results.get("dimensions"):
        rows.append(["The models", f"The first {width:,} dimensions of their embeddings"])
    if judge := results.get("judge"):
        rows.append(["Judge", judge["name"] + (", on both orders of each pair" if judge["pairwise"] else "")])
    return [["Column", "Answers from"], *rows] if rows else []


def _gains_table(results: dict[str, Any], known: KnownScores) -> Cells:
    """The differences that have an interval."""
    names, found = headings(results), results.get("differences", {})
    shown = {key: None for changes in found.values() for key, change in changes.items() if change["interval"]}
    table = [["Tuned minus", *(names[key] for key in found)]]
    for key in dict.fromkeys(key for key in (*known, *shown) if key in shown):
        score, changes = score_named(key, known), [changes.get(key) for changes in found.values()]
        table.append(
            [score.title, *(change_cell(score, c["difference"], c["interval"]) if c else "-" for c in changes)]
        )
    return table if shown else []


def _cost_table(results: dict[str, Any], known: KnownScores) -> Cells:
    cost, answered = results["exported"], results["answered"]
    scores = {key: score_named(key, known) for key in cost["differences"]}
    changes = [[s.title, change_cell(s, cost["differences"][key], cost["intervals"][key])] for key, s in scores.items()]
    answers = [["Answers that changed", f"{cost['changed_answers']:,} of {answered:,}"]] if answered else []
    return [["Against the tuned model", Path(cost["path"]).name], *changes, *answers]


def _fields_table(results: dict[str, Any]) -> Cells:
    others = {key: name for key, name in headings(results).items() if key != "tuned" and "fields" in results[key]}
    table = [["Field of the tuned model's answer", "Precision", "Recall", *(f"Recall, {n}" for n in others.values())]]
    for field, scores in results["tuned"]["fields"].items():
        recalls = (results[key]["fields"].get(field, {}).get("recall") for key in others)
        table.append([field, *map(percent, (scores["precision"], scores["recall"], *recalls))])
    return first_rows(table)


def _worst_queries_table(rows: list[dict[str, Any]]) -> Cells:
    """With the rank of the first relevant passage."""
    table = [["Line", "Worst queries", "Rank", "In BM25", "Found first"]]
    for row in rows:
        ranks = (str(row[name] or "over 100") for name in ("tuned_rank", "bm25_rank"))
        table.append([str(row["line"]), shortened(row["prompt"], 60), *ranks, shortened(row["tuned"], 60)])
    return table


def evaluation_tables(results: dict[str, Any], known: KnownScores) -> list[Cells]:
    """The scores are the first."""
    baselines, names = {key: results[key] for key in results.keys() & known.keys()}, headings(results)
    columns = {name: results[key] | baselines for key, name in names.items()}
    counts = [[name, *[f"{count:,}"] * len(columns)] for name, count in _counts(results).items()]
    tables = [comparison(_scored_rows(results), columns, known) + counts]
    tables += filter(None, (legend_table(results), _gains_table(results, known)))
    if confusions := results["tuned"].get("confusions"):
        rows = [list(map(str, confusion.values())) for confusion in confusions]
        tables.append([["Expected", "Tuned model's answer", "Count"], *rows])
    if results["tuned"].get("fields"):
        tables.append(_fields_table(results))
    if results.get("by"):
        tables.append(_groups_table(results, known))
    if results.get("worst_queries"):
        tables.append(_worst_queries_table(results["worst_queries"]))
    if "exported" in results:
        tables.append(_cost_table(results, known))
    return tables


def first_rows(table: Cells, place: str = "evaluation.json") -> Cells:
    if (more := len(table) - 1 - _SHOWN) <= 0:
        return table
    return [*table[: _SHOWN + 1], [f"and {more:,} more, in {place}", *[""] * (len(table[0]) - 1)]]


def _groups_table(results: dict[str, Any], known: KnownScores) -> Cells:
    """The task's main score, the judge's grade, and the user's own."""
    names, groups = headings(results), results["by"]["groups"]
    first, *others = {key: None for g in groups for key, value in g["tuned"].items() if isinstance(value, int | float)}
    keys = results.get("headline", first), *(key for key in others if key not in known or key == "judge_grade")
    shown = [(model, key) for key in keys for model in names]
    table = [[results["by"]["column"], "Examples", *(f"{score_named(k, known).title}, {names[m]}" for m, k in shown)]]
    for group in groups:
        cells = (score_cell(group[model], key, known) for model, key in shown)
        table.append([shortened(group["value"]), f"{group['examples']:,}", *cells])
    return first_rows(table)


def as_markdown(table: Cells) -> str:
    rows = [table[0], ["---"] * len(table[0]), *table[1:]]
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in rows)
