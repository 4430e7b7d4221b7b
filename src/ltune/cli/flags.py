"""The command line of `fit`, `validate` and `inspect`, checked and spelled out before torch is imported."""

import os
import re
import sys
from typing import Any

import yaml

from ltune.cli.edits import Edits
from ltune.cli.keys import KEYS, NULLABLE, SECTIONS, check_key, trainer_keys
from ltune.config.files import (
    Verbatim,
    check_sections,
    expand_quantization,
    is_adapter_name,
    load_yaml,
    read_yaml,
    run_folder_keys,
)
from ltune.config.schema import flatten
from ltune.errors import UserError, require

_FLAGS = {"fit": {"ckpt_path"}, "inspect": {"ckpt_path", "json", "dump", "samples", "gpu_memory"}}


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


def _warn_of_overridden_variables(values: dict[str, Any]) -> None:
    named = [f"{name}." for name, value in flatten(values).items() if value != {}]
    for key, variable in _environment().items():
        if any(name.startswith(f"{key}.") or key.startswith(name) for name in named):
            print(f"Warning: {variable} has no effect, since the config sets {key}. Use a flag.", file=sys.stderr)


def _config(flag: str, value: str, extra: set[str], edits: Edits) -> list[str]:
    is_inline = value.startswith("{")
    values = _inline(flag, value) if is_inline else read_yaml(value)
    for name in flatten(values):
        check_key(name, value, extra)
    check_sections(values)
    edits.note_config(values)
    _warn_of_overridden_variables(values)
    implied = {} if is_inline else run_folder_keys(value, values)
    return [f"--config={value}"] * bool(values) + [f"--{name}={implied[name]}" for name in implied]


def _quantization(flag: str, value: str) -> list[str]:
    options = expand_quantization(_inline(flag, value))
    require(isinstance(options, dict | None), f"{flag} must be nf4, fp4, int8 or none, not {value}.")
    return [f"{flag}.{k}={v}" for k, v in options.items()] if options else [f"{flag}=null"]


def names_a_run(command: str, arguments: list[str]) -> bool:
    first = next((argument for argument in arguments if argument != "--trust_code"), "-")
    return command == "validate" and not first.startswith("-")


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
