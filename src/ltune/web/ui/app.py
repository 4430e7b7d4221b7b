"""The routes, behind the token and the guards."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import FileResponse, Response
from fastapi.staticfiles import StaticFiles
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from ltune import reports
from ltune.errors import UserError, described
from ltune.web.guards import Guard
from ltune.web.ui.access import Access
from ltune.web.ui.chat import Chat
from ltune.web.ui.forms.configs import Parse
from ltune.web.ui.forms.fields import Faults
from ltune.web.ui.pages import chat, compare, export, files, new, results, runs, search
from ltune.web.ui.site import MAX_UPLOAD_BYTES, Site, problem
from ltune.web.ui.worker import Worker
from ltune.web.ui.workspace import Workspace


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return problem(request, error.status_code, error.detail, "The request does not match any page here.")
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        return problem(request, 400, "That cannot be shown", f"{fault['loc'][-1]}: {fault['msg']}.")
    if not isinstance(error, UserError):  # the server goes on to print its traceback
        message = f"{described(error)}\nThe terminal of `ltune ui` has the details."
        return problem(request, 500, "Something went wrong", message)
    site, faults = request.app.state.site, error.by_field if isinstance(error, Faults) else {}
    by_field = {name: site.reworded(text) for name, text in faults.items()}
    return problem(request, 400, "That cannot be shown", site.reworded(str(error)), by_field)


def build_app(folder: Path, token: str, parse: Parse, host: str = "127.0.0.1", trust_code: bool = False) -> ASGIApp:
    workspace = Workspace(folder)
    site = Site(workspace, trust_code, parse, Worker(workspace.path), Chat(workspace.path, trust_code))

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        yield
        site.worker.child.kill()
        site.chat.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None)
    app.state.site = site
    for module in (new, files, runs, results, compare, chat, search, export):
        app.include_router(module.router)
    app.get("/static/charts.css")(lambda: FileResponse(Path(reports.__file__).with_name("charts.css")))
    app.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    for kind in (UserError, HTTPException, RequestValidationError, Exception):
        app.add_exception_handler(kind, _explain)
    return Guard(Access(app, token), host, MAX_UPLOAD_BYTES)
