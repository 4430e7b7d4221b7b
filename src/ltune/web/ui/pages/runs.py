"""The list of runs, one run's progress, and stopping, resuming, renaming and deleting it."""

import math
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from fastapi import APIRouter
from fastapi.responses import Response

from ltune.errors import UserError, require
from ltune.reports.charts import comparison_charts, run_charts
from ltune.reports.rollouts import answers_table, watched
from ltune.run.rollouts import read_rollouts
from ltune.run.status import request_stop
from ltune.web.ui import tidying, turns
from ltune.web.ui.forms import kinds, resuming
from ltune.web.ui.forms.fields import Faults
from ltune.web.ui.run_view import RunView, all_runs
from ltune.web.ui.site import COLOURS, Here, TheRun, Typed, url

router = APIRouter()


def _score(part: str) -> Callable[[RunView], float | None]:
    return lambda run: (shown := run.winner or run).last(shown.headline(part).column)


_COLUMNS: dict[str, Callable[[RunView], Any]] = {
    "name": lambda run: [
        part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", run.name.casefold())
    ],
    "state": lambda run: run.state,
    "progress": lambda run: shown.reached / shown.total if (shown := run.winner or run).total else None,
    "train": _score("train"),
    "val": _score("val"),
    "changed": lambda run: -run.changed,
}


@router.get("/")
def listing(site: Here, sort: str = "") -> Response:
    """`sort` is a column, after a minus for the other way round. Runs that have no value there come last."""
    runs = all_runs(site.workspace)
    queue = [run.name for run in runs if run.state == "queued"]
    if value := _COLUMNS.get(sort.removeprefix("-")):
        blank = [
            run for run in runs if (found := value(run)) is None or (isinstance(found, float) and math.isnan(found))
        ]
        runs = sorted((run for run in runs if run not in blank), key=value, reverse=sort.startswith("-")) + blank
    return site.page("runs", runs=runs, sort=sort, queue=queue)


def _furthest(sweep: RunView) -> list[RunView]:
    return sorted(sweep.trials, key=lambda trial: (trial.state != "winner", -trial.reached))[:COLOURS]


@router.get("/run")
def progress(site: Here, run: TheRun) -> Response:
    ahead, command = [], None
    if run.status and run.state == "queued":
        ahead = [RunView(site.workspace, path) for path in turns.ahead_of(site.workspace, run.status)]
    if run.grid:
        drawn = _furthest(run)
        charts = comparison_charts({trial.name: trial.history for trial in drawn})
        return site.page("sweep", run=run, ahead=ahead, drawn=drawn, charts=charts)
    if run.state in ("stopped", "failed"):
        with suppress(UserError):  # pressing the button says why
            command = ["ltune", *resuming.arguments(run, {}, site.workspace, trust_code=True)]
    charts = run_charts(run.history, run.record.baseline) if run.record else []
    return site.page("run", run=run, charts=charts, ahead=ahead, resuming=command)


@router.get("/run/rollouts")
def rollouts(site: Here, run: TheRun, step: str = "") -> Response:
    for path in (run.folder.rollouts, run.folder.watched):
        require(site.workspace.holds(path), f"{path} leads outside {site.workspace.path}.")
    groups = read_rollouts(run.folder.rollouts, int(step) if step.isdecimal() else run.reached)
    return site.page("rollouts", run=run, watched=watched(run.folder), groups=groups, table=answers_table, step=step)


@router.post("/run/stop")
def stop(run: TheRun, at_once: bool = False) -> dict[str, str]:
    require(not run.is_being_swept, "A trial stops only with its whole sweep. Stop that on its page.")
    request_stop(run.folder, at_once)
    return {"go": url("/run", run)}


@router.get("/run/resume")
def changes(site: Here, run: TheRun) -> Response:
    require(not run.damage, str(run.damage))
    require(run.can_resume and not run.grid, f"{run.name} cannot be resumed by itself. Its page says how to go on.")
    own = resuming.objective_fields(run)
    return site.page(
        "resume", run=run, texts=resuming.suggested(run), shown=[], others=resuming.OTHERS, own=own, kinds=kinds
    )


@router.post("/run/resume")
def resume(site: Here, run: TheRun, texts: Typed, dry: bool = False) -> dict[str, str]:
    arguments = resuming.arguments(run, texts, site.workspace, site.trust_code)
    if not dry:
        site.submit(run, arguments)
    return {"go": url("/run", run), "command": shlex.join(["ltune", *arguments])}


@router.get("/run/rename")
def naming(site: Here, run: TheRun) -> Response:
    return site.page("rename", run=run)


@router.post("/run/rename")
def rename(site: Here, run: TheRun, texts: Typed) -> dict[str, str]:
    try:
        require(name := texts.get("name", "").strip(), "Give it a name.")
        path = site.workspace.run_place(name)
        if path != run.folder.path:
            tidying.rename(run, path, site.workspace)
    except (UserError, OSError) as error:
        raise Faults({"name": str(error)}) from None
    return {"go": url("/run", RunView(site.workspace, path))}


@router.get("/run/delete")
def confirmation(site: Here, run: TheRun) -> Response:
    try:
        return site.page("delete", run=run, removal=tidying.removal(run, site.workspace), obstacle=None)
    except UserError as error:
        return site.page("delete", run=run, removal=None, obstacle=str(error))


@router.post("/run/delete")
def delete(site: Here, run: TheRun) -> dict[str, str]:
    site.chat.close()  # or its weights would stay on the disk
    tidying.delete(run, site.workspace)
    return {"go": "/"}
