"""A field for each key of `Config` and of Lightning's Trainer, and how its value is typed. Empty is the default."""

import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from ltune.config.data import ROLES
from ltune.config.files import dump_yaml, load_yaml
from ltune.config.parts import OBJECTIVES, REWARD_SCORES
from ltune.config.root import OptimizerName
from ltune.config.schema import Key, describe, keys
from ltune.config.trainer import trainer_defaults, trainer_keys
from ltune.errors import UserError
from ltune.web.ui.forms.kinds import ARGUMENTS

Texts = Mapping[str, str]
"""What is typed, by the names of the fields."""

SOURCES = ("data.train", "data.val")
SOURCE_OPTIONS = ("encoding", "sheet")
"""Those of a source that have a list to choose from, beside its path."""
SWITCHES = {"model.quantization": "none", "model.lora": "none"}
"""Sections that are on by default, with the word that turns each off."""
_PROSE = ("data.system_prompt", "tokenizer.chat_template", "export.readme")
_NAMES = {"objective": tuple(OBJECTIVES), "objective.rewards": REWARD_SCORES, "optimizer.name": get_args(OptimizerName)}


class Faults(UserError):
    """What is wrong, by the field that it belongs beside. The empty name is the whole form."""

    def __init__(self, by_field: dict[str, str]) -> None:
        super().__init__("\n".join(by_field.values()))
        self.by_field = by_field


def quoted(text: str) -> str:
    """On one line, with escapes, as YAML reads it."""
    return yaml.dump(text, default_style='"', width=sys.maxsize, allow_unicode=True).strip()


def _unquoted(text: str) -> str | None:
    if re.fullmatch(r'"(?:[^"\\\n]|\\.)*"', text):
        with suppress(yaml.YAMLError, ValueError):
            return load_yaml(text)
    return None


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
        is_silent = self.default in (MISSING, None, [], {}) or self.name == "trainer.max_steps"
        return "" if is_silent else self.written(self.default)

    def read(self, text: str) -> Any:
        """Text in double quotes has escapes. Prose keeps its quotes, unless it could not be typed without them."""
        if self.is_prose:
            return text if (inner := _unquoted(text)) is None or self._needs_no_quotes(inner) else inner
        if self.takes == "text" or (self.takes == "either" and not re.match(r"\s*([\[{'\"]|-\s|null\s*$)", text)):
            return text.strip() if (inner := _unquoted(text.strip())) is None else inner
        try:
            return load_yaml(text, self.name)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            problem = getattr(error, "problem", None) or "it cannot be read"
            raise UserError(f"{self.name} is not valid YAML: {problem}.") from None

    def _needs_no_quotes(self, text: str) -> bool:
        """Whether it comes back from a browser as it is."""
        survives = not re.search("[\r\0]", text) if self.is_prose else text.isprintable()
        with suppress(UserError):
            return bool(survives and text.strip()) and self.read(text) == text
        return False

    def written(self, value: Any) -> str:
        """What `read` turns into that value."""
        if isinstance(value, str):
            return value if self._needs_no_quotes(value) else quoted(value)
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
    storage, defaults = found.pop("model.quantization.type"), trainer_defaults()
    del found["data.columns"]
    texts = [*(f"data.columns.{role}" for role in ROLES), *(f"{s}.{o}" for s in SOURCES for o in SOURCE_OPTIONS)]
    arguments = {f"objective.{name}": argument for name, argument in ARGUMENTS.items()}
    others = [
        Field("model.quantization", storage.help, storage.default, "", (*storage.choices, "none"), True, "text"),
        Field("model.lora", "none: train all weights.", "lora", "", ("lora", "none"), True, "text"),
        *(Field(name, "", takes="text") for name in texts),
        *(Field(name, each.help, choices=_NAMES.get(name, ()), takes=each.takes) for name, each in arguments.items()),
        *(Field(name, text.replace("``", ""), defaults[name]) for name, text in trainer_keys().items()),
    ]
    return found | {field.name: field for field in others}


@cache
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
