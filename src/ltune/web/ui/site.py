"""What every route shares: the folder and its helpers, and the templates."""

import json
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
from ltune.errors import require
from ltune.web.ui import commands, turns
from ltune.web.ui.chat import Chat
from ltune.web.ui.forms import fields, permissions
from ltune.web.ui.forms.configs import Parse
from ltune.web.ui.run_view import RunView, all_runs
from ltune.web.ui.wording import in_page_terms
from ltune.web.ui.worker import Worker
from ltune.web.ui.workspace import Workspace, argument

MAX_UPLOAD_BYTES = 512 * 2**20
COLOURS = 6
"""As many runs as a chart can tell apart."""
_PAGE = 25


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
        return HTMLResponse(self.part(template, **values))

    def part(self, template: str, **values: Any) -> str:
        return render(template, workspace=self.workspace, reworded=self.reworded, **values)

    def reworded(self, message: str) -> str:
        return in_page_terms(message, self.workspace.path)

    def check_loadable(self, run: RunView) -> None:
        """Other code of the user's stays unimported by itself, unless a command is given --trust_code."""
        _ = run.open().snapshot  # it refuses a run that has no weights
        require(
            self.trust_code or not run.open().written.model.trust_remote_code,
            f"This run has model.trust_remote_code, which runs code from the model's repository. {permissions.REMEDY}",
        )

    def serve(self, run: RunView) -> int:
        """Returns the port of its server. A second model on the GPU could end another run's work."""
        self.check_loadable(run)
        is_taken = any(other.is_busy for other in all_runs(self.workspace))
        return self.chat.load(run.folder.path, run.weights_changed, on_cpu=is_taken)

    def submit(self, run: RunView, arguments: list[str]) -> None:
        require(not run.is_being_swept, f"{run.name} belongs to a sweep that is at work. Wait for it, or stop it.")
        self.chat.close()  # its model would hold memory that the command needs
        commands.submit(self.workspace, run.folder, arguments, turns.wanted_gpus(arguments[0], run.settings))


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


def paged(rows: list[Any], page: int) -> tuple[list[Any], dict[str, int]]:
    """The rows of that page or of the nearest, and where they stand."""
    start = _PAGE * min(max(page, 0), max(len(rows) - 1, 0) // _PAGE)
    stop = min(start + _PAGE, len(rows))
    return rows[start:stop], {"page": start // _PAGE, "first": start + 1, "last": stop, "of": len(rows)}


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"}


def _duration(seconds: float) -> str:
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 1.5 * length:
            return f"{seconds / length:.{int(unit == 'h' and seconds < 10 * length)}f} {unit}"
    return f"{seconds:.0f} s"


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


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
_TEMPLATES.globals |= {"encodings": COMMON_ENCODINGS, "form": fields}
_TEMPLATES.filters |= {"size": partial(do_filesizeformat, binary=True), "duration": _duration, "ago": _ago}
_TEMPLATES.filters |= {"count": "{:,}".format, "shell": shlex.join, "json": _json, "argument": argument}


def render(template: str, **values: Any) -> str:
    """Half of a surrogate pair, from a file's name or its JSON, could not be sent."""
    return re.sub("[\ud800-\udfff]", "\ufffd", _TEMPLATES.get_template(f"{template}.html.jinja").render(values))


def problem(
    request: Request, status: int, title: str, message: str, by_field: dict[str, str] | None = None
) -> Response:
    """A page for a person who has followed a link, and JSON for the script."""
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(render("problem", workspace=None, title=title, message=message), status)
    errors = by_field or {"": message}
    return JSONResponse({"errors": {k: text.encode(errors="replace").decode() for k, text in errors.items()}}, status)
