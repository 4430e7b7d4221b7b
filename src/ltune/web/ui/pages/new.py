"""The form for a new run: where it starts from, its preview, and the three things that it can become."""

import json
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
from ltune.config.files import dump_yaml, load_yaml, read_yaml
from ltune.config.presets import BUNDLED, FOLDER, find_preset, presets
from ltune.errors import UserError, require
from ltune.run.folder import RunFolder
from ltune.web.ui import form, permissions
from ltune.web.ui.form import Faults, Texts
from ltune.web.ui.home import Home
from ltune.web.ui.jobs import Job
from ltune.web.ui.locks import is_held
from ltune.web.ui.notebook import CARRIED_BYTES, notebook
from ltune.web.ui.site import Here, Site, Typed, argument, attachment, render, url
from ltune.web.ui.status import Status, all_runs

router = APIRouter()
_BLANK = {"model.name_or_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.val_size": "0.05"}
_SHORT_ROWS = str(FOLDER / "data" / "quickstart_train.jsonl")


def _from_preset(name: str, home: Home) -> dict[str, str]:
    """Like `ltune init`, it copies the bundled files that the preset names."""
    text = BUNDLED.sub(lambda match: home.add(FOLDER / match[1], home.place_for(match[1])), find_preset(name).text)
    return form.texts_of(load_yaml(text))


def _from_run(run: Status, home: Home) -> dict[str, str]:
    """A run that failed before its first update keeps its folder."""
    require(not run.damage, str(run.damage))
    texts = form.unsettled(form.texts_of(read_yaml(run.folder.config))) | {"output_dir": run.name}
    inside = re.compile(rf"(?<![^\s'\"\[]){re.escape(str(home.path))}/")
    texts = {name: text if form.fields()[name].is_prose else inside.sub("", text) for name, text in texts.items()}
    return texts if _is_free(run.folder.path) else texts | {"output_dir": ""}


def _is_free(path: Path) -> bool:
    job, folder = Job(path), RunFolder(path)
    if job.read():
        return not (job.is_alive() or is_held(folder.lock) or folder.holds_a_run())
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def _checked(site: Site, texts: Texts) -> tuple[dict[str, Any], Config]:
    values = form.values_of(texts)
    config = form.config_of(values)
    permissions.check(config, values.get("trainer", {}), site.home, site.trust_code)
    return values, config


def _usual_name(home: Home, model: str, time: str) -> str:
    return "runs/" * (home.path.name != "runs") + f"{model}-{time}"


def _folder_for(config: Config, home: Home) -> Path:
    name = config.output_dir or _usual_name(
        home, Path(config.model.name_or_path).name, f"{datetime.now():%Y%m%d-%H%M%S}"
    )
    try:
        path = home.locate(name, "output_dir").resolve()
        require(_is_free(path), f"{name} is taken. Choose another name.")
        require(home.can_list(path), f"{name} lies too deep, or inside another run, to be listed. Choose another.")
    except (UserError, OSError) as error:
        raise Faults({"output_dir": str(error)}) from None
    return path


@router.get("/new")
async def page(site: Here, preset: str = "", path: str = "") -> Response:
    site.analyst.start()  # it loads while the user reads the form

    def build() -> Response:
        home = site.home
        texts = (
            _from_run(Status(home, home.run(path)), home) if path else _from_preset(preset, home) if preset else _BLANK
        )
        return site.page(
            "new",
            texts=texts,
            form=form,
            roles=ROLES,
            usual_name=_usual_name(home, "<model>", "<time>"),
            origin=url("/new", path=path) if path else url("/new", preset=preset),
            presets=presets().values(),
            runs=[run for run in all_runs(home) if run.settings][:50],
            files=home.data_files(),
            carried=CARRIED_BYTES,
        )

    return await run_in_threadpool(build)


@router.put("/new/upload")
async def upload(site: Here, request: Request, name: str) -> dict[str, str]:
    place = site.home.place_for(name)
    with writing(place), tempfile.TemporaryDirectory(prefix=".upload-", dir=site.home.path) as scratch:
        with (path := Path(scratch, "file")).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
        require(path.stat().st_size, f"{place.name} is empty.")
        return {"name": await run_in_threadpool(site.home.add, path, place)}


@router.post("/new/rows")
async def rows(site: Here, request: Request, texts: Typed) -> dict[str, Any]:
    """It goes by the source alone, so that rows show while other fields are still wrong."""
    source = {name: texts.get(name, "") for name in ("data.train", "data.streaming", "model.cache_dir")}
    _, config = await run_in_threadpool(_checked, site, _BLANK | source | {"data.val_size": ""})
    try:
        table = await site.analyst.ask(request.is_disconnected, "rows", config)
    except UserError as error:
        raise Faults({"data.train": str(error)}) from None
    return {"html": render("rows", table=table), "columns": table["columns"]}


@router.post("/new/model")
async def model(site: Here, request: Request, texts: Typed) -> dict[str, Any]:
    """What the model needs whatever the data is."""
    own = {name: text for name, text in texts.items() if name.startswith(("model.", "tokenizer.", "trainer.acceler"))}
    values, config = await run_in_threadpool(_checked, site, own | {"data.train": "stand/in"})
    name, figures, fault = config.model.name_or_path, None, ""
    is_gated = await site.analyst.ask(request.is_disconnected, "is_gated", name)
    if is_gated is None:
        is_gated = any(name in preset.versions and "Gated" in preset.summary for preset in presets().values())
    try:
        figures = await site.analyst.ask(request.is_disconnected, "inspect", values | {"data": {"train": _SHORT_ROWS}})
    except UserError as error:
        fault = str(error)
    html = render("model", figures=figures, is_gated=is_gated or "is gated" in fault)
    return {"html": html, "errors": {form.field_of(fault) or "model.name_or_path": fault} if fault else {}}


@router.post("/new/preview")
async def preview(site: Here, request: Request, texts: Typed) -> dict[str, str]:
    values, config = await run_in_threadpool(_checked, site, texts)
    if config.output_dir:
        _folder_for(config, site.home)
    try:
        figures = await site.analyst.ask(request.is_disconnected, "inspect", values)
    except UserError as error:
        message = str(error).replace(f"{site.home.path}/", "")
        is_of_data = any(Path(source.path).name in message for source in config.data.sources("train"))
        raise Faults({form.field_of(message, "data.train" * is_of_data): message}) from None
    prefix = f"{site.home.path}/"
    return {"html": render("preview", figures=figures, config=config, yaml=dump_yaml(values), prefix=prefix)}


@router.post("/new/start")
def start(site: Here, texts: Typed) -> dict[str, str]:
    values, config = _checked(site, texts)
    path = _folder_for(config, site.home)
    name = site.home.name_of(path)
    write_text(RunFolder(path).config, dump_yaml({"output_dir": name} | values | {"output_dir": name}))
    run = Status(site.home, path)
    site.submit(run, ["fit", "--config", argument(f"{name}/config.yaml")])
    return {"go": url("/run", run)}


@router.post("/new/yaml")
def as_yaml(site: Here, texts: Typed) -> Response:
    return Response(
        dump_yaml(_checked(site, texts)[0]), media_type="application/yaml", headers=attachment("config.yaml")
    )


@router.post("/new/notebook")
def as_notebook(site: Here, texts: Typed) -> Response:
    content = json.dumps(notebook(*_checked(site, texts), site.home), indent=1)
    return Response(content, media_type="application/x-ipynb+json", headers=attachment("ltune.ipynb"))
