"""From the arguments of `datasets.load_dataset`, in which these trainers name their data, to ltune's sources."""

import re
import shlex
from pathlib import Path
from typing import Any

from ltune.convert.draft import Draft
from ltune.convert.given import Given
from ltune.errors import UserError, require

Source = dict[str, Any]
_BUILDERS = ("json", "csv", "parquet", "text")
_SLICE = re.compile(r"([\w.-]+)\[0?:(\d+)(%?)\]")
_COLUMNS = {
    frozenset({"messages"}): {"messages": "messages"},
    frozenset({"text"}): {"text": "text"},
    frozenset({"prompt", "completion"}): {"prompt": "prompt", "response": "completion"},
}
SPELLINGS = {
    "role": ("role", "from"),
    "content": ("content", "value", "text", "message"),
    "system": ("system", "developer"),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "chatbot"),
    "tool": ("tool", "function", "observation", "ipython", "function_response"),
    "call": ("function_call",),
}
"""What ltune reads as a message's two keys, and as each speaker."""


def is_file(path: str) -> bool:
    return bool(re.search(r"(?i)\.(jsonl?|ndjson|[ct]sv|txt|parquet|xlsx)(\.\w+)?$", path))


def source(path: str, **options: Any) -> Source:
    """A file is its own one split."""
    absent = ("split", "subset") if is_file(path) else ()
    return {"path": path} | {key: value for key, value in options.items() if value is not None and key not in absent}


def first_rows(draft: Draft, place: str, entry: Source, count: int) -> None:
    entry["max_examples"] = min(count, entry.get("max_examples", count))
    draft.differences[place] = f"ltune takes a seeded sample of {count} rows, where they are the first ones there"


def of_split(draft: Draft, place: str, path: str, split: str, part: str, **options: Any) -> list[Source]:
    """A split may be a sum of splits, and a slice of their first rows. `part` is train or val."""
    require("://" not in path, f"{place}: ltune reads files and the Hub, not URLs. Download it, and give its path.")
    sources = []
    for name in map(str.strip, split.split("+")):
        cut = _SLICE.fullmatch(name)
        require(
            "[" not in name or (cut and not (cut[3] and part == "val")),
            f"{place}: the slice {name} has no counterpart. ltune takes the start of a training split, as in "
            "train[:10%], and holds out validation rows by their number or fraction.",
        )
        name = cut[1] if cut else name
        is_implied = name == "train" and (part == "train" or Path(path).exists())
        sources.append(source(path, split=None if is_implied else name, **options))
        if cut and cut[3]:
            sources[-1]["fraction"] = int(cut[2]) / 100
        elif cut:
            first_rows(draft, f"the slice of {place}", sources[-1], int(cut[2]))
    return sources


def download(repository: str, *files: str) -> str:
    """The command that puts a Hub dataset's files in the folder data."""
    return shlex.join(["hf", "download", "--repo-type", "dataset", "--local-dir", "data", repository, *files])


def paths(entry: Given, split: str) -> list[str]:
    """Its `path`, or else the local files that `data_files` names."""
    path, files = entry.text("path"), entry.take("data_files")
    if isinstance(files, dict):
        require(split.partition("[")[0] in files, f"{entry.where('data_files')} has no {split}.")
        files = files[split.partition("[")[0]]
    if not files:
        require(path, f"{entry.place} needs a path.")
        return [path]
    files = [str(file) for file in (files if isinstance(files, list) else [files])]
    if path in ("", *_BUILDERS):
        return files
    require(
        Path(path).exists(),
        f"{entry.where('data_files')}: {path} is no local folder, and ltune reads a Hub dataset by its splits. "
        f"Run `{download(path, *files)}`, and set path to data.",
    )
    return [str(Path(path, file)) if Path(path, file).exists() or not Path(file).exists() else file for file in files]


def kept_columns(draft: Draft, path: str, listed: list[str]) -> dict[str, str] | None:
    """The roles of the columns that a mixture keeps of a dataset."""
    columns = _COLUMNS.get(frozenset(listed) - {"chat_template_kwargs", "tools"})  # ltune reads these beside a chat
    if listed and not columns and not {"chosen", "rejected"} <= set(listed):
        draft.left_out[f"the columns of {path}"] = "its shape is detected, or named in data.columns"
    return columns


def check_spelling(place: str, meaning: str, spelling: Any) -> None:
    if str(spelling).lower() not in SPELLINGS.get(meaning, ()):
        known = " or ".join(SPELLINGS.get(meaning, ())) or "no name"
        raise UserError(
            f"{place}: ltune knows a message's {meaning} by {known}, not by {spelling}. Rename it in the data, or "
            "in a data.transform, and then remove this."
        )
