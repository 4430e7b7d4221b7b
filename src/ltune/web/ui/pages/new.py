"""The form for a new run: where it starts from, its preview, and the three things that it can become."""

import re
import tempfile
from datetime import datetime
from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import Response

from ltune.atomic import write_text, writing
from ltune.config import Config
from ltune.config.data import ROLES
from ltune.config.files import dump_yaml, load_yaml
from ltune.config.presets import BUNDLED, FOLDER, find_preset, presets
from ltune.errors import UserError, require
from ltune.run.config_file import read_values
from ltune.run.folder import RunFolder
from ltune.run.status import is_held, read_status
from ltune.web.ui import form, permissions
from ltune.web.ui.form import Faults, Texts
from ltune.web.ui.run_view import RunView, all_runs
from ltune.web.ui.site import Here, Site, Typed, argument, attachment, render, url
from ltune.web.ui.workspace import Workspace

router = APIRouter()
_BLANK = {"model.name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.val_size": "0.05"}
_SHORT_ROWS = str(FOLDER / "data" / "quickstart_train.jsonl")


def _from_preset(name: str, workspace: Workspace) -> dict[str, str]:
    """Like `ltune init`, it copies the bundled files that the preset names."""
    text = BUNDLED.sub(
        lambda match: workspace.add(FOLDER / match[1], workspace.place_for(match[1])), find_preset(name).text
    )
    return form.texts_of(load_yaml(text))


def _from_run(run: RunView, workspace: Workspace) -> dict[str, str]:
    """A run that failed before its first update keeps its folder."""
    require(not run.damage, str(run.damage))
    texts = form.unsettled(form.texts_of(read_values(run.folder.config))) | {"output_dir": run.name}
    inside = re.compile(rf"(?<![^\s'\"\[]){re.escape(str(workspace.path))}/")
    texts = {name: text if form.fields()[name].is_prose else inside.sub("", text) for name, text in texts.items()}
    return texts if _is_free(run.folder.path) else texts | {"output_dir": ""}


def _is_free(path: Path) -> bool:
    if status := read_status(folder := RunFolder(path)):
        return not (status.is_active or is_held(folder.lock) or folder.holds_a_run())
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _checked(site: Site, texts: Texts) -> tuple[dict[str, Any], Config]:
    values = form.values_of(texts, site.workspace.has)
    config = form.config_of(values)
    permissions.check(config, values.get("trainer", {}), site.workspace, site.trust_code)
    return values, config


def _usual_name(workspace: Workspace, model: str, time: str) -> str:
    return f"{model}-{time}" if workspace.path.name == "runs" else f"runs/{model}-{time}"


def _folder_for(config: Config, workspace: Workspace) -> Path:
    name = config.output_dir or _usual_name(
        workspace, Path(config.model.name_or_path).name, f"{datetime.now():%Y%m%d-%H%M%S}"
    )
    try:
        path = workspace.locate(name, "output_dir").resolve()
        require(_is_free(path), f"{name} is taken. Choose another name.")
        require(workspace.can_list(path), f"{name} lies too deep, or inside another run, to be listed. Choose another.")
    except (UserError, OSError) as error:
        raise Faults({"output_dir": str(error)}) from None
    return path


@router.get("/new")
async def page(site: Here, preset: str = "", path: str = "") -> Response:
    site.worker.warm_up()  # while the user reads the form

    def build() -> Response:
        workspace, texts = site.workspace, _BLANK
        if path:
            texts = _from_run(RunView(workspace, workspace.run(path)), workspace)
        elif preset:
            texts = _from_preset(preset, workspace)
        return site.page(
            "new",
            texts=texts,
            form=form,
            roles=ROLES,
            usual_name=_usual_name(workspace, "<model>", "<time>"),
            origin=url("/new", path=path) if path else url("/new", preset=preset),
            presets=presets().values(),
            runs=[run for run in all_runs(workspace) if run.settings][:50],
            files=workspace.data_files(),
            carried=permissions.CARRIED_BYTES,
        )

    return await run_in_threadpool(build)


@router.put("/new/upload")
async def upload(site: Here, request: Request, name: str) -> dict[str, str]:
    place = site.workspace.place_for(name)
    with writing(place), tempfile.TemporaryDirectory(prefix=".upload-", dir=site.workspace.path) as scratch:
        with (path := Path(scratch, "file")).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
        require(path.stat().st_size, f"{place.name} is empty.")
        return {"name": await run_in_threadpool(site.workspace.add, path, place)}


@router.post("/new/rows")
async def rows(site: Here, request: Request, texts: Typed) -> dict[str, Any]:
    """It goes by the source alone, so that rows show while other fields are still wrong."""
    source = {name: texts.get(name, "") for name in ("data.train", "encoding", "data.streaming", "model.cache_dir")}
    _, config = await run_in_threadpool(_checked, site, _BLANK | source | {"data.val_size": ""})
    try:
        table = await site.worker.ask(request, "rows", config)
    except UserError as error:
        raise form.faults_of(error, "data.train") from None
    return {"html": render("rows", table=table), "columns": table["columns"]}


@router.post("/new/model")
async def model(site: Here, request: Request, texts: Typed) -> dict[str, Any]:
    """What the model needs whatever the data is."""
    own = {name: text for name, text in texts.items() if name.startswith(("model.", "tokenizer.", "trainer.acceler"))}
    values, config = await run_in_threadpool(_checked, site, own | {"data.train": "stand/in"})
    values["data"] = {"train": _SHORT_ROWS}
    found, is_gated = await site.worker.ask(request, "model", site.parse, values, config.model.name_or_path)
    if isinstance(found, UserError):
        errors = form.faults_of(found, "model.name_or_path").by_field
        return {"html": render("model", figures=None, is_gated=is_gated), "errors": errors}
    return {"html": render("model", figures=found, is_gated=is_gated), "errors": {}}


@router.post("/new/preview")
async def preview(site: Here, request: Request, texts: Typed) -> dict[str, str]:
    values, config = await run_in_threadpool(_checked, site, texts)
    prefix = f"{site.workspace.path}/"
    if config.output_dir:
        _folder_for(config, site.workspace)
    try:
        figures = await site.worker.ask(request, "inspect", site.parse, values)
    except UserError as error:
        faults = form.faults_of(error).by_field
        raise Faults({name: text.replace(prefix, "") for name, text in faults.items()}) from None
    return {"html": render("preview", figures=figures, config=config, yaml=dump_yaml(values), prefix=prefix)}


@router.post("/new/start")
def start(site: Here, texts: Typed) -> dict[str, str]:
    values, config = _checked(site, texts)
    path = _folder_for(config, site.workspace)
    name = site.workspace.name_of(path)
    write_text(RunFolder(path).config, dump_yaml({"output_dir": name} | values | {"output_dir": name}))
    run = RunView(site.workspace, path)
    site.submit(run, ["fit", "--config", argument(f"{name}/config.yaml")])
    return {"go": url("/run", run)}


@router.post("/new/yaml")
def as_yaml(site: Here, texts: Typed) -> Response:
    return Response(
        dump_yaml(_checked(site, texts)[0]), media_type="application/yaml", headers=attachment("config.yaml")
    )


@router.post("/new/notebook")
async def as_notebook(site: Here, request: Request, texts: Typed) -> Response:
    values, config = await run_in_threadpool(_checked, site, texts)
    content = await site.worker.ask(request, "as_notebook", values, config, site.workspace)
    return Response(content, media_type="application/x-ipynb+json", headers=attachment("ltune.ipynb"))
