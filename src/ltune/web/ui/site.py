"""What every route shares: the folder and its helpers, and the templates."""

import re
import shlex
import time
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from fastapi import Depends, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined

from ltune.data.reading.folders import SUFFIXES
from ltune.errors import require
from ltune.web.ui.analyst import Analyst
from ltune.web.ui.chat import Chat
from ltune.web.ui.home import Home
from ltune.web.ui.status import Status

MAX_UPLOAD_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Site:
    home: Home
    trust_code: bool
    analyst: Analyst
    chat: Chat

    def page(self, template: str, **values: Any) -> HTMLResponse:
        return HTMLResponse(render(template, home=self.home, **values))

    def submit(self, run: Status, arguments: list[str]) -> None:
        require(not run.is_locked, f"{run.name} is training. Wait for it, or stop it.")
        self.chat.close()  # its model would hold memory that the job needs
        run.job.submit(self.home, arguments)


def _site(request: Request) -> Site:
    return request.app.state.site


Here = Annotated[Site, Depends(_site)]


def _run(site: Here, path: str) -> Status:
    return Status(site.home, site.home.run(path))


async def _texts(request: Request) -> dict[str, str]:
    return {name: value for name, value in (await request.form(max_files=0)).items() if isinstance(value, str)}


TheRun = Annotated[Status, Depends(_run)]
Typed = Annotated[dict[str, str], Depends(_texts)]


def url(route: str, run: Status | None = None, **query: Any) -> str:
    return f"{route}?{urlencode(({'path': run.name} if run else {}) | query, doseq=True, errors='replace')}".rstrip("?")


def argument(name: str) -> str:
    """A path that no parser takes for a flag."""
    return f"./{name}" if name.startswith("-") else name


def attachment(name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(name, safe='', errors='replace')}"}


def _size(count: float) -> str:
    power = max((int(count).bit_length() - 1) // 10, 0)
    amount = count / 1024**power
    return f"{amount:,.{int(power > 0 and amount < 100)}f} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"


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
_TEMPLATES.filters |= {"size": _size, "duration": _duration, "ago": _ago, "count": "{:,}".format, "shell": shlex.join}
_TEMPLATES.filters["argument"] = argument


def render(template: str, **values: Any) -> str:
    """Half of a surrogate pair, from a file's name or its JSON, could not be sent."""
    return re.sub("[\ud800-\udfff]", "\ufffd", _TEMPLATES.get_template(f"{template}.html.jinja").render(values))


def problem(request: Request, status: int, title: str, message: str, **by_field: str) -> Response:
    """A page for a person who has followed a link, and JSON for the script."""
    if "text/html" in request.headers.get("accept", ""):
        return HTMLResponse(render("problem", home=None, title=title, message=message), status)
    errors = by_field or {"": message}
    return JSONResponse({"errors": {k: text.encode(errors="replace").decode() for k, text in errors.items()}}, status)
