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
from ltune.errors import UserError, require
from ltune.images.pictures import Picture
from ltune.web.ui.forms.configs import values_of
from ltune.web.ui.forms.fields import SOURCES
from ltune.web.ui.site import Here, Typed
from ltune.web.ui.workspace import with_paths

router = APIRouter()
_WATCHED_FILES = 200
_LIST_BYTES = 2**20


@router.put("/files")
async def upload(site: Here, request: Request, name: str) -> dict[str, str]:
    place = site.workspace.place_for(name)
    with writing(place), tempfile.TemporaryDirectory(prefix=".upload-", dir=site.workspace.path) as scratch:
        with (path := Path(scratch, "file")).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
        require(path.stat().st_size, f"{place.name} is empty.")
        return {"name": await run_in_threadpool(site.workspace.add, path, place)}


@router.get("/files/sheets")
def sheets(site: Here, name: str) -> list[str]:
    """None for what is no workbook. Reading its rows says why."""
    unreadable = (UserError, OSError, BadZipFile, KeyError, ElementTree.ParseError)
    with suppress(*unreadable), ZipFile(site.workspace.locate(name, "")) as book, book.open("xl/workbook.xml") as file:
        return [
            sheet.attrib["name"] for sheet in ElementTree.fromstring(file.read(_LIST_BYTES)).iterfind(".//{*}sheet")
        ]
    return []


@router.get("/files/picture")
def picture(site: Here, name: str) -> Response:
    """Small, and as the model sees it."""
    require(site.workspace.has_file(name), f"There is no image {name}.")
    _, _, text = Picture(str(site.workspace.locate(name, "An image"))).thumbnail().partition(",")
    return Response(base64.b64decode(text), media_type="image/jpeg")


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
