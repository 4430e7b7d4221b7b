"""A run's evaluations: their scores and rows, and starting another."""

import shlex

from fastapi import APIRouter
from fastapi.responses import Response

from ltune.errors import require
from ltune.reports.results import closing_table, evaluation_tables, headings, known_scores, rows_name, validation_table
from ltune.run.evaluations import read_training_rows
from ltune.web.ui import outputs
from ltune.web.ui.forms.flags import evaluation_flags, evaluation_options
from ltune.web.ui.pictures import RowPictures
from ltune.web.ui.site import Here, TheRun, Typed, paged, url
from ltune.web.ui.workspace import argument

router = APIRouter()


@router.get("/run/results")
def results(site: Here, run: TheRun, of: str = "", which: str = "", words: str = "", page: int = 0) -> Response:
    """Without the id of one, it shows the latest evaluation of the run's present weights."""
    weights = run.open() if run.has_weights and not run.damage else None
    kept = outputs.evaluations(site.workspace, weights) if weights else []
    chosen = next((each for each in kept if each.id == of), None) if of else outputs.latest(kept)
    require(chosen or not of, f"{run.name} no longer has that evaluation.")
    evaluation = outputs.with_rows(weights, chosen) if weights and chosen else None
    is_of_queries = bool(evaluation and outputs.is_of_queries(evaluation.results))
    filters = outputs.QUERY_FILTERS if is_of_queries else outputs.ROW_FILTERS
    which = which or next(iter(filters))
    rows, paging = paged(outputs.worst_rows(evaluation, which, words) if evaluation else [], page)
    scores = evaluation and evaluation.results | {"worst_queries": None}  # the rows begin with those
    return site.page(
        "results",
        run=run,
        kept=kept,
        chosen=evaluation and chosen,
        rows_name=rows_name,
        tables=evaluation_tables(scores, known_scores(weights)) if weights and scores else [],
        models={"tuned": "tuned"} | headings(evaluation.results) if evaluation else {},
        validation=[closing_table(weights), validation_table(weights, run.history)] if weights else [],
        training=weights and read_training_rows(weights),
        is_of_queries=is_of_queries,
        filters=filters,
        query={"of": of, "which": which, "words": words},
        rows=rows,
        pictures=RowPictures(site.workspace, run),
        paging=paging,
        options=evaluation_options(run.gives_embeddings),
        files=site.workspace.data_files(),
    )


@router.post("/run/evaluate")
def evaluate(site: Here, run: TheRun, texts: Typed, dry: bool = False) -> dict[str, str]:
    flags = evaluation_flags(texts, site.workspace, run.gives_embeddings)
    arguments = ["evaluate", argument(run.name), *flags, *site.trust_flag]
    if not dry:
        site.check_loadable(run)
        site.submit(run, arguments)
    return {"go": url("/run/results", run), "command": shlex.join(["ltune", *arguments])}
