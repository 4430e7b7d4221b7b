"""The list of runs, one run's progress, and stopping and resuming it."""

from fastapi import APIRouter
from fastapi.responses import Response

from ltune.errors import UserError, require
from ltune.reports.charts import run_charts
from ltune.run.config_file import read_config, read_values
from ltune.run.status import request_stop
from ltune.web.ui import commands, permissions
from ltune.web.ui.run_view import RunView, all_runs
from ltune.web.ui.site import Here, TheRun, argument, url

router = APIRouter()


def _resuming(run: RunView) -> list[str]:
    name = argument(run.name)
    return ["fit", "--config", f"{name}/config.yaml", "--output_dir", name, "--ckpt_path", "last"]


@router.get("/")
def listing(site: Here) -> Response:
    return site.page("runs", runs=all_runs(site.workspace))


@router.get("/run")
def progress(site: Here, run: TheRun) -> Response:
    ahead = []
    if run.status and run.state == "queued":
        ahead = [RunView(site.workspace, path) for path in commands.ahead_of(site.workspace, run.status)]
    charts = run_charts(run.history, run.record.baseline) if run.record else []
    return site.page("run", run=run, charts=charts, ahead=ahead, resuming=["ltune", *_resuming(run)])


@router.post("/run/stop")
def stop(run: TheRun, at_once: bool = False) -> dict[str, str]:
    request_stop(run.folder, at_once)
    return {"go": url("/run", run)}


@router.post("/run/resume")
def resume(site: Here, run: TheRun) -> dict[str, str]:
    require(not run.damage, str(run.damage))
    config, trainer = read_config(run.folder.config), read_values(run.folder.config).get("trainer", {})
    for reason in [] if site.trust_code else permissions.code_in(config, trainer).values():
        raise UserError(f"{reason} {permissions.REMEDY}")
    site.submit(run, _resuming(run))
    return {"go": url("/run", run)}
