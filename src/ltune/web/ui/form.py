"""The config as a form. Its fields come from `Config` and Lightning's Trainer. An empty one means the default."""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from ltune.config import Config
from ltune.config.data import ROLES
from ltune.config.files import dump_yaml, load_yaml, parse_config
from ltune.config.parts import OBJECTIVES
from ltune.config.root import OptimizerName
from ltune.config.schema import Key, describe, keys, nest
from ltune.config.trainer import trainer_defaults, trainer_keys
from ltune.data.reading.text_files import WrongEncoding
from ltune.errors import UserError
from ltune.web.ui.logs import HUB_TOKEN, TOKEN_REFUSAL

Texts = Mapping[str, str]
"""What is typed, by the names of the fields."""
Parse = Callable[[Path], tuple[Config, dict[str, Any]]]
"""Reads a config file and its `trainer` section, as `ltune fit` does."""

_PROSE = ("data.system_prompt", "tokenizer.chat_template", "export.readme")
_NAMES = {"objective": tuple(OBJECTIVES), "optimizer.name": get_args(OptimizerName)}
SWITCHES = {"model.quantization": "none", "model.lora": "none"}
"""Sections that are on by default, with the word that turns each off."""


class Faults(UserError):
    """What is wrong, by the field that it belongs beside. The empty name is the whole form."""

    def __init__(self, by_field: dict[str, str]) -> None:
        super().__init__("\n".join(by_field.values()))
        self.by_field = by_field


@dataclass(frozen=True)
class Field:
    name: str
    help: str
    default: Any = None
    kind: str = ""
    """The type, in words."""
    choices: tuple[str, ...] = ()
    is_closed: bool = False
    """Whether the choices are all that there is."""
    takes: Literal["text", "yaml", "either"] = "yaml"
    """either: text, unless it starts as a list, a mapping or a quotation does."""

    @property
    def is_prose(self) -> bool:
        return self.name in _PROSE

    @property
    def placeholder(self) -> str:
        return "" if self.default in (MISSING, None, [], {}) else self.written(self.default)

    def read(self, text: str) -> Any:
        if self.is_prose:
            return text
        is_text = self.takes == "text" or (self.takes == "either" and not re.match(r"\s*([\[{'\"]|-\s|null\s*$)", text))
        if is_text:
            return text.strip()
        try:
            return load_yaml(text)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            problem = getattr(error, "problem", None) or "it cannot be read"
            raise UserError(f"{self.name} is not valid YAML: {problem}.") from None

    def written(self, value: Any) -> str:
        if isinstance(value, str) and (self.takes == "text" or (self.takes == "either" and value[:1] not in "[{'\"")):
            return value
        inline = dump_yaml([value], inline=True).strip()[1:-1]
        is_block = isinstance(value, list) or (isinstance(value, dict) and self.takes != "either")  # as `read` tells it
        return dump_yaml(value).strip() if "\n" in inline and is_block else inline


def _members(hint: Any) -> list[Any]:
    return [m for part in get_args(hint) for m in _members(part)] if get_origin(hint) in (Union, UnionType) else [hint]


def _field(key: Key) -> Field:
    members = _members(key.type)
    words = [str(word) for member in members if get_origin(member) is Literal for word in get_args(member)]
    if bool in members:
        words += ["true", "false"]
    is_closed = all(member is bool or get_origin(member) is Literal for member in members)
    takes: Any = "yaml" if str not in members else "text" if {*members} <= {str, NoneType} else "either"
    return Field(key.name, key.help, key.default, describe(key.type), _NAMES.get(key.name, (*words,)), is_closed, takes)


@cache
def fields() -> dict[str, Field]:
    found = {key.name: _field(key) for key in keys() if not key.section}
    storage = found.pop("model.quantization.type")
    found["model.quantization"] = Field(
        "model.quantization", storage.help, storage.default, "", (*storage.choices, "none"), True, "text"
    )
    found["model.lora"] = Field("model.lora", "none: train all weights.", "lora", "", ("lora", "none"), True, "text")
    del found["data.columns"]
    for role in ROLES:
        found[f"data.columns.{role}"] = Field(f"data.columns.{role}", "", takes="text")
    return found | {name: Field(name, text.replace("``", "")) for name, text in trainer_keys().items()}


def sections() -> dict[str, str]:
    """The headings that fields are listed under, with their help. The empty name has the keys at the top."""
    named = {key.name: key.help for key in keys() if key.section}
    return named | {
        "model.quantization": "How the frozen weights are stored.",
        "model.lora": "The adapter that learns.",
        "trainer": "The arguments of Lightning's Trainer.",
        "": "The seed, and your own classes.",
    }


def section_of(name: str) -> str:
    return name if name in SWITCHES else name.rpartition(".")[0]


def texts_of(values: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """The fields that differ from their defaults in a config."""
    texts: dict[str, str] = {}
    for leaf, value in values.items():
        name = prefix + str(leaf)
        if name == "model.quantization" and isinstance(value, dict):
            texts |= texts_of({"quantization": value.get("type", fields()[name].default)}, "model.")
            value = {key: item for key, item in value.items() if key != "type"}
        if name in SWITCHES and value is None:
            texts[name] = SWITCHES[name]
        elif isinstance(value, dict) and (name in sections() or name == "data.columns"):
            texts |= texts_of(value, f"{name}.")
        elif field := fields().get(name):
            default = trainer_defaults().get(name, field.default)
            if value != (list(default) if isinstance(default, tuple) else default):
                texts[name] = field.written(value)
        elif value is not None:
            raise UserError(f"This config has the key {name}, which ltune does not know.")
    return texts


def unsettled(texts: dict[str, str]) -> dict[str, str]:
    """A run writes down what `auto` came to. In a new run, that would stand in the way of other changes."""
    settled = {"model.quantization.experts": str(texts.get("model.quantization") != "int8").lower()}
    return {name: text for name, text in texts.items() if settled.get(name) != text}


def values_of(texts: Texts, is_path: Callable[[str], bool]) -> dict[str, Any]:
    """The nested config that the fields describe, with only the keys that are set."""
    typed = {name: text.replace("\r\n", "\n") for name in fields() if (text := texts.get(name, "")).strip()}
    flat, faults = {}, {}
    for name, text in typed.items():
        try:
            is_source = name in ("data.train", "data.val")
            flat[name] = text.strip() if is_source and is_path(text.strip()) else fields()[name].read(text)
        except UserError as error:
            faults[name] = str(error)
        if HUB_TOKEN.search(text):
            faults[name] = TOKEN_REFUSAL
    if (encoding := texts.get("encoding")) and (source := flat.get("data.train")):
        if isinstance(source, list):
            faults["encoding"] = "Give each of several sources its own, as in {path: FILE, encoding: cp1252}."
        else:
            flat["data.train"] = (source if isinstance(source, dict) else {"path": source}) | {"encoding": encoding}
    for section, off in SWITCHES.items():
        if (choice := flat.pop(section, None)) == off:
            inside = [name for name in flat if name.startswith(f"{section}.")]
            faults |= dict.fromkeys(inside, f"This has no effect while {section} is none. Clear it.")
            flat[section] = None
        elif choice and section == "model.quantization":
            flat[f"{section}.type"] = choice
    if faults:
        raise Faults(faults)
    order = ["output_dir", "model", "data"]
    return dict(sorted(nest(flat).items(), key=lambda item: order.index(item[0]) if item[0] in order else len(order)))


def faults_of(error: UserError, default: str = "") -> Faults:
    """Beside the field of its key, or of the key that holds that one."""
    if isinstance(error, WrongEncoding) and (error.key or default) == "data.train":
        # The page has a list to choose from, in place of the line that the message would have the user paste.
        choose = f"{error.place} is not UTF-8. Choose its encoding, and check that the text reads well."
        return Faults({"encoding": choose if error.place else str(error)})
    key = "model.adapter.name_or_path" if error.key == "model.adapter" else error.key or default
    while key and key != "data.columns" and (key not in fields() or key.startswith("data.columns.")):
        key = key.rpartition(".")[0]
    return Faults({key or default: str(error)})


def config_of(values: dict[str, Any]) -> Config:
    required = {"model.name_or_path": "Choose a model.", "data.train": "Upload a file, or name one or a Hub dataset."}
    if missing := {n: text for n, text in required.items() if n.split(".")[1] not in values.get(n.split(".")[0], {})}:
        raise Faults(missing)
    try:
        return parse_config(values)
    except UserError as error:
        raise faults_of(error) from None
