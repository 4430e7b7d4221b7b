"""What came of a run: scores and rows, a comparison with others, a chat, and exports."""

from typing import Annotated, Literal, get_args

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, Response, StreamingResponse
from pydantic import BaseModel

from ltune.config.files import read_config
from ltune.errors import UserError, require
from ltune.exporting.formats import GGUF_TYPES, Format
from ltune.reports.charts import comparison_charts
from ltune.reports.results import evaluation_tables, read_evaluation, read_training_rows, validation_table
from ltune.web.ui import outputs, permissions
from ltune.web.ui.form import Faults
from ltune.web.ui.jobs import has_token, without_tokens
from ltune.web.ui.site import Here, Site, TheRun, Typed, argument, attachment, render, url
from ltune.web.ui.status import Status, all_runs, changed_at

router = APIRouter()
_PAGE = 25
_COMPARED = 6
"""As many as the charts have colours."""
Names = Annotated[list[str], Query(default_factory=list)]


def _check_loadable(site: Site, run: Status) -> None:
    """Other code of the user's stays unimported by itself, unless a command is given --trust_code."""
    require(not run.damage, str(run.damage))
    require(run.has_weights, f"{run.name} has saved no weights yet.")
    require(
        site.trust_code or not read_config(run.folder.config).model.trust_remote_code,
        f"This run has model.trust_remote_code, which runs code from the model's repository. {permissions.REMEDY}",
    )


@router.get("/run/results")
def results(site: Here, run: TheRun, which: str = "wrong", words: str = "", page: int = 0) -> Response:
    weights = outputs.Weights(run) if run.has_weights and not run.damage else None
    evaluation = weights and read_evaluation(weights)
    rows = outputs.worst_rows(run, which, words) if evaluation and evaluation["answered"] else []
    start = _PAGE * min(max(page, 0), max(len(rows) - 1, 0) // _PAGE)
    return site.page(
        "results",
        run=run,
        evaluation=evaluation,
        tables=evaluation_tables(evaluation) if evaluation else [],
        validation=validation_table(weights, run.history) if weights else [],
        training=weights and read_training_rows(weights),
        filters=outputs.ROW_FILTERS,
        which=which,
        words=words,
        rows=rows[start : start + _PAGE],
        paging={"page": start // _PAGE, "first": start + 1, "last": min(start + _PAGE, len(rows)), "of": len(rows)},
        files=site.home.data_files(),
        trust_code=site.trust_code,
    )


@router.post("/run/evaluate")
def evaluate(site: Here, run: TheRun, texts: Typed) -> dict[str, str]:
    _check_loadable(site, run)
    arguments = ["evaluate", argument(run.name)]
    if data := texts.get("data", "").strip():
        try:
            require(not data.startswith("{"), "Name a file or a Hub dataset.")
            site.home.locate(data, "--data")
        except UserError as error:
            raise Faults({"data": str(error)}) from None
        arguments += ["--data", argument(data)]
    if count := texts.get("max_examples", "").strip():
        if not (count.isascii() and count.isdecimal() and count.strip("0")):
            raise Faults({"max_examples": "Give a whole number above 0, or leave it empty for all rows."})
        arguments += ["--max_examples", count]
    site.submit(run, arguments + ["--trust_code"] * site.trust_code)
    return {"go": url("/run/results", run)}


def _compared(site: Site, names: list[str]) -> list[Status]:
    names = list(dict.fromkeys(names))
    require(2 <= len(names) <= _COMPARED, f"Tick from 2 to {_COMPARED} runs in the list to compare them.")
    runs = [Status(site.home, site.home.run(name)) for name in names]
    for run in runs:
        require(not run.damage, str(run.damage))
    return runs


@router.get("/compare")
def compare(site: Here, path: Names) -> Response:
    runs = _compared(site, path)
    return site.page("compare", runs=runs, charts=comparison_charts({run.name: run.history for run in runs}))


@router.get("/compare/tables")
async def comparison(site: Here, request: Request, path: Names) -> dict[str, str]:
    names = [run.name for run in _compared(site, path)]
    result = await site.analyst.ask(request.is_disconnected, "compare", names)
    return {"html": render("comparison", prefix=f"{site.home.path}/", **result)}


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
    changed = max(map(changed_at, (run.folder.record, run.folder.last)))
    is_taken = any(other.is_busy for other in all_runs(site.home))  # a second model on the GPU could end that work
    address = site.chat.load(run.folder.path, changed, on_cpu=is_taken)
    return StreamingResponse(site.chat.answer(address, turn.model_dump()), media_type="text/event-stream")


@router.get("/run/export")
def exports(site: Here, run: TheRun) -> Response:
    downloads = outputs.downloads(site.home, run)
    return site.page("export", run=run, downloads=downloads, formats=get_args(Format), gguf_types=GGUF_TYPES)


@router.post("/run/export")
def export(site: Here, run: TheRun, texts: Typed) -> dict[str, str]:
    _check_loadable(site, run)
    kind, size, repository = (texts.get(name, "").strip() for name in ("format", "gguf_type", "repo_id"))
    require(kind in get_args(Format) and size in ("", *GGUF_TYPES), "Choose a format and a type from the lists.")
    if has_token(repository) or repository.startswith("-"):
        raise Faults({"repo_id": "Give the repository's name, such as you/my-model. The token comes from HF_TOKEN."})
    options = ["--gguf_type", size] * bool(size) + ["--repo_id", repository] * bool(repository)
    site.submit(run, ["export", argument(run.name), "--overwrite", "--format", kind, *options])
    return {"go": url("/run/export", run)}


@router.get("/run/download")
def download(site: Here, run: TheRun, file: str) -> Response:
    found = outputs.downloads(site.home, run).get(file)
    require(found, f"{run.name} has no {file} to download.")
    assert found
    if found.path.is_dir():
        name = f"{run.folder.path.name}-{found.path.name}.zip"
        return StreamingResponse(outputs.zipped(found), media_type="application/zip", headers=attachment(name))
    if found.path == run.job.log:
        text = without_tokens(found.path.read_bytes().decode(errors="replace"))
        return Response(text, media_type="text/plain", headers=attachment(found.path.name))
    return FileResponse(found.path, media_type="application/octet-stream", headers=attachment(found.path.name))
