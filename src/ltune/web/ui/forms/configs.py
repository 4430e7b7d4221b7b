"""From a config to the form's fields, and back to the same config."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ltune.config import Config
from ltune.config.files import parse_config
from ltune.config.parts import OBJECTIVES, Part
from ltune.config.schema import nest
from ltune.data.reading.text_files import WrongEncoding
from ltune.errors import UserError
from ltune.web.ui.forms.fields import SOURCE_OPTIONS, SOURCES, SWITCHES, Faults, Texts, fields, sections
from ltune.web.ui.forms.kinds import ARGUMENTS, kind_of
from ltune.web.ui.logs import HUB_TOKEN, TOKEN_REFUSAL

Parse = Callable[[Path], tuple[Config, dict[str, Any]]]
"""Reads a config file and its `trainer` section, as `ltune fit` does."""

_HIGHEST_RATE = 1
"""ltune's own are below a hundredth of it. One above it has lost the minus of its exponent."""


def _parts(name: str, value: Any) -> dict[str, Any]:
    """A value by the fields that show it."""
    if name in SOURCES and isinstance(value, dict):
        options = {key: value[key] for key in SOURCE_OPTIONS if isinstance(value.get(key), str)}
        if options and value.keys() - options.keys() == {"path"}:
            return {name: value["path"]} | {f"{name}.{key}": text for key, text in options.items()}
    if name == "objective" and isinstance(value, dict):
        objective, arguments = Part.parse(value, name, OBJECTIVES)
        shown = kind.arguments if (kind := kind_of(objective)) else ()
        own = {key: item for key, item in arguments.items() if key in shown and item is not None}
        rest = Part(objective, {key: item for key, item in arguments.items() if key not in own})
        return {name: rest.written} | {f"{name}.{key}": item for key, item in own.items()}
    return {name: value}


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
            if value != (list(field.default) if isinstance(field.default, tuple) else field.default):
                texts |= {part: fields()[part].written(item) for part, item in _parts(name, value).items()}
        elif value is not None:
            raise UserError(f"This config has the key {name}, which ltune does not know.")
    return texts


def _join_sources(flat: dict[str, Any]) -> dict[str, str]:
    """In place, as are the two below. Each returns its faults."""
    faults = {}
    for name, option in ((name, option) for name in SOURCES for option in SOURCE_OPTIONS):
        text, source = flat.pop(field := f"{name}.{option}", None), flat.get(name)
        if text is not None and isinstance(source, list):
            faults[field] = f"Give each of several sources its own, as in {{path: FILE, {option}: {text}}}."
        elif text is not None and source:
            flat[name] = (source if isinstance(source, dict) else {"path": source}) | {option: text}
    return faults


def _join_objective(flat: dict[str, Any]) -> dict[str, str]:
    if not (given := {name: flat.pop(f"objective.{name}") for name in ARGUMENTS if f"objective.{name}" in flat}):
        return {}
    try:
        name, arguments = Part.parse(flat.get("objective", fields()["objective"].default), "objective", OBJECTIVES)
    except UserError as error:
        return {"objective": str(error)}
    flat["objective"] = Part(name, arguments | given).written
    return {f"objective.{key}": "The objective sets this too. Clear one." for key in given.keys() & arguments.keys()}


def _join_switches(flat: dict[str, Any]) -> dict[str, str]:
    faults: dict[str, str] = {}
    for section, off in SWITCHES.items():
        if (choice := flat.pop(section, None)) == off:
            inside = [name for name in flat if name.startswith(f"{section}.")]
            faults |= dict.fromkeys(inside, f"This has no effect while {section} is none. Clear it.")
            flat[section] = None
        elif choice and section == "model.quantization":
            flat[f"{section}.type"] = choice
    return faults


def values_of(texts: Texts, is_path: Callable[[str], bool]) -> dict[str, Any]:
    """The nested config that the fields describe, with only the keys that are set."""
    typed = {name: text.replace("\r\n", "\n") for name in fields() if (text := texts.get(name, "")).strip()}
    flat, faults = {}, {}
    for name, text in typed.items():
        try:
            flat[name] = text.strip() if name in SOURCES and is_path(text.strip()) else fields()[name].read(text)
        except UserError as error:
            faults[name] = str(error)
        if HUB_TOKEN.search(text):
            faults[name] = TOKEN_REFUSAL
    if faults := _join_sources(flat) | _join_objective(flat) | _join_switches(flat) | faults:
        raise Faults(faults)
    order = ["output_dir", "model", "data"]
    return dict(sorted(nest(flat).items(), key=lambda item: order.index(item[0]) if item[0] in order else len(order)))


def faults_of(error: UserError, default: str = "") -> Faults:
    """Beside the field that would mend it: as a rule that of its key, or of the key that holds that one."""
    message, key = str(error), "model.adapter.name_or_path" if error.key == "model.adapter" else error.key or default
    if key in SOURCES and isinstance(error, WrongEncoding):
        choose = f"{error.place} is not UTF-8. Choose its encoding, and check that the text reads well."
        return Faults({f"{key}.encoding": choose if error.place else message})
    if key in SOURCES and re.search(r"\.xlsx has (the sheets|no sheet) ", message, re.IGNORECASE):
        return Faults({f"{key}.sheet": message})
    if re.search(r"(\n | Set) objective: \w+", message.partition("data.columns: ")[0]):  # it advises that first
        return Faults({"kind": message})
    if key == "objective" and (argument := re.match(r"objective: (\w+) must ", message)):
        key = f"objective.{argument[1]}"
    while key and key != "data.columns" and (key not in fields() or key.startswith("data.columns.")):
        key = key.rpartition(".")[0]
    return Faults({key or default: message})


def _check_rate(rate: float | str) -> None:
    if isinstance(rate, int | float) and rate > _HIGHEST_RATE:
        digits, _, exponent = f"{rate:e}".partition("e")
        hint = f" Did you mean {float(digits):g}e-{int(exponent)}?" if int(exponent) else ""
        raise UserError(f"A learning rate of {rate:,g} would ruin the model.{hint}", "optimizer.lr")


def config_of(values: dict[str, Any]) -> Config:
    required = {"model.name_or_path": "Choose a model.", "data.train": "Upload a file, or name one or a Hub dataset."}
    if missing := {n: text for n, text in required.items() if n.split(".")[1] not in values.get(n.split(".")[0], {})}:
        raise Faults(missing)
    try:
        _check_rate((config := parse_config(values)).optimizer.lr)
    except UserError as error:
        raise faults_of(error) from None
    return config
