"""Data files: adding one, and what a page needs to know of one without reading its rows."""

import base64
import tempfile
from contextlib import suppress
from itertools import islice
from pathlib import Path
from xml.etree import ElementTree
from zipfile import BadZipFile, ZipFile

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from ltune.atomic import writing
from ltune.data.reading.folders import some_of
from ltune.errors import UserError, require
from ltune.images.pictures import Picture
from ltune.web.ui.forms.configs import values_of
from ltune.web.ui.forms.fields import SOURCES
from ltune.web.ui.pictures import RowPictures
from ltune.web.ui.run_view import all_inputs
from ltune.web.ui.site import Here, TheRun, Typed
from ltune.web.ui.unpacking import unpack
from ltune.web.ui.workspace import Workspace, with_paths

router = APIRouter()
_WATCHED_FILES = 200
_LIST_BYTES = 2**20


def _add_folder(workspace: Workspace, upload: Path, is_zip: bool, place: Path) -> dict[str, str]:
    try:
        left_out = unpack(upload, is_zip, folder := upload.with_name("folder"))
    except UserError as error:
        raise UserError(f"{place.name}{'.zip' * is_zip}: {error}") from None
    note = f"Left out, since ltune reads no such files: {some_of(left_out)}." if left_out else ""
    return {"name": workspace.add_folder(folder, place), "left_out": note}


@router.put("/files")
async def upload(site: Here, request: Request, name: str, folder: bool = False) -> dict[str, str]:
    """A folder, and a zip file of one, appear whole or not at all."""
    workspace, is_zip = site.workspace, not folder and name.lower().endswith(".zip")
    inputs = await run_in_threadpool(all_inputs, workspace)
    place = workspace.place_for(name[: -4 if is_zip else None], inputs, is_folder=folder or is_zip)
    with writing(place), tempfile.TemporaryDirectory(prefix=".upload-", dir=workspace.path) as scratch:
        with (path := Path(scratch, "file")).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
        require(path.stat().st_size, f"{place.name} is empty.")
        if folder or is_zip:
            return await run_in_threadpool(_add_folder, workspace, path, is_zip, place)
        return {"name": await run_in_threadpool(workspace.add, path, place)}


@router.get("/files/sheets")
def sheets(site: Here, name: str) -> list[str]:
    """None for what is no workbook. Reading its rows says why."""
    unreadable = (UserError, OSError, BadZipFile, KeyError, ElementTree.ParseError)
    with suppress(*unreadable), ZipFile(site.workspace.locate(name, "")) as book, book.open("xl/workbook.xml") as file:
        return [
            sheet.attrib["name"] for sheet in ElementTree.fromstring(file.read(_LIST_BYTES)).iterfind(".//{*}sheet")
        ]
    return []


def _thumbnail(picture: Picture) -> Response:
    """Small, and as the model sees it."""
    return Response(base64.b64decode(picture.thumbnail().partition(",")[2]), media_type="image/jpeg")


@router.get("/files/picture")
def picture(site: Here, name: str) -> Response:
    require(site.workspace.has_file(name), f"There is no image {name}.")
    return _thumbnail(Picture(str(site.workspace.locate(name, "An image"))))


@router.get("/run/picture")
def held_picture(site: Here, run: TheRun, digest: str) -> Response:
    """A config may name any folder as its cache, so only a file whose content has that digest is shown."""
    path = RowPictures(site.workspace, run).held(digest)
    require(path and Picture(str(path)).digest == digest, "That image is no longer in the cache. Evaluate again.")
    return _thumbnail(Picture(str(path)))


@router.post("/files/changed")
def changed(site: Here, texts: Typed) -> list[str]:
    """It differs once a file that the form names has been saved again."""
    found = list[str]()

    def note(_: str, name: str) -> str:
        with suppress(OSError, ValueError):
            paths = filter(site.workspace.holds, islice(site.workspace.matches(name), _WATCHED_FILES))
            found.extend(str(path.stat().st_ctime_ns) for path in paths)
        return name

    with suppress(UserError):
        with_paths(values_of({name: texts.get(name, "") for name in SOURCES}, site.workspace.has), note)
    return found
