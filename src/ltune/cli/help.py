"""`--help` for the commands that take a config, without waiting for torch."""

import textwrap
from dataclasses import MISSING
from itertools import takewhile
from typing import Any

from ltune.cli.keys import check_key
from ltune.cli.main import COMMANDS
from ltune.config.schema import KEYS, describe
from ltune.config.trainer import trainer_defaults, trainer_keys
from ltune.config.yaml_text import dump_yaml

_FLAGS = {
    "config": "A YAML file, or YAML in braces. It can be repeated: later files and flags win. Short: -c.",
    "print_config": "Print the config that the files, variables and flags come to, and exit.",
    "ckpt_path": "A checkpoint, or last for the newest in output_dir.",
    "help": "Followed by keys or sections, show only those. Short: -h.",
}
_USAGE = {
    "fit": "ltune fit --config FILE [--key VALUE ...]",
    "validate": "ltune validate --config FILE [--key VALUE ...]\n"
    "       ltune validate RUN [--trust_code] [--key VALUE ...]",
}


def _default(value: Any) -> str:
    return "required" if value is MISSING else f"default: {dump_yaml([value], True).strip()[1:-1]}"


def _texts() -> dict[str, str]:
    texts = {
        name: key.help if key.section else f"{key.help} ({describe(key.type)}; {_default(key.default)})"
        for name, key in KEYS.items()
    }
    return texts | {name: f"{text} ({_default(trainer_defaults()[name])})" for name, text in trainer_keys().items()}


def _entries(texts: dict[str, str]) -> str:
    return "\n".join(
        f"  --{name}\n" + textwrap.fill(text, 100, initial_indent=" " * 24, subsequent_indent=" " * 24)
        for name, text in texts.items()
    )


def asked_about(arguments: list[str]) -> str | None:
    """The help for the keys that follow --help, if any do."""
    at = next((n for n, argument in enumerate(arguments) if argument in ("-h", "--help")), len(arguments))
    entries = []
    for name in takewhile(lambda argument: not argument.startswith("-"), arguments[at + 1 :]):
        check_key(name, "--help")
        texts = _texts()
        shown = [key for key in texts if f"{key}.".startswith(f"{name}.")]
        shown = shown or [max((key for key in texts if name.startswith(f"{key}.")), key=len)]
        entries.append(_entries({key: texts[key] for key in shown}))
    return "\n".join(entries) or None


def whole_help(command: str) -> str:
    return f"usage: {_USAGE[command]}\n\n{COMMANDS[command]}.\n\n{_entries(_FLAGS)}\n\nkeys:\n{_entries(_texts())}"
