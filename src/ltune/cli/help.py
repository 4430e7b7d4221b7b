"""`--help KEY`: what one key or section means, without waiting for torch."""

import textwrap
from dataclasses import MISSING
from itertools import takewhile

from ltune.cli.keys import KEYS, check_key, trainer_keys
from ltune.config.files import dump_yaml
from ltune.config.schema import describe


def entry(name: str) -> str:
    if key := KEYS.get(name):
        value = None if key.section or key.default is MISSING else key.default
        default = "required" if key.default is MISSING else f"default: {dump_yaml([value], True).strip()[1:-1]}"
        text = key.help if key.section else f"{key.help} ({describe(key.type)}; {default})"
    else:
        text = trainer_keys()[name]
    return f"  --{name}\n" + textwrap.fill(text, 100, initial_indent=" " * 24, subsequent_indent=" " * 24)


def asked_about(arguments: list[str]) -> str | None:
    """The help for the keys that follow --help, if any do."""
    at = next((n for n, argument in enumerate(arguments) if argument in ("-h", "--help")), len(arguments))
    entries = []
    for name in takewhile(lambda argument: not argument.startswith("-"), arguments[at + 1 :]):
        check_key(name, "--help", set())
        entries += [key for key in (*KEYS, *trainer_keys()) if f"{key}.".startswith(f"{name}.")] or [
            max((key for key in (*KEYS, *trainer_keys()) if name.startswith(f"{key}.")), key=len)
        ]
    return "\n".join(map(entry, entries)) or None
