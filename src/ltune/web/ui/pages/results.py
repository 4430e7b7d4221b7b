"""What came of a run: scores and rows, a comparison with others, a chat, and exports."""

import json
from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query
from fastapi.responses import FileResponse, Response, StreamingResponse
from fastapi.sse import EventSourceResponse
from pydantic import BaseModel

from ltune.errors import UserError, require
from ltune.export.formats import GGUF_TYPES, Format
from ltune.reports.charts import comparison_charts
from ltune.reports.comparison import compare
from ltune.reports.comparison_tables import comparison_tables
from ltune.reports.results import closing_table, evaluation_tables, headings, known_scores, validation_table
from ltune.run.evaluations import read_training_rows
from ltune.run.run import Run
from ltune.web.ui import outputs, permissions
from ltune.web.ui.form import Faults
from ltune.web.ui.logs import HUB_TOKEN, logged_warnings, without_tokens
from ltune.web.ui.run_view import RunView, all_runs
from ltune.web.ui.site import Here, Site, TheRun, Typed, argument, attachment, render, url

router = APIRouter()
_PAGE = 25
_COMPARED = 6
"""As many as the charts have colours."""
Names = Annotated[list[str], Query(default_factory=list)]


def _check_loadable(site: Site, run: RunView) -> None:
    """Other code of the user's stays unimported by itself, unless a command is given --trust_code."""
    _ = run.open().snapshot  # it refuses a run that has no weights
    require(
        site.trust_code or not run.open().written.model.trust_remote_code,
        f"This run has model.trust_remote_code, which runs code from the model's repository. {permissions.REMEDY}",
    )


@router.get("/run/results")
def results(site: Here, run: TheRun, which: str = "wrong", words: str = "", page: int = 0) -> Response:
    weights = run.open() if run.has_weights and not run.damage else None
    evaluation = weights and outputs.evaluation_of(weights)
    rows = outputs.worst_rows(evaluation, which, words) if evaluation else []
    start = _PAGE * min(max(page, 0), max(len(rows) - 1, 0) // _PAGE)
    return site.page(
        "results",
        run=run,
        evaluation=evaluation and evaluation.results,
        tables=evaluation_tables(evaluation.results, known_scores(weights)) if weights and evaluation else [],
        models={"tuned": "tuned"} | headings(evaluation.results) if evaluation else {},
        validation=[closing_table(weights), validation_table(weights, run.history)] if weights else [],
        training=weights and read_training_rows(weights),
        filters=outputs.ROW_FILTERS,
        which=which,
        words=words,
        rows=rows[start : start + _PAGE],
        paging={"page": start // _PAGE, "first": start + 1, "last": min(start + _PAGE, len(rows)), "of": len(rows)},
        files=site.workspace.data_files(),
    )


@router.post("/run/evaluate")
def evaluate(site: Here, run: TheRun, texts: Typed) -> dict[str, str]:
    _check_loadable(site, run)
    arguments = ["evaluate", argument(run.name)]
    if data := texts.get("data", "").strip():
        try:
            site.workspace.locate(data, "--data")
            require(site.workspace.has(data) or not data.startswith("{"), "Name a file or a Hub dataset.")
        except UserError as error:
            raise Faults({"data": str(error)}) from None
        encoding = texts.get("encoding")
        source = json.dumps({"path": data, "encoding": encoding}, ensure_ascii=False) if encoding else argument(data)
        arguments += ["--data", source]
    elif texts.get("encoding"):
        raise Faults({"encoding": "It is for a file that you name above. The validation rows keep their own."})
    if count := texts.get("max_examples", "").strip():
        if not (count.isascii() and count.isdecimal() and count.strip("0")):
            raise Faults({"max_examples": "Give a whole number above 0, or leave it empty for all rows."})
        arguments += ["--max_examples", count]
    site.submit(run, arguments + site.trust_flag)
    return {"go": url("/run/results", run)}


def _compared(site: Site, names: list[str]) -> list[RunView]:
    names = list(dict.fromkeys(names))
    require(2 <= len(names) <= _COMPARED, f"Tick from 2 to {_COMPARED} runs in the list to compare them.")
    runs = [RunView(site.workspace, site.workspace.run(name)) for name in names]
    for run in runs:
        require(not run.damage, str(run.damage))
    return runs


@router.get("/compare")
def curves(site: Here, path: Names) -> Response:
    runs = _compared(site, path)
    return site.page("compare", runs=runs, charts=comparison_charts({run.name: run.history for run in runs}))


@router.get("/compare/tables")
def comparison(site: Here, path: Names) -> dict[str, str]:
    views = _compared(site, path)
    with logged_warnings() as warnings:
        result = compare(runs := [Run(view.folder.path) for view in views])
    prefix = f"{site.workspace.path}/"
    if result["scores"]:
        result["rows"], *result["other_rows"] = (n.replace(prefix, "") for n in (result["rows"], *result["other_rows"]))
    tables = comparison_tables(result, [view.name for view in views], known_scores(*runs))
    return {"html": render("comparison", prefix=prefix, tables=tables, warnings=warnings, **result)}


class Message(BaseModel):
    role: Literal["user", "assistant"]
    content: str


class Turn(BaseModel):
    model: Literal["base", "tuned"]
    messages: list[Message]
    temperature: float = 0
    max_tokens: int = 256


@router.get("/run/chat")
def chat(site: Here, run: TheRun) -> Response:
    return site.page("chat", run=run)


@router.post("/run/chat")
def answer(site: Here, run: TheRun, turn: Turn) -> Response:
    _check_loadable(site, run)
    is_taken = any(other.is_busy for other in all_runs(site.workspace))  # a second model on the GPU could end that work
    port = site.chat.load(run.folder.path, run.weights_changed, on_cpu=is_taken)
    return EventSourceResponse(site.chat.answer(port, turn.model_dump()))


@router.get("/run/export")
def exports(site: Here, run: TheRun) -> Response:
    downloads = outputs.downloads(site.workspace, run)
    return site.page("export", run=run, downloads=downloads, formats=get_args(Format), gguf_types=GGUF_TYPES)


@router.post("/run/export")
def export(site: Here, run: TheRun, texts: Typed) -> dict[str, str]:
    _check_loadable(site, run)
    kind, size, repository = (texts.get(name, "").strip() for name in ("format", "gguf_type", "repo_id"))
    require(kind in get_args(Format) and size in ("", *GGUF_TYPES), "Choose a format and a type from the lists.")
    if HUB_TOKEN.search(repository) or repository.startswith("-"):
        raise Faults({"repo_id": "Give the repository's name, such as you/my-model. The token comes from HF_TOKEN."})
    options = ["--gguf_type", size] if size else []
    if repository:
        options += ["--repo_id", repository]
    if "allow_mismatch" in texts:
        options.append("--allow_mismatch")
    site.submit(run, ["export", argument(run.name), "--overwrite", "--format", kind, *options, *site.trust_flag])
    return {"go": url("/run/export", run)}


@router.get("/run/download")
def download(site: Here, run: TheRun, file: str) -> Response:
    found = outputs.downloads(site.workspace, run).get(file)
    require(found, f"{run.name} has no {file} to download.")
    assert found
    if found.path.is_dir():
        name = f"{run.folder.path.name}-{found.path.name}.zip"
        return StreamingResponse(outputs.zipped(found), media_type="application/zip", headers=attachment(name))
    if found.path == run.log:
        text = without_tokens(found.path.read_bytes().decode(errors="replace"))
        return Response(text, media_type="text/plain", headers=attachment(found.path.name))
    return FileResponse(found.path, media_type="application/octet-stream", headers=attachment(found.path.name))
