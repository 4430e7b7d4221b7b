"""The variables, files and flags of `fit`, `validate` and `inspect`, checked and merged before torch is imported."""

import logging
import os
import re
import sys
from collections import deque
from typing import Any

import yaml

from ltune.cli.help import whole_help
from ltune.cli.keys import check_key
from ltune.config.files import check_sections, read_text
from ltune.config.merge import merge
from ltune.config.schema import KEYS, SECTIONS, flatten
from ltune.config.values import is_existing_path, load_yaml, read_flag
from ltune.config.yaml_text import dump_yaml
from ltune.errors import UserError, require
from ltune.run.config_file import own_folder, read_values

log = logging.getLogger(__name__)

_OF_INSPECT = ("json", "dump", "samples", "gpu_memory", "rollouts")
_OWN = {*KEYS, "ckpt_path"}


def _variables() -> dict[str, str]:
    """The names of those that set keys, by those keys. LTUNE_OPTIMIZER__LR is optimizer.lr, and LTUNE_DATA is none."""
    names = {name[6:].lower().replace("__", "."): name for name in sorted(os.environ) if name.startswith("LTUNE_")}
    return {key: name for key, name in names.items() if "." in key or key in _OWN - SECTIONS}


def _warn_of_overridden_variables(values: dict[str, Any]) -> None:
    named = [f"{name}." for name, value in flatten(values).items() if value != {}]
    for key, variable in _variables().items():
        if any(name.startswith(f"{key}.") or key.startswith(name) for name in named):
            log.warning(f"{variable} has no effect, since the config sets {key}. Use a flag.")


def _inline(text: str, name: str = "") -> Any:
    try:
        return load_yaml(text, name)
    except yaml.YAMLError:
        raise UserError(f"--{name or 'config'}: {text} is not valid YAML.") from None


def _config(text: str) -> dict[str, Any]:
    is_inline = text.startswith("{") and not is_existing_path(text)
    values = _inline(text) if is_inline else read_values(text)
    _warn_of_overridden_variables(values)
    if not is_inline and (folder := own_folder(text, values)):
        values["output_dir"] = folder
    return values


def _flag(name: str, text: str) -> dict[str, Any]:
    """As in any LightningCLI, a section may be given as a file."""
    if name in SECTIONS and text.endswith((".yaml", ".yml", ".json")) and not os.path.isdir(text):  # noqa: PTH112
        return {name: _inline(read_text(text), name)}
    return {name: read_flag(name, text)}


def _as_argument(values: dict[str, Any]) -> str:
    return f"--config={dump_yaml(values, inline=True)}"


def names_a_run(command: str, arguments: list[str]) -> bool:
    first = next((argument for argument in arguments if argument != "--trust_code"), "-")
    return command == "validate" and not first.startswith("-")


def merged(command: str, arguments: list[str]) -> tuple[dict[str, Any], list[str]]:
    """ltune's keys as one config, and the other arguments in their order."""
    extra = ["ckpt_path", *(_OF_INSPECT if command == "inspect" else ())]
    waiting = deque[str]()
    for key, variable in _variables().items():
        check_key(key, variable, extra)
        waiting.append(f"--{key}={os.environ[variable]}")
    waiting += arguments
    config: dict[str, Any] = {}
    rest = []
    while waiting:
        argument = waiting.popleft()
        flag, has_value, text = argument.partition("=")
        if flag in ("-h", "--help") and command != "inspect":  # whose own flags only its parser knows
            print(whole_help(command))
            sys.exit()
        name = flag[2:] if re.fullmatch(r"--[A-Za-z][\w.+-]*", flag) else ""
        if name:
            check_key(name, "Command line", [*extra, "config", "help", "print_config"])
        is_config = flag in ("-c", "--config")
        if not is_config and (re.split(r"[.+]", name)[0] not in _OWN or name.endswith(".help")):
            rest.append(argument)
            continue
        require(has_value or waiting, f"{flag} needs a value.")
        text = text if has_value else waiting.popleft()
        values = _config(text) if is_config else _flag(name, text)
        for key in flatten(values):
            check_key(key, text if is_config else "Command line", extra)
        check_sections(values)
        if trainer := {key: value for key, value in values.items() if key.partition(".")[0] == "trainer"}:
            rest.append(_as_argument(trainer))
        config = merge(config, {key: value for key, value in values.items() if key not in trainer})
    return config, rest


def checked(command: str, arguments: list[str]) -> list[str]:
    """For LightningCLI.

    Left to merge ltune's keys, it would read a flag without regard to its key, and mix one source with the next.
    It does merge the `trainer` section, since it knows the arguments of the classes there.
    """
    config, rest = merged(command, arguments)
    return [_as_argument(config), *rest] if config else rest
