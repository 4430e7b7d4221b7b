"""Unknown keys, in flags and in files. They are refused before torch is imported, which takes seconds."""

import ast
import importlib.util
import re
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from ltune.config.files import Verbatim, check_sections, expand_quantization, load_yaml, read_yaml, run_folder_keys
from ltune.config.recipes.foreign import hint_for
from ltune.config.schema import flatten, keys
from ltune.errors import UserError, require

KEYS = {key.name: key for key in keys()}
_SECTIONS = {"trainer", *(name for name, key in KEYS.items() if key.section)}
_FLAGS = {"fit": {"ckpt_path"}, "inspect": {"ckpt_path", "json", "dump", "samples", "gpu_memory"}}


@cache
def trainer_keys() -> list[str]:
    """The arguments of Lightning's Trainer, read from its source, since importing it imports torch."""
    package = importlib.util.find_spec("lightning")
    assert package and package.origin
    source = Path(package.origin).with_name("pytorch").joinpath("trainer", "trainer.py").read_text(encoding="utf-8")
    constructor = next(
        n for n in ast.walk(ast.parse(source)) if isinstance(n, ast.FunctionDef) and n.name == "__init__"
    )
    return [f"trainer.{argument.arg}" for argument in constructor.args.kwonlyargs]


def _check_key(name: str, place: str, extra: set[str]) -> None:
    """Below a key that holds a mapping or a class, anything may follow; its own checks take it from there."""
    known = [*KEYS, *trainer_keys()]
    name = name.removesuffix("+").removesuffix(".help")
    if name in {*known, *_SECTIONS, *extra} or any(name.startswith(f"{key}.") for key in known if key not in _SECTIONS):
        return
    leaf = name.rpartition(".")[2]
    # It may be misspelt, in the wrong section, or both.
    by_leaf = {key.rpartition(".")[2]: key for key in reversed(known)}
    near = get_close_matches(name, [*known, *_SECTIONS, *extra], 1, 0.85) or [
        by_leaf[match] for match in get_close_matches(leaf, by_leaf, 1)
    ]
    hint = (leaf not in by_leaf and hint_for(leaf)) or "".join(f" Did you mean {key}?" for key in near)
    raise UserError(f"{place}: unknown key {name}.{hint or ' `ltune fit --help` lists them all.'}")


def _inline(flag: str, text: str) -> Any:
    try:
        return load_yaml(text)
    except yaml.YAMLError:
        raise UserError(f"{flag}: {text} is not valid YAML.") from None


def _config(flag: str, value: str, extra: set[str]) -> list[str]:
    is_inline = value.startswith("{")
    values = _inline(flag, value) if is_inline else read_yaml(value)
    for name in flatten(values):
        _check_key(name, value, extra)
    check_sections(values)
    implied = {} if is_inline else run_folder_keys(value, values)
    return [f"--config={value}"] * bool(values) + [f"--{name}={implied[name]}" for name in implied]


def _quantization(flag: str, value: str) -> list[str]:
    options = expand_quantization(_inline(flag, value))
    require(isinstance(options, dict | None), f"{flag} must be nf4, fp4, int8 or none, not {value}.")
    return [f"{flag}.{k}={v}" for k, v in options.items()] if options else [f"{flag}=null"]


def checked(command: str, arguments: list[str]) -> list[str]:
    """The arguments as the parser needs them, with short forms and what a run folder implies spelled out."""
    result, waiting, extra = [], list(reversed(arguments)), _FLAGS["inspect" if command == "inspect" else "fit"]
    while waiting:
        argument = waiting.pop()
        flag, has_value, value = argument.partition("=")
        if flag in ("-c", "--config", "--model.quantization") and (has_value or waiting):
            value = value if has_value else waiting.pop()
            result += _quantization(flag, value) if "quantization" in flag else _config(flag, value, extra)
            continue
        if flag.startswith("--data.columns.") and (has_value or waiting):  # a pattern such as {Title}
            result += [flag, Verbatim(value if has_value else waiting.pop())]
            continue
        if re.fullmatch(r"--[A-Za-z][\w.+-]*", flag):
            _check_key(flag[2:], "Command line", extra | {"config", "help", "print_config"})
        result.append(argument)
    return result
