"""The config seen as dotted keys: for help text, hints and comparisons."""

import dataclasses
from collections.abc import Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Union, get_args, get_origin

from docstring_parser import parse_from_object

from ltune.config.root import Config


class Key(NamedTuple):
    name: str
    type: Any
    default: Any
    """`dataclasses.MISSING` for a required key."""
    help: str
    section: type | None
    """The dataclass that holds the keys below this one, if any."""


@cache
def keys() -> list[Key]:
    """Every key, each section before its contents."""
    return list(_keys(Config, ""))


def _keys(section: type, prefix: str) -> Iterator[Key]:
    texts = {entry.arg_name: entry.description or "" for entry in parse_from_object(section).params}
    for option in dataclasses.fields(section):
        members = (option.type, *get_args(option.type))
        inner = next((m for m in members if isinstance(m, type) and dataclasses.is_dataclass(m)), None)
        default = option.default_factory() if callable(option.default_factory) else option.default
        yield Key(prefix + option.name, option.type, default, texts[option.name], inner)
        if inner:
            yield from _keys(inner, f"{prefix}{option.name}.")


KEYS = {key.name: key for key in keys()}
SECTIONS = {"trainer", *(name for name, key in KEYS.items() if key.section)}


def dotted(section: str, name: str) -> str:
    return f"{section}.{name}" if section else name


def key_of(name: str) -> Key | None:
    """The key, not a section, that a dotted name is or lies inside."""
    return next((key for key in keys() if not key.section and f"{name}.".startswith(f"{key.name}.")), None)


def _holds_text(hint: Any) -> bool:
    return hint is str or (get_origin(hint) in (Union, UnionType, list) and any(map(_holds_text, get_args(hint))))


def takes_text(name: str) -> bool:
    """Whether a plain value there, alone or in a list, is text whatever it looks like."""
    if not (key := key_of(name)):
        return name in ("model.adapter", "trainer.default_root_dir", "ckpt_path")
    if name == key.name:
        return _holds_text(key.type)
    is_number = name.rpartition(".")[2] in ("fraction", "weight", "max_examples")
    return key.name in ("data.train", "data.val", "data.columns") and not is_number


def describe(hint: Any) -> str:
    """A type in the words of someone who writes YAML."""
    origin = get_origin(hint)
    if origin is Literal:
        return " | ".join(map(str, get_args(hint)))
    if origin in (Union, UnionType):
        return " | ".join(dict.fromkeys(map(describe, get_args(hint))))
    words = {
        bool: "true | false",
        int: "integer",
        float: "number",
        str: "text",
        list: "list",
        tuple: "pair",
        NoneType: "null",
    }
    return words.get(origin or hint, "mapping")


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested mappings as one mapping with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = list(value) if isinstance(value, tuple) else value
    return flat


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """The inverse of `flatten`."""
    values: dict[str, Any] = {}
    for key, value in flat.items():
        *path, name = key.split(".")
        section = values
        for part in path:
            section = section.setdefault(part, {})
        section[name] = value
    return values
