"""What every route shares: the folder and its helpers, and the templates."""

import re
import shlex
import time
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined
from jinja2.filters import do_filesizeformat

from ltune.data.reading.folders import SUFFIXES
from ltune.data.reading.text_files import COMMON_ENCODINGS
from ltune.web.ui import commands
from ltune.web.ui.chat import Chat
from ltune.web.ui.form import Parse
from ltune.web.ui.run_view import RunView
from ltune.web.ui.worker import Worker
from ltune.web.ui.workspace import Workspace

MAX_UPLOAD_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Site:
    workspace: Workspace
    trust_code: bool
    parse: Parse
    worker: Worker
    chat: Chat

    @property
    def trust_flag(self) -> list[str]:
        """For the commands that load a run."""
        return ["--trust_code"] if self.trust_code else []

    def page(self, template: str, **values: Any) -> HTMLResponse:
        return HTMLResponse(render(template, workspace=self.workspace, trust_flag=self.trust_flag, **values))

    def submit(self, run: RunView, arguments: list[str]) -> None:
        self.chat.close()  # its model would hold memory that the command needs
        commands.submit(self.workspace, run.folder, arguments)


def _site(request: Request) -> Site:
    return request.app.state.site


Here = Annotated[Site, Depends(_site)]


def _run(site: Here, path: str) -> RunView:
    return RunView(site.workspace, site.workspace.run(path))


async def _texts(request: Request) -> dict[str, str]:
    return {name: value for name, value in (await request.form(max_files=0)).items() if isinstance(value, str)}


TheRun = Annotated[RunView, Depends(_run)]
Typed = Annotated[dict[str, str], Depends(_texts)]


def url(route: str, run: RunView | None = None, **query: Any) -> str:
    return f"{route}?{urlencode(({'path': run.name} if run else {}) | query, doseq=True, errors='replace')}".rstrip("?")


def argument(name: str) -> str:
    """A path that no parser takes for a flag."""
    return f"./{name}" if name.startswith("-") else name


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"}


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.{int(unit == 'h' and seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"


def _ago(moment: float) -> str:
    return f"{_duration(seconds)} ago" if (seconds := time.time() - moment) >= 90 else "just now"


_TEMPLATES = Environment(
    loader=ChoiceLoader([PackageLoader("ltune.web.ui"), PackageLoader("ltune.reports", ".")]),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
    undefined=StrictUndefined,
)
_TEMPLATES.globals |= {"url": url, "argument": argument, "suffixes": SUFFIXES, "limit": MAX_UPLOAD_BYTES}
_TEMPLATES.globals["encodings"] = COMMON_ENCODINGS
_TEMPLATES.filters |= {"size": partial(do_filesizeformat, binary=True), "duration": _duration, "ago": _ago}
_TEMPLATES.filters |= {"count": "{:,}".format, "shell": shlex.join, "argument": argument}


def render(template: str, **values: Any) -> str:
    """Half of a surrogate pair, from a file's name or its JSON, could not be sent."""
    return re.sub("[\ud800-\udfff]", "\ufffd", _TEMPLATES.get_template(f"{template}.html.jinja").render(values))


def problem(request: Request, status: int, title: str, message: str, **by_field: str) -> Response:
    """A page for a person who has followed a link, and JSON for the script."""
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(render("problem", workspace=None, title=title, message=message), status)
    errors = by_field or {"": message}
    return JSONResponse({"errors": {k: text.encode(errors="replace").decode() for k, text in errors.items()}}, status)
