"""Runs side by side: curves, settings, scores, and the rows on which they disagree."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import Response

from ltune.errors import require
from ltune.reports.charts import comparison_charts
from ltune.reports.comparison import compare
from ltune.reports.comparison_tables import comparison_tables
from ltune.reports.excerpts import marked
from ltune.reports.results import known_scores
from ltune.run.run import Run
from ltune.scores.retrieval import HEADLINE
from ltune.web.ui.logs import logged_warnings
from ltune.web.ui.pictures import RowPictures
from ltune.web.ui.run_view import RunView
from ltune.web.ui.site import COLOURS, Here, Site, paged

router = APIRouter()
Names = Annotated[list[str], Query(default_factory=list)]


def _compared(site: Site, names: list[str]) -> list[RunView]:
    names = list(dict.fromkeys(names))
    require(2 <= len(names) <= COLOURS, f"Tick from 2 to {COLOURS} runs in the list to compare them.")
    runs = [RunView(site.workspace, site.workspace.run(name)) for name in names]
    for run in runs:
        require(not run.damage, str(run.damage))
    return runs


@router.get("/compare")
def curves(site: Here, path: Names, data: str = "", by: str = "", page: int = 0) -> Response:
    runs, query = _compared(site, path), {"data": data, "by": by, "page": page}
    charts = comparison_charts({run.name: run.history for run in runs})
    return site.page("compare", runs=runs, charts=charts, query=query, files=site.workspace.data_files())


@router.get("/compare/tables")
def comparison(site: Here, path: Names, data: str = "", by: str = "", page: int = 0) -> dict[str, str]:
    views, file = (
        _compared(site, path),
        str(site.workspace.from_here(data)) if data and site.workspace.has(data) else data,
    )
    with logged_warnings() as warnings:
        result = compare(runs := [Run(view.folder.path) for view in views], file or None, by or None)
    prefix, names = f"{site.workspace.path}/", [view.name for view in views]
    if result["scores"]:
        result["rows"], *result["other_rows"] = (n.replace(prefix, "") for n in (result["rows"], *result["other_rows"]))
    tables = comparison_tables(result | {"disagreements": [], "other_rows": []}, names, known_scores(*runs))
    rows, paging = paged(result["disagreements"], page)
    values = {"tables": tables, "warnings": warnings, "rows": rows, "paging": paging, "marked": marked}
    values |= {"pictures": RowPictures(site.workspace, views[0]), "is_of_queries": HEADLINE in result["scores"]}
    return {"html": site.part("comparison", result=result, names=names, query={"data": data, "by": by}, **values)}
