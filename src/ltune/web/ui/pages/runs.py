"""The list of runs, one run's progress, and stopping and resuming it."""

from fastapi import APIRouter
from fastapi.responses import Response

from ltune.config.files import read_config, read_yaml
from ltune.errors import UserError, require
from ltune.reports.charts import run_charts
from ltune.web.ui import permissions
from ltune.web.ui.site import Here, TheRun, argument, url
from ltune.web.ui.status import Status, all_runs

router = APIRouter()


def _resuming(run: Status) -> list[str]:
    name = argument(run.name)
    return ["fit", "--config", f"{name}/config.yaml", "--output_dir", name, "--ckpt_path", "last"]


@router.get("/")
def listing(site: Here) -> Response:
    return site.page("runs", runs=all_runs(site.home))


@router.get("/run")
def progress(site: Here, run: TheRun) -> Response:
    ahead = []
    if run.state == "queued" and (mine := run.last_job):
        busy = (other for other in all_runs(site.home) if other.is_busy and other.name != run.name)
        ahead = [o for o in busy if not (o.state == "queued" and o.last_job and o.last_job.queued > mine.queued)]
    charts = run_charts(run.history, run.record.baseline) if run.record else []
    log = "" if run.damage else run.job.output()
    return site.page("run", run=run, charts=charts, ahead=ahead, log=log, resuming=["ltune", *_resuming(run)])


@router.post("/run/stop")
def stop(run: TheRun, at_once: bool = False) -> dict[str, str]:
    run.stop(at_once)
    return {"go": url("/run", run)}


@router.post("/run/resume")
def resume(site: Here, run: TheRun) -> dict[str, str]:
    require(not run.damage, str(run.damage))
    config, trainer = read_config(run.folder.config), read_yaml(run.folder.config).get("trainer", {})
    for reason in [] if site.trust_code else permissions.code_in(config, trainer).values():
        raise UserError(f"{reason} {permissions.REMEDY}")
    site.submit(run, _resuming(run))
    return {"go": url("/run", run)}
