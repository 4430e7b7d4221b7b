"""From YAML to a config's values. What a word means depends on its key: 016 is a number for one, a name for another."""

import json
import os
import re
from contextlib import suppress
from typing import Any

import yaml

from ltune.config.schema import KEYS, SECTIONS, describe, dotted, key_of, takes_text
from ltune.config.yaml_text import TAG, Verbatim, compose, construct
from ltune.errors import require

NULLABLE = {name for name, key in KEYS.items() if describe(key.type).endswith("null")}
_HAVE_DEFAULTS = SECTIONS | (KEYS.keys() - NULLABLE)
"""Those for which nothing, as under a heading with only comments, cannot mean null."""
_TEXT_ANYWHERE = {"revision", "code_revision", "template_date", "subset", "split", "sheet", "encoding"}
"""In other trainers' recipes too."""
_PATH_LINE = re.compile(
    r"^ *(?:(?:- +)?(?:\w+\.)*(?:train|val|adapter|readme|chat_template|\w*path|\w+_dir): +|- +)(\S.*?)[ \r]*$",
    re.MULTILINE,
)


def is_existing_path(text: str) -> bool:
    """`null` keeps its meaning beside a file of that name."""
    return text not in ("", "null", "~") and os.path.exists(os.path.expanduser(text))  # noqa: PTH110, PTH111 (these never raise)


def _spelled_out(value: Any, name: str) -> Any:
    """Without the short forms of `model.quantization` and `model.adapter`."""
    if name in ("", "model") and isinstance(value, dict):
        return {key: _spelled_out(item, dotted(name, key)) for key, item in value.items()}
    if name == "model.adapter" and isinstance(value, str):
        return {"name_or_path": value}
    if name == "model.quantization" and not isinstance(value, dict):
        if str(value).lower() in ("none", "null", "false"):
            return None
        require(isinstance(value, str), f"{name} must be nf4, fp4, int8 or none, not {value}.", name)
        return {"type": value}
    return value


def _is_left_empty(node: yaml.Node, name: str) -> bool:
    if name in SECTIONS and name not in NULLABLE:
        return node.tag == TAG + "null" or node.value == []
    return name in _HAVE_DEFAULTS and node.tag == TAG + "null" and not node.value


def _as_meant(node: yaml.Node, name: str) -> yaml.Node:
    """A copy, since an alias may stand under keys of different kinds."""
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_as_meant(item, name) for item in node.value], node.start_mark)
    if isinstance(node, yaml.MappingNode):
        named = [(k, v, name if k.tag == TAG + "merge" else dotted(name, k.value)) for k, v in node.value]
        entries = [(key, _as_meant(value, inner)) for key, value, inner in named if not _is_left_empty(value, inner)]
        return yaml.MappingNode(node.tag, entries, node.start_mark)
    is_text = takes_text(name) or (not key_of(name) and name.rpartition(".")[2] in _TEXT_ANYWHERE)
    if is_text and node.tag != TAG + "null":
        return yaml.ScalarNode(TAG + "str", node.value, node.start_mark)
    if node.tag == TAG + "bool" and name.startswith("tokenizer.chat_template_kwargs."):
        require(  # templates take both, and the text "off" is true to them
            node.value.lower() in ("true", "false"),
            f"{name}: {node.value} could be a switch or a word. Write true or false, or '{node.value}' in quotes.",
            "tokenizer.chat_template_kwargs",
        )
    return node


def load_yaml(text: str, name: str = "") -> Any:
    """A whole file, or the value of the key `name`. Raises as `compose` does."""
    if (node := compose(text)) is None:
        return None
    return _spelled_out(construct(_as_meant(node, name)), name)


def _takes_collection(name: str) -> bool:
    return name.endswith(".columns") or bool(name in KEYS and re.search("list|mapping", describe(KEYS[name].type)))


def read_flag(name: str, text: str) -> Any:
    """The value of `--name text`. Where the key takes text, that is the text itself, but for a list or a mapping."""
    name = re.sub(r"\.\d+\b|\+$", "", name)  # an entry of a list is read as the list is
    if text.strip().lower() in ("null", "~"):
        return None
    if name == "model.adapter" and (is_existing_path(text) or not text.lstrip().startswith("{")):
        return _spelled_out(text, name)
    if takes_text(name) and (is_existing_path(text) or not _takes_collection(name)):
        return text
    with suppress(yaml.YAMLError):
        value = load_yaml(text, name)
        is_entry = isinstance(value, dict) and value.keys() & {"path", "name", "class_path"}
        if not takes_text(name) or is_entry or (isinstance(value, list | dict) and text.lstrip()[0] in "[{-"):
            return value
    return text


def verbatim(value: Any, name: str = "") -> Any:
    """For jsonargparse: with the text in ltune's keys marked as such."""
    if isinstance(value, dict):
        return {key: verbatim(item, dotted(name, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [verbatim(item, name) for item in value]
    key = key_of(name)
    is_text = key and (name != key.name or (takes_text(name) and describe(key.type) != "list"))
    return Verbatim(value) if isinstance(value, str) and is_text else value


def _goes_on_a_text(before: str) -> bool:
    """Whether a line that starts so lies inside a text of several lines."""
    with suppress(yaml.YAMLError):
        last = [token for token in yaml.scan(before + "x", yaml.SafeLoader) if isinstance(token, yaml.ScalarToken)][-1]
        return last.start_mark.line < before.count("\n")
    return True


def quote_existing_paths(text: str) -> str:
    """YAML would make a mapping of `Q3: tickets.csv`, and a comment of the end of `tickets #3.csv`."""
    done, position = "", 0
    for match in _PATH_LINE.finditer(text):
        readings = [match[1], *(match[1][: comment.start()] for comment in re.finditer(" +#", match[1]))]
        path = max(filter(is_existing_path, readings), key=len, default=None)
        if not path or re.fullmatch(r"[\w./~][\w./ -]*", path):
            continue
        before = done + text[position : match.start(1)]
        if not _goes_on_a_text(before):
            done, position = before + json.dumps(path, ensure_ascii=False), match.start(1) + len(path)
    return done + text[position:]
