"""A retriever against its base, BM25 and other runs, on the same queries and the same corpus."""

import heapq
import json
import logging
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from ltune.data.corpus import Corpus
from ltune.datamodule import DataModule
from ltune.errors import UserError, require
from ltune.evaluation.eval_rows import unseen_rows
from ltune.evaluation.evaluated_model import EvaluatedModel
from ltune.evaluation.options import Options
from ltune.evaluation.retrieval.bm25 import by_bm25
from ltune.evaluation.retrieval.collection import Collection, Question
from ltune.evaluation.retrieval.embed import embedding_encoder, width_of
from ltune.evaluation.retrieval.search import Rankings, by_embeddings
from ltune.evaluation.retrieval.vectors import StoredVectors
from ltune.loading.data import unchanged_data
from ltune.loading.lineage import trained_prompts
from ltune.reports.differences import Column, difference
from ltune.reports.rows import Predictions, check_column, grouped_scores, mean_scores
from ltune.run.evaluations import Evaluation, rows_digest
from ltune.run.merged import read_recipe
from ltune.run.run import Run
from ltune.run.status import update_status
from ltune.scores.retrieval import HEADLINE, MEANS, first_rank, ranking_scores

log = logging.getLogger(__name__)

_FLAGS = ("data", "max_examples", "batch_size", "by", "no_base", "against", "export", "dimensions")
_NOVELTY = "relevant_passages"
"""A column that the rows gain: whether a passage that answers the query was a positive in training."""
_WORST = 5


def _builds_on_a_retriever(run: Run) -> bool:
    with suppress(UserError):
        if adapter := run.written.model.adapter:
            return Run(Path(adapter.name_or_path).parent).is_retriever
    return False


def _trained_positives(run: Run) -> set[str] | None:
    """None if the training data is no longer at hand, or is not all that is behind the weights."""
    if not run.is_retriever or run.config.data.streaming or read_recipe(run.folder) or _builds_on_a_retriever(run):
        return None
    data = unchanged_data(run)
    return {text for *_, record, _ in data.train_set.records(None) for text in record[1]} if data else None


def _prediction(question: Question, collection: Collection, trained: set[str] | None) -> dict[str, Any]:
    relevant = [collection.texts[place] for place in question.grades]
    row = {name: value for name, value in question.row.items() if not isinstance(value, list | bytes)}
    row = json.loads(json.dumps(row, default=str), parse_constant=lambda _: None)
    if trained is not None:
        row[_NOVELTY] = "never trained on" if trained.isdisjoint(relevant) else "trained on"
    return {
        "source": question.source,
        "line": question.line,
        "prompt": question.text,
        "reference": relevant[0],
        "references": relevant,
        "grades": {collection.ids[place]: grade for place, grade in question.grades.items()},
        "corpus": collection.digest,
        "row": row,
    }


def _score(name: str, rankings: Rankings, collection: Collection, predictions: Predictions) -> dict[str, Any]:
    """The predictions gain this column."""
    for row, question, ranking in zip(predictions, collection.questions, rankings, strict=True):
        scores = ranking_scores(ranking, question.grades)
        row[name] = collection.texts[ranking[0]] if ranking else ""
        row |= {f"{name}_correct": scores["hit_at_1"], f"{name}_rank": first_rank(ranking, question.grades)}
        row |= {f"{name}_scores": scores, f"{name}_ranking": [collection.ids[place] for place in ranking]}
    return mean_scores(predictions, name)


def _worst(predictions: Predictions) -> list[dict[str, Any]]:
    missed = (row for row in predictions if not row["tuned_correct"])
    worst = heapq.nsmallest(_WORST, missed, key=lambda row: row["tuned_scores"]["mrr"])
    return [{key: row[key] for key in ("line", "prompt", "tuned_rank", "bm25_rank", "tuned")} for row in worst]


def _open_others(options: Options, rows: Corpus) -> dict[str, tuple[Run, dict[str, Any]]]:
    """Each with its description."""
    others = {}
    for number, name in enumerate(options.against, 1):
        is_run = isinstance(name, str) and Path(name, "run.json").expanduser().is_file()
        require(is_run, f"--against: a retriever is held against other runs, and {name} is no run folder.")
        embedding_encoder(other := Run(name))
        width_of(other, options.dimensions, "--dimensions")
        seen = trained_prompts(other)
        described = {"name": other.folder.path.name, "kind": "run"}
        others[f"against_{number}"] = other, described | {"trained_on": seen is not None and rows.count_among(seen)}
    return others


def evaluate_retrieval(run: Run, data: DataModule, options: Options) -> Evaluation:
    for field in fields(options):
        is_fine = field.name in _FLAGS or getattr(options, field.name) in (field.default, [])
        require(is_fine, f"--{field.name} is for answers, and a retriever gives none. Remove it.")
    width_of(run, options.dimensions, "--dimensions")
    rows, results = unseen_rows(run, data, options.max_examples)
    others, collection, trained = _open_others(options, rows), Collection.of(rows), _trained_positives(run)
    predictions = [_prediction(question, collection, trained) for question in collection.questions]
    by = options.by or (_NOVELTY if len({row["row"].get(_NOVELTY) for row in predictions}) > 1 else None)
    if by:
        check_column(predictions, by)
    names = ["base"] * (not options.no_base) + ["tuned"] + ["export"] * bool(options.export)
    models = {n: EvaluatedModel(run, n, options.batch_size, options.export if n == "export" else None) for n in names}
    models |= {k: EvaluatedModel(o, "tuned", options.batch_size, title=own["name"]) for k, (o, own) in others.items()}

    results |= {"step": run.step, "weights": run.digest, "base": None, "prompted": None, "headline": HEADLINE}
    results |= {"rows": rows_digest(predictions), "sample": results["sample"] + collection.digest}
    results |= {"answered": len(predictions), "repeated_prompts": len(rows) - len(predictions)}
    results |= {"references": sum(len(row["references"]) for row in predictions), "passages": len(collection.ids)}
    results |= {"dimensions": options.dimensions} if options.dimensions else {}
    results["against"] = {"bm25": {"name": "BM25", "kind": "bm25"}} | {key: own for key, (_, own) in others.items()}
    update_status(run.folder, step=run.step)
    for name, model in models.items():
        rankings = by_embeddings(collection, StoredVectors(model, options.dimensions))
        results[name] = _score(name, rankings, collection, predictions)
        model.unload()
    results["bm25"] = _score("bm25", by_bm25(collection), collection, predictions)
    results["worst_queries"] = _worst(predictions)
    if by:
        results["by"] = {"column": by, "groups": grouped_scores(predictions, by, [*models, "bm25"], not options.by)}

    def changes(first: str, second: str) -> dict[str, dict[str, Any]]:
        pair = [Column(results[name], predictions, name) for name in (first, second)]
        return {name: difference(name, *pair).as_json() for name in (*MEANS, "hit_at_1")}

    compared = [name for name in (*models, "bm25") if name not in ("tuned", "export")]
    results["differences"] = {name: changes(name, "tuned") for name in compared}
    if options.export:
        results["exported"] = options.export.described(predictions, changes("tuned", "export"))
    return Evaluation(results, predictions)
