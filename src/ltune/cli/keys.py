"""Unknown keys, in flags and in files. They are refused before torch is imported, which takes seconds."""

import ast
import importlib.util
import os
import re
import sys
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import yaml
from docstring_parser import parse

from ltune.cli.edits import Edits
from ltune.config.files import (
    Verbatim,
    check_sections,
    expand_quantization,
    is_adapter_name,
    load_yaml,
    read_yaml,
    run_folder_keys,
)
from ltune.config.recipes.foreign import hint_for
from ltune.config.schema import flatten, keys
from ltune.errors import UserError, require

KEYS = {key.name: key for key in keys()}
SECTIONS = {"trainer", *(name for name, key in KEYS.items() if key.section)}
NULLABLE = ("model.quantization.", "model.lora.", "model.adapter.")
"""The parser takes each of these sections as one value, and has neither help nor variables for the keys in them."""
_FLAGS = {"fit": {"ckpt_path"}, "inspect": {"ckpt_path", "json", "dump", "samples", "gpu_memory"}}


@cache
def trainer_keys() -> dict[str, str]:
    """The arguments of Lightning's Trainer with their help, read from its source, since importing it imports torch."""
    package = importlib.util.find_spec("lightning")
    assert package and package.origin
    source = Path(package.origin).with_name("pytorch").joinpath("trainer", "trainer.py").read_text(encoding="utf-8")
    constructor = next(
        n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef) and n.name == "__init__"
    )
    texts = {entry.arg_name: entry.description for entry in parse(ast.get_docstring(constructor) or "").params}
    return {f"trainer.{a.arg}": " ".join((texts.get(a.arg) or "").split()) for a in constructor.args.kwonlyargs}


def check_key(name: str, place: str, extra: set[str]) -> None:
    """Below a key that holds a mapping or a class, anything may follow; its own checks take it from there."""
    known = [*KEYS, *trainer_keys()]
    name = name.removesuffix("+").removesuffix(".help")
    if name in {*known, *SECTIONS, *extra} or any(name.startswith(f"{key}.") for key in known if key not in SECTIONS):
        return
    leaf = name.rpartition(".")[2]
    # It may be misspelt, in the wrong section, or both.
    by_leaf = {key.rpartition(".")[2]: key for key in reversed(known)}
    near = get_close_matches(name, [*known, *SECTIONS, *extra], 1, 0.85) or [
        by_leaf[match] for match in get_close_matches(leaf, by_leaf, 1)
    ]
    hint = (leaf not in by_leaf and hint_for(leaf)) or "".join(f" Did you mean {key}?" for key in near)
    raise UserError(f"{place}: unknown key {name}.{hint or ' `ltune fit --help` lists them all.'}")


def _inline(flag: str, text: str) -> Any:
    try:
        return load_yaml(text)
    except yaml.YAMLError:
        raise UserError(f"{flag}: {text} is not valid YAML.") from None


def _environment() -> dict[str, str]:
    """The variables that set keys, by those keys. LTUNE_OPTIMIZER__LR is optimizer.lr."""
    names = {name[6:].lower().replace("__", "."): name for name in os.environ if name.startswith("LTUNE_")}
    found = {key: name for key, name in names.items() if "." in key or (key in KEYS and key not in SECTIONS)}
    for key, name in found.items():
        check_key(key, name, set())
        require(
            key in KEYS or key in trainer_keys() or Edits.key_of(key),
            f"{name}: a variable sets a whole key, not a part of one.",
        )
    return found


def is_read_as_flag(key: str) -> bool:
    """The parser reads the other variables itself. These have short forms, or lie inside what it takes whole."""
    return f"{key}.".startswith(NULLABLE) or bool(Edits.key_of(key))


def _config(flag: str, value: str, extra: set[str], edits: Edits) -> list[str]:
    is_inline = value.startswith("{")
    values = _inline(flag, value) if is_inline else read_yaml(value)
    for name in flatten(values):
        check_key(name, value, extra)
    check_sections(values)
    edits.note_config(values)
    for key, name in _environment().items():
        if any(
            f"{other}.".startswith(f"{key}.") or (key.startswith(f"{other}.") and set_to != {})
            for other, set_to in flatten(values).items()
        ):
            print(
                f"Warning: {name} has no effect, since the config sets {key}. A flag would win over both.",
                file=sys.stderr,
            )
    implied = {} if is_inline else run_folder_keys(value, values)
    return [f"--config={value}"] * bool(values) + [f"--{name}={implied[name]}" for name in implied]


def _quantization(flag: str, value: str) -> list[str]:
    options = expand_quantization(_inline(flag, value))
    require(isinstance(options, dict | None), f"{flag} must be nf4, fp4, int8 or none, not {value}.")
    return [f"{flag}.{k}={v}" for k, v in options.items()] if options else [f"{flag}=null"]


def names_a_run(command: str, arguments: list[str]) -> bool:
    return command == "validate" and bool(arguments) and not arguments[0].startswith("-")


def checked(command: str, arguments: list[str]) -> list[str]:
    """The arguments as the parser needs them, with short forms and what a run folder implies spelled out."""
    result, waiting, extra = [], list(reversed(arguments)), _FLAGS["inspect" if command == "inspect" else "fit"]
    edits, variables = Edits(), {key: os.environ[name] for key, name in _environment().items()}
    waiting += [f"--{key}={variables[key]}" for key in sorted(variables, reverse=True) if is_read_as_flag(key)]
    while waiting:
        argument = waiting.pop()
        flag, has_value, value = argument.partition("=")
        if flag in ("-c", "--config", "--model.quantization") and (has_value or waiting):
            value = value if has_value else waiting.pop()
            result += _quantization(flag, value) if "quantization" in flag else _config(flag, value, extra, edits)
            continue
        if flag.startswith("--") and (Edits.key_of(flag[2:]) or flag == "--model.adapter") and (has_value or waiting):
            value = value if has_value else waiting.pop()
            if flag == "--model.adapter":
                result.append(f"{flag}{'.name_or_path' * is_adapter_name(value)}={value}")
            else:
                result.append(edits.flag(flag[2:], value))
            continue
        if flag.startswith("--data.columns.") and (has_value or waiting):  # a pattern such as {Title}
            result += [flag, Verbatim(value if has_value else waiting.pop())]
            continue
        if re.fullmatch(r"--[A-Za-z][\w.+-]*", flag):
            check_key(flag[2:], "Command line", extra | {"config", "help", "print_config"})
        result.append(argument)
    return result
