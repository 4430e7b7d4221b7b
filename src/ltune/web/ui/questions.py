"""What the worker is asked. Only its process imports this module, and with it torch."""

import tempfile
from contextlib import suppress
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from huggingface_hub import model_info
from huggingface_hub.errors import GatedRepoError

from ltune.atomic import writing
from ltune.config import Config, Source
from ltune.config.files import dump_yaml
from ltune.config.presets import presets
from ltune.data.reading.reader import Reader
from ltune.data.reading.rows import BadRow, counted, listing
from ltune.data.reading.sources import FileTable, is_hub_id, open_tables
from ltune.data.retrieval.beir import Beir, is_beir, tables_of
from ltune.data.retrieval.shape import query_shape
from ltune.data.shapes.detect import known_columns
from ltune.data.shapes.images import without_content
from ltune.data.shapes.records import as_json
from ltune.errors import UserError, causes, require
from ltune.evaluation.retrieval.collection import Collection
from ltune.evaluation.retrieval.mine import mine
from ltune.hub import HTTPError
from ltune.images.pictures import Picture
from ltune.reports.summary import really_dropped
from ltune.training import inspection
from ltune.web.ui import notebook
from ltune.web.ui.forms.configs import Parse, config_of
from ltune.web.ui.logs import logged_warnings
from ltune.web.ui.workspace import Workspace

_SHOWN_ROWS, _READ_ROWS = 5, 200
_SHOWN_COLUMNS, _SHOWN_CHARACTERS = 60, 300
_MINED_NEGATIVES = 15
_IF_QUERIES = "If these are queries and their passages, set\n  objective: contrastive"


def _cell(row: dict[str, Any], name: str) -> str:
    value = without_content(row.get(name, ""))
    try:
        text = value if isinstance(value, str) else as_json(value, name)
    except BadRow as fault:
        text = f"({fault.reason})"
    return f"{text[:_SHOWN_CHARACTERS]}…" if len(text) > _SHOWN_CHARACTERS else text


def rows(config: Config) -> dict[str, Any]:
    """The start of the first training source, as it is read before any column has a role."""
    source = config.data.sources("train")[0]
    with logged_warnings():  # `inspect` repeats them
        table = (
            Beir(source, "train") if is_beir(source) else open_tables(source, "train", known_columns(None), config)[0]
        )
        rows = list(islice(table.rows(), _READ_ROWS))
    columns = list(dict.fromkeys(name for row in rows if isinstance(row.value, dict) for name in row.value))
    shown = [
        (line, [_cell(value, name) for name in columns[:_SHOWN_COLUMNS]] if isinstance(value, dict) else str(value))
        for line, value in rows[:_SHOWN_ROWS]
    ]
    return {"name": table.name, "columns": columns, "headings": columns[:_SHOWN_COLUMNS], "rows": shown}


def _query_reader(config: Config) -> Reader:
    return Reader(config, config.data.sources("train")[0], "train", query_shape)


def with_negatives(config: Config, workspace: Workspace, place: Path) -> tuple[str, str]:
    """Adds the rows that `ltune mine` writes. Returns their file's name, and what it holds."""
    tally = (reader := _query_reader(config)).check()
    with writing(place), tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "rows")
        count, negatives, bare = mine(path, Collection.read([reader]), None, _MINED_NEGATIVES)
        require(
            bare < count, "BM25 found no further passage that shares a word with a query, so the data stays as it is."
        )
        name = workspace.add(path, place)
    note = f"{name} has {counted(count, 'row')}, with {negatives / count:.1f} hard negatives each."
    note += f" For {bare:,} of them, none was found." if bare else ""
    return name, note + (f" Left out: {listing(tally.dropped)}." if tally.dropped else "")


def _files_of(source: Source, part: str, config: Config) -> list[Path]:
    """What training reads of it. A save_to_disk folder stands for itself."""
    if is_beir(source):
        texts = (*tables_of(source, "corpus"), *tables_of(source, "queries"))
        return [Path(Beir(source, part).name), *(table.path for table in texts)]
    with logged_warnings():  # `inspect` repeats them
        tables = open_tables(source, part, (), config)
    return [table.path if isinstance(table, FileTable) else Path(source.path) for table in tables]


def as_notebook(values: dict[str, Any], config: Config, workspace: Workspace) -> str:
    found: dict[str, list[Path]] = {}
    for part in ("train", "val"):
        for source in (source for source in config.data.sources(part) if not is_hub_id(source.path)):
            found[source.path] = list(dict.fromkeys([*found.get(source.path, []), *_files_of(source, part, config)]))
    return notebook.notebook(values, config, workspace, found)


def inspect(parse: Parse, values: dict[str, Any]) -> dict[str, Any]:
    """The figures, with the warnings that are logged on the way. Held-out rows do not count as dropped."""
    with tempfile.TemporaryDirectory() as scratch, logged_warnings() as logged:
        (path := Path(scratch, "config.yaml")).write_text(dump_yaml(values), encoding="utf-8")
        figures = inspection.inspect(*parse(path)).figures(samples=3)
    warnings = list(dict.fromkeys(logged + figures["warnings"]))
    return figures | {"warnings": warnings, "dropped": really_dropped(figures["dropped"])}


def _is_from_a_row(path: Path) -> bool:
    """An image that a row holds itself lies in the cache, under its digest."""
    return path.name == Picture(str(path)).digest


def _could_be_queries(config: Config) -> bool:
    with suppress(UserError), logged_warnings():
        return not config.is_retriever and bool(_query_reader(replace(config, objective="contrastive")).shape(0))
    return False


def _one_of_each_side(samples: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A query may have dozens of passages."""
    sides = (list(own) for _, own in groupby(samples, lambda each: (each["source"], each["line"], each["side"])))
    return [own[0] | {"of": len(own)} for own in sides]


def preview(parse: Parse, values: dict[str, Any], workspace: Workspace) -> dict[str, Any]:
    """With each sample's images as data URLs. A row may name any file, and one outside the folder is not shown."""
    config = config_of(values)
    try:
        figures = inspect(parse, values)
    except UserError as error:
        if error.key == "data.columns" and "contrastive" not in str(error) and _could_be_queries(config):
            raise UserError(f"{error}\n{_IF_QUERIES}", error.key) from None
        raise
    if config.is_retriever:
        figures["samples"] = _one_of_each_side(figures["samples"])
    for sample in figures["samples"]:
        paths = [Path(image["path"]) for image in sample.pop("images", [])]
        shown = (path for path in paths if workspace.holds(path) or _is_from_a_row(path))
        sample["pictures"] = [Picture(str(path)).thumbnail() for path in shown]
    return figures


def is_gated(name: str) -> bool:
    if Path(name).exists():
        return False
    with suppress(HTTPError, OSError, ValueError):
        if (gated := model_info(name, timeout=5).gated) is not None:
            return bool(gated)
    return any(name in preset.versions and "Gated" in preset.summary for preset in presets().values())


def model(parse: Parse, values: dict[str, Any], name: str) -> tuple[dict[str, Any] | UserError, bool]:
    """Its figures, or why there are none, and whether it is gated."""
    try:
        return inspect(parse, values), is_gated(name)
    except UserError as error:
        return error, any(isinstance(cause, GatedRepoError) for cause in causes(error)) or is_gated(name)
