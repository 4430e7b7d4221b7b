"""The form for a new run or sweep: its preview, and the three things that it can become."""

import shlex
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from ltune.atomic import write_text
from ltune.config import Config
from ltune.config.data import ROLES
from ltune.config.files import dump_yaml
from ltune.config.presets import FOLDER, presets
from ltune.errors import UserError, require
from ltune.run.folder import RunFolder
from ltune.sweep.grid import spelled
from ltune.web.ui.forms import grid, kinds, origins, permissions
from ltune.web.ui.forms.configs import config_of, faults_of, values_of
from ltune.web.ui.forms.fields import Faults, Texts, fields
from ltune.web.ui.run_view import RunView, all_inputs, all_runs
from ltune.web.ui.site import Here, Site, Typed, attachment, url
from ltune.web.ui.workspace import Workspace, argument, stem_of

router = APIRouter()
_SHORT_ROWS = str(FOLDER / "data" / "quickstart_train.jsonl")
_LISTED_RUNS = 50
_MINED_COLUMNS = {"query": "query", "positive": "pos", "negative": "neg"}


class _Plan(NamedTuple):
    values: dict[str, Any]
    first: dict[str, Any]
    """Those of a sweep's first trial, or else the same."""
    config: Config
    """Of `first`."""
    sweep: grid.Grid | None

    def arguments(self, file: str) -> list[str]:
        return ["sweep", "--config", file, *self.sweep.flags] if self.sweep else ["fit", "--config", file]


def _checked(site: Site, texts: Texts) -> _Plan:
    def check(values: dict[str, Any]) -> Config:
        permissions.check(config := config_of(values), values, site.workspace, site.trust_code)
        if sweep and not (config.data.val or config.data.val_size):
            raise Faults(
                {"data.val_size": "A sweep chooses by validation. Hold out some rows, or name a file of them."}
            )
        return config

    values, sweep = values_of(texts, site.workspace.has), grid.Grid.of_texts(texts)
    first = sweep.checked(values, texts, check) if sweep else values
    return _Plan(values, first, check(first), sweep)


def _usual_name(workspace: Workspace, model: str, time: str) -> str:
    return f"{model}-{time}" if workspace.path.name == "runs" else f"runs/{model}-{time}"


def _folder_for(plan: _Plan, workspace: Workspace) -> Path:
    model = Path(plan.config.model.name_or_path).name + ("-sweep" if plan.sweep else "")
    name = plan.config.output_dir or _usual_name(workspace, model, f"{datetime.now():%Y%m%d-%H%M%S}")
    try:
        path = workspace.run_place(name)
        require(RunView(workspace, path).is_free, f"{name} is taken. Choose another name.")
    except (UserError, OSError) as error:
        raise Faults({"output_dir": str(error)}) from None
    return path


@router.get("/new")
async def page(site: Here, preset: str = "", path: str = "", weights: bool = False) -> Response:
    site.worker.warm_up()  # while the user reads the form

    def build() -> Response:
        workspace, texts = site.workspace, origins.BLANK
        source = RunView(workspace, workspace.run(path)) if path else None
        if source:
            texts = (origins.from_weights if weights else origins.from_run)(source, workspace)
        elif preset:
            texts = origins.from_preset(preset, workspace)
        runs = [run.winner or run for run in all_runs(workspace)[:_LISTED_RUNS]]
        if source and all(run.name != source.name for run in runs):
            runs.insert(0, source)
        return site.page(
            "new",
            texts=texts,
            shown=[],
            roles=ROLES,
            kinds=kinds,
            first_model=origins.BLANK["model.name_or_path"],
            grid=grid,
            usual_name=_usual_name(workspace, "<model>", "<time>"),
            source=source,
            preset=preset,
            is_next_stage=bool(source and weights),
            presets=presets().values(),
            runs=[run for run in runs if run.settings or run is source],
            files=workspace.data_files(),
            carried=permissions.CARRIED_BYTES,
        )

    return await run_in_threadpool(build)


@router.post("/new/rows")
async def rows(site: Here, request: Request, texts: Typed) -> dict[str, Any]:
    """It goes by the source alone, so that rows show while other fields are still wrong."""
    own = {name: text for name, text in texts.items() if name.startswith(("data.train.", "model.cache_dir"))}
    own |= {name: texts.get(name, "") for name in ("data.train", "data.streaming")}
    plan = await run_in_threadpool(_checked, site, origins.BLANK | own | {"data.val_size": ""})
    try:
        table = await site.worker.ask(request, "rows", plan.config)
    except UserError as error:
        raise faults_of(error, "data.train") from None
    roles = plan.config.data.sources("train")[0].columns
    return {"html": site.part("rows", table=table, roles=roles), "columns": table["columns"]}


@router.post("/new/model")
async def model(site: Here, request: Request, texts: Typed) -> dict[str, Any]:
    """What the model needs whatever the data is."""
    own = {name: text for name, text in texts.items() if name.startswith(("model.", "tokenizer.", "trainer.acceler"))}
    plan = await run_in_threadpool(_checked, site, own | {"data.train": "stand/in"})
    values = plan.values | {"data": {"train": _SHORT_ROWS}}
    found, is_gated = await site.worker.ask(request, "model", site.parse, values, plan.config.model.name_or_path)
    faults = faults_of(found, "model.name_or_path").by_field if isinstance(found, UserError) else {}
    html = site.part("model", figures=None if faults else found, is_gated=is_gated)
    return {"html": html, "errors": {name: site.reworded(text) for name, text in faults.items()}}


@router.post("/new/preview")
async def preview(site: Here, request: Request, texts: Typed) -> dict[str, str]:
    plan = await run_in_threadpool(_checked, site, texts)
    if plan.config.output_dir:
        _folder_for(plan, site.workspace)
    try:
        figures = await site.worker.ask(request, "preview", site.parse, plan.first, site.workspace)
    except UserError as error:
        raise faults_of(error) from None
    trials = list(map(spelled, plan.sweep.trials)) if plan.sweep else []
    return {
        "html": site.part("preview", figures=figures, config=plan.config, yaml=dump_yaml(plan.values), trials=trials),
        "action": f"Start {len(trials)} trials" if len(trials) > 1 else "Start training",
        "command": shlex.join(["ltune", *plan.arguments("config.yaml")]),
    }


@router.post("/new/mine")
async def mine(site: Here, request: Request, texts: Typed) -> dict[str, str]:
    """The new rows name their own columns if the form names any, since those go on applying to the validation data."""
    config = (await run_in_threadpool(_checked, site, texts)).config
    source, *others = config.data.sources("train")
    if others or config.data.transform or config.data.streaming:
        raise Faults({"data.train": "Hard negatives are found for one source, without a transform or streaming."})
    inputs = await run_in_threadpool(all_inputs, workspace := site.workspace)
    inputs += [workspace.from_here(own.path).resolve() for own in (source, *config.data.sources("val"))]
    place = workspace.place_for(f"{stem_of(Path(source.path)).removesuffix('-mined')}-mined.jsonl", inputs)
    try:
        name, note = await site.worker.ask(request, "with_negatives", config, workspace, place)
    except UserError as error:
        raise faults_of(error, "data.train") from None
    train = {"path": name, "columns": _MINED_COLUMNS} if config.data.columns else name
    return {"train": fields()["data.train"].written(train), "note": note}


@router.post("/new/start")
def start(site: Here, texts: Typed) -> dict[str, str]:
    plan = _checked(site, texts)
    path = _folder_for(plan, site.workspace)
    name = site.workspace.name_of(path)
    write_text(RunFolder(path).config, dump_yaml({"output_dir": name} | plan.values | {"output_dir": name}))
    run = RunView(site.workspace, path)
    site.submit(run, plan.arguments(argument(f"{name}/config.yaml")))
    return {"go": url("/run", run)}


@router.post("/new/yaml")
def as_yaml(site: Here, texts: Typed) -> Response:
    plan = _checked(site, texts)
    note = f"# {shlex.join(['ltune', *plan.arguments('config.yaml')])}\n" if plan.sweep else ""
    return Response(note + dump_yaml(plan.values), media_type="application/yaml", headers=attachment("config.yaml"))


@router.post("/new/notebook")
async def as_notebook(site: Here, request: Request, texts: Typed) -> Response:
    plan = await run_in_threadpool(_checked, site, texts)
    require(not plan.sweep, "The notebook trains one run. Clear the values to try.")
    content = await site.worker.ask(request, "as_notebook", plan.values, plan.config, site.workspace)
    return Response(content, media_type="application/x-ipynb+json", headers=attachment("ltune.ipynb"))
