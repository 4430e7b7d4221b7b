"""The forms that evaluate and export a run, as the flags of those commands."""

import json
from typing import Literal, NamedTuple

from ltune.config.data import ROLES
from ltune.errors import UserError, require
from ltune.export.formats import GGUF_TYPES, OWN_GGUF_TYPES, Format
from ltune.web.ui.forms.fields import SOURCE_OPTIONS, Faults, Texts, fields
from ltune.web.ui.logs import HUB_TOKEN
from ltune.web.ui.workspace import Workspace, argument


class Option(NamedTuple):
    label: str
    help: str = ""
    takes: Literal["count", "text", "prose", "lines", "switch"] = "text"
    placeholder: str = ""


Groups = dict[str, dict[str, Option]]
"""By their headings, and the names of their flags."""
_AT_MOST, _NO_BASE = Option("At most", "", "count", "All rows"), Option("Leave out the base model", takes="switch")
_BY = Option("Group by", "A column. Each of its values gets its own scores.")
_OTHER_COLUMNS = "For a file whose columns are not those of training."
_OF_ANSWERS: Groups = {
    "": {"max_examples": _AT_MOST},
    "Baselines": {
        "system": Option("Instruction", "For the prompted base and other models. Empty: ltune writes one.", "prose"),
        "shots": Option("Examples", "The training rows that those models are shown.", "count", "3"),
        "against": Option(
            "Also score", "One on each line: a run, a model, a file of answers, or an endpoint as URL#MODEL.", "lines"
        ),
        "no_base": _NO_BASE,
    },
    "A judge": {
        "judge": Option("Judge", "A run, a model, or an endpoint as URL#MODEL, which is then sent the rows."),
        "rubric": Option("Rubric", "What makes an answer good.", "prose"),
        "pairwise": Option("Compare answers in pairs, in place of grades", takes="switch"),
        "judge_tokens": Option("Longest verdict", "In tokens.", "count", "256"),
    },
    "More options": {
        "max_new_tokens": Option("Longest answer", "In tokens. Preferences get answers only with it.", "count"),
        "by": _BY,
        "data.prompt": Option("Prompt column", _OTHER_COLUMNS),
        "data.response": Option("Response column"),
    },
}
_OF_A_RETRIEVER: Groups = {
    "": {"max_examples": _AT_MOST},
    "Baselines": {
        "against": Option("Also score", "Other runs that give embeddings, one on each line.", "lines"),
        "no_base": _NO_BASE,
    },
    "More options": {
        "dimensions": Option("Dimensions", "Search with only so many first ones.", "count", "All"),
        "by": _BY,
        "data.split": Option("Split", "Of a BEIR folder, whose default is test, or of a Hub dataset."),
        "data.query": Option("Query column", _OTHER_COLUMNS),
        "data.positive": Option("Positive column"),
        "data.negative": Option("Negative column"),
    },
}


def _ungrouped(groups: Groups) -> dict[str, Option]:
    return {name: option for group in groups.values() for name, option in group.items()}


OPTIONS = _ungrouped(_OF_A_RETRIEVER) | _ungrouped(_OF_ANSWERS)


def evaluation_options(gives_embeddings: bool) -> Groups:
    return _OF_A_RETRIEVER if gives_embeddings else _OF_ANSWERS


class Exported(NamedTuple):
    label: str
    use: str
    types: tuple[str, ...] = ()


FORMATS: dict[Format, Exported] = {
    "sentence_transformers": Exported("Embedding model", "for sentence-transformers"),
    "merged": Exported("Merged model", "for transformers and vLLM"),
    "gguf": Exported("GGUF", "for llama.cpp and Ollama", GGUF_TYPES),
    "gguf_adapter": Exported("GGUF adapter", "for llama-server --lora", OWN_GGUF_TYPES),
    "adapter": Exported("Adapter", "as training writes it"),
}


def export_formats(gives_embeddings: bool, is_retriever: bool) -> dict[Format, Exported]:
    """GGUF cannot say how a retriever frames and pools a text."""
    fits = {"sentence_transformers": gives_embeddings, "gguf": not is_retriever, "gguf_adapter": not is_retriever}
    return {name: each for name, each in FORMATS.items() if fits.get(name, True)}


def _flag(name: str, text: str) -> list[str]:
    return [f"--{name}={text}"] if text.startswith("-") else [f"--{name}", text]


def _rows(texts: Texts, workspace: Workspace) -> list[str]:
    read, path = fields()["data.train.sheet"].read, texts.get("data", "").strip()
    names = (*SOURCE_OPTIONS, "split", *ROLES)
    given = {name: read(text) for name in names if (text := texts.get(f"data.{name}", "")).strip()}
    if not path:
        for name in given:
            raise Faults({f"data.{name}": "It is for a file that you name under Rows."})
        return []
    try:
        workspace.locate(path, "Rows")
        require(workspace.has(path) or not path.startswith("{"), "Name a file or a Hub dataset.")
    except UserError as error:
        raise Faults({"data": str(error)}) from None
    if columns := {role: given.pop(role) for role in ROLES if role in given}:
        given["columns"] = columns
    return ["--data", json.dumps({"path": path} | given, ensure_ascii=False) if given else argument(path)]


def _check(name: str, text: str, workspace: Workspace) -> None:
    """A file's text ends up on the page, so it must lie inside. A model may be anywhere."""
    option = OPTIONS[name]
    if option.takes == "count":
        lowest = int(name != "shots")
        require(text.isascii() and text.isdecimal() and int(text) >= lowest, f"Give a whole number from {lowest} up.")
    if name in ("against", "judge"):
        require(not text.startswith("{"), "Name a run, a model, a file or an endpoint's address.")
    if name in ("against", "rubric") and workspace.has_file(text):
        workspace.locate(text, option.label)


def evaluation_flags(texts: Texts, workspace: Workspace, gives_embeddings: bool = False) -> list[str]:
    flags, faults, offered = _rows(texts, workspace), {}, _ungrouped(evaluation_options(gives_embeddings))
    typed = {name: text for name in offered if (text := texts.get(name, "").replace("\r\n", "\n").strip())}
    for name, text in ((name, text) for name, text in typed.items() if not name.startswith("data.")):
        takes = OPTIONS[name].takes
        for value in filter(None, map(str.strip, text.split("\n"))) if takes == "lines" else [text]:
            try:
                _check(name, value, workspace)
            except UserError as error:
                faults[name] = str(error)
            flags += [f"--{name}"] if takes == "switch" else _flag(name, value)
    if "judge" in typed and "rubric" not in typed:
        faults["rubric"] = "The judge needs one. Say what makes an answer good."
    if "judge" not in typed and typed.keys() & _OF_ANSWERS["A judge"].keys():
        faults["judge"] = "Name a judge, or clear its other options."
    if faults:
        raise Faults(faults)
    return flags


def export_flags(texts: Texts, formats: dict[Format, Exported]) -> list[str]:
    kind, size, repository = (texts.get(name, "").strip() for name in ("format", "gguf_type", "repo_id"))
    chosen = next((each for name, each in formats.items() if name == kind), None)
    require(chosen and size in ("", *chosen.types), "Choose a format, and one of its types, from the lists.")
    if HUB_TOKEN.search(repository) or repository.startswith("-"):
        raise Faults({"repo_id": "Give the repository's name, such as you/my-model. The token comes from HF_TOKEN."})
    flags = ["--overwrite", "--format", kind, *(["--gguf_type", size] if size else [])]
    return (
        flags + (["--repo_id", repository] if repository else []) + ["--allow_mismatch"] * ("allow_mismatch" in texts)
    )
