"""LLaMA-Factory's `dataset_info.json`, which says where each dataset of a recipe is and what its columns hold."""

import glob
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ltune.convert.draft import Draft
from ltune.convert.given import Given, as_numbers
from ltune.convert.sources import Source, check_spelling, download, first_rows, of_split
from ltune.errors import UserError, did_you_mean, require

_FILE = "dataset_info.json"
_USUAL_COLUMNS = {"prompt": "instruction", "query": "input", "response": "output", "messages": "conversations"}
_TAGS = {
    "role_tag": "role",
    "content_tag": "content",
    "system_tag": "system",
    "user_tag": "user",
    "assistant_tag": "assistant",
    "observation_tag": "tool",
    "function_tag": "call",
}
_READ_BY_NAME = ("system", "system_prompt", "history", "tools", "functions")
"""The columns that ltune reads unasked, and LLaMA-Factory only if its entry names them."""


def _load(draft: Draft) -> tuple[Path, Any]:
    """The data's folder and its entries. The folder is counted from here, as there, or else from the recipe up."""
    recipe = draft.recipe
    if isinstance(inline := recipe.take("dataset_dir"), dict):
        return Path(), inline
    name = recipe.text("dataset_dir", "data")
    if name == "ONLINE":
        return Path(), {n: {"hf_hub_url": n} for n in (*recipe.names("dataset"), *recipe.names("eval_dataset"))}
    require(
        not name.startswith("REMOTE:"),
        f"dataset_dir: ltune reads a local {_FILE}. Run `{download(name.removeprefix('REMOTE:'), _FILE)}`, and set "
        "dataset_dir to data.",
    )
    places = [root / name / _FILE for root in (Path(), draft.folder, *draft.folder.resolve().parents)]
    path = next((place for place in places if place.is_file()), None)
    if not path:
        raise UserError(f"There is no {places[0]}. Set dataset_dir to the local folder that holds {_FILE}.")
    if path != places[0]:
        draft.remarks.append(f"Its datasets are those of {path}.")
    try:
        entries = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}:{error.lineno}: this is not valid JSON: {error.msg}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    require(isinstance(entries, dict), f'{path} must map names to entries, as in {{"mine": {{"file_name": ...}}}}.')
    return path.parent, entries


def _locate(draft: Draft, entry: Given, folder: Path, part: str) -> list[Source]:
    hub_id, mirrors = entry.text("hf_hub_url"), [entry.text(name) for name in ("ms_hub_url", "om_hub_url")]
    split = entry.text("split", "train")
    if hub_id:
        require("folder" not in entry, f"{entry.where('folder')} has no counterpart. Name a subset, or download it.")
        return of_split(draft, entry.place, hub_id, split, part, subset=entry.take("subset"))
    require(
        not any(mirrors) and entry.text("file_name") and not entry.values.keys() & {"script_url", "cloud_file_name"},
        f"{entry.place} needs a file_name or an hf_hub_url: ltune reads local files and the Hugging Face Hub.",
    )
    path = folder / entry.text("file_name")
    if path.is_dir():  # every file of it is read there, where ltune would tell splits by their names
        return [{"path": f"{glob.escape(str(path))}/*", "split": "all"}]
    return of_split(draft, entry.place, str(path), split, part)


def _prompt(draft: Draft, columns: dict[str, str], is_usual: bool) -> dict[str, str]:
    """`is_usual`: whether the answers have the names that ltune detects. It then joins the two parts by itself."""
    parts = [columns[name] for name in ("prompt", "query") if columns.get(name)]
    if parts == ["instruction", "input"] and is_usual:
        draft.differences["instruction and input"] = "ltune joins them with a blank line, not with one newline"
        return {}
    if len(parts) > 1:
        draft.differences[" and ".join(parts)] = "the newline between them stays where one of them is empty"
    return {"prompt": "\n".join(f"{{{part}}}" for part in parts) if len(parts) > 1 else "".join(parts)}


def _roles(draft: Draft, entry: Given, columns: dict[str, str], stage: str) -> dict[str, str]:
    """Its `data.columns`."""
    is_chat = entry.choice("formatting", "alpaca", {"alpaca": False, "sharegpt": True, "openai": True})
    require(
        bool(entry.flag("ranking")) == (stage == "dpo"),
        f"{entry.place} {'has no' if stage == 'dpo' else 'has'} ranking: true, which does not fit stage: {stage}.",
    )
    answers = {
        "pt": {"text": "prompt"},
        "sft": {"messages": "messages"} if is_chat else {"response": "response"},
        "dpo": ({"messages": "messages"} if is_chat else {}) | {"chosen": "chosen", "rejected": "rejected"},
        "kto": ({"messages": "messages"} if is_chat else {"response": "response"}) | {"label": "kto_tag"},
    }[stage]
    for name in answers.values():
        require(columns.get(name), f"{entry.place}: stage {stage} needs columns.{name}. Add it.")
    roles = {role: columns[name] for role, name in answers.items()}
    if stage == "pt":
        return {"text": _prompt(draft, columns, False)["prompt"]}
    if not is_chat:
        prompt = _prompt(
            draft, columns, roles in ({"response": "output"}, {"chosen": "chosen", "rejected": "rejected"})
        )
        roles = prompt and prompt | roles
    return roles | ({"system": columns["system"]} if columns.get("system") else {})


def _columns(draft: Draft, entry: Given) -> dict[str, str]:
    """Under LLaMA-Factory's names for their roles."""
    tags = entry.section("tags")
    for name, meaning in _TAGS.items():
        if spelling := tags.text(name):
            check_spelling(tags.where(name), meaning, spelling)
    if "columns" not in entry:
        return _USUAL_COLUMNS
    given = entry.section("columns")
    for name in ("images", "videos", "audios"):
        require(name not in given, f"{entry.place} has {name}, and ltune converts text only. See docs/images.md.")
    names = (*_USUAL_COLUMNS, "system", "history", "tools", "chosen", "rejected", "kto_tag")
    columns = {name: column for name in names if (column := given.text(name))}
    for name in ("history", "tools"):
        if columns.get(name, name).lower() != name:
            draft.left_out[given.where(name)] = f"ltune reads it only if it is called {name}. Rename {columns[name]}"
    is_named = columns.keys() & {"prompt", "query"}  # then a part that is not named is not read
    return {n: column for n, column in _USUAL_COLUMNS.items() if not (is_named and n in ("prompt", "query"))} | columns


def _column_names(draft: Draft, source: Source) -> Collection[str]:
    try:
        return draft.first_row(source)
    except UserError:
        return _READ_BY_NAME  # ignoring a column that is not there does no harm


def _mix(draft: Draft, datasets: list[list[Source]]) -> None:
    recipe = draft.recipe
    strategies = ("concat", "interleave_over", "interleave_under", "interleave_once")
    if (strategy := recipe.choice("mix_strategy", "concat", strategies)) == "concat" or len(datasets) == 1:
        return
    weights = recipe.one_each("interleave_probs", len(datasets), "datasets", 1, as_numbers)
    for sources, weight in zip(datasets, weights, strict=True):
        for source in sources:
            source["weight"] = weight / len(sources)
    if strategy != "interleave_over":
        draft.differences["mix_strategy"] = "ltune repeats datasets until each was read, as interleave_over does"


def read_datasets(draft: Draft, stage: str) -> None:
    recipe = draft.recipe
    folder, entries = _load(draft)
    named: set[str] = set()
    unnamed: dict[str, str] = {}

    def read(name: str, part: str) -> list[Source]:
        require(name in entries, f"{folder / _FILE} has no dataset {name}.{did_you_mean(name, entries)}")
        entry = recipe.open(entries[name], f"{_FILE}'s {name}")
        entry.take("file_sha1")  # older files have it, and nothing checks it
        columns = _columns(draft, entry)
        roles, sources = _roles(draft, entry, columns, stage), _locate(draft, entry, folder, part)
        named.update(columns.values())
        for source in sources:
            row = () if stage == "pt" else _column_names(draft, source)
            unnamed.update({key: name for key in _READ_BY_NAME if key in row and key not in columns.values()})
            source |= {"columns": roles} if roles else {}
            if count := entry.count("num_samples"):
                source["max_examples"] = count
                draft.differences["num_samples"] = "ltune does not repeat a smaller dataset to reach it. fraction does"
            if cap := recipe.count("max_samples"):
                first_rows(draft, "max_samples", source, cap)
        return sources

    train, val = (
        [read(name, part) for name in recipe.names(option)]
        for option, part in (("dataset", "train"), ("eval_dataset", "val"))
    )
    _mix(draft, train)
    for key, datasets in (("data.train", train), ("data.val", val)):
        draft.put(key, [source for sources in datasets for source in sources])
    draft.put("data.val_size", recipe.number("val_size"))
    draft.put("data.ignore_keys", sorted(unnamed.keys() - named))
    for key in sorted(unnamed.keys() & named):
        draft.differences[f"the column {key} of {unnamed[key]}"] = "ltune reads it, though its entry does not name it"
