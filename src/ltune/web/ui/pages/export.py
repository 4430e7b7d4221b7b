"""Exporting a run, and downloading what it has written."""

import shlex

from fastapi import APIRouter
from fastapi.responses import FileResponse, Response, StreamingResponse

from ltune.errors import require
from ltune.export.formats import GGUF_TYPES
from ltune.web.ui import outputs
from ltune.web.ui.forms.flags import export_flags, export_formats
from ltune.web.ui.logs import without_tokens
from ltune.web.ui.site import Here, TheRun, Typed, attachment, url
from ltune.web.ui.workspace import argument

router = APIRouter()


@router.get("/run/export")
def exports(site: Here, run: TheRun) -> Response:
    downloads, formats = outputs.downloads(site.workspace, run), export_formats(run.gives_embeddings, run.is_retriever)
    return site.page("export", run=run, downloads=downloads, formats=formats, gguf_types=GGUF_TYPES)


@router.post("/run/export")
def export(site: Here, run: TheRun, texts: Typed, dry: bool = False) -> dict[str, str]:
    flags = export_flags(texts, export_formats(run.gives_embeddings, run.is_retriever))
    arguments = ["export", argument(run.name), *flags, *site.trust_flag]
    if not dry:
        site.check_loadable(run)
        site.submit(run, arguments)
    return {"go": url("/run/export", run), "command": shlex.join(["ltune", *arguments])}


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
