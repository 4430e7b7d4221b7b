"""ltune's messages are written for a shell. Here their advice names what the pages have in place of a flag."""

import re
from collections.abc import Callable
from pathlib import Path

from ltune.config.data import ROLES
from ltune.web.ui.forms.flags import FORMATS, OPTIONS
from ltune.web.ui.forms.kinds import kind_of
from ltune.web.ui.logs import without_tokens

_Rules = dict[str, str | Callable[[re.Match[str]], str]]
"""Patterns with their replacements, in the order in which they apply."""
_LABELS = {name: option.label for name, option in OPTIONS.items()} | {"data": "Rows", "gguf_type": "GGUF type"}
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


def _kind(match: re.Match[str]) -> str:
    kind = kind_of(match[2])
    return f"{'C' if match[1] == 'S' else 'c'}hoose “{kind.title}” under “What you have”." if kind else match[0]


def _columns(match: re.Match[str]) -> str:
    named = re.sub(rf"(^|, )({'|'.join(ROLES)}): ", lambda role: f"{role[1]}{role[2].capitalize()}: ", match[1])
    return f"{named} ({match[2]})" if match[2] else named


def _expected(match: re.Match[str]) -> str:
    kinds = dict.fromkeys(
        _TYPES[word] for word in re.findall(r"Expected (?:a <class ')?(\w+)", match[0]) if word in _TYPES
    )
    given = re.search(r"(?:Got|Given) value: (\S+)", match[0])
    return f"{match[1]} must be {' or '.join(kinds)}{f', not {given[1]}' if given else ''}." if kinds else match[0]


_OF_EVALUATE: _Rules = {
    r"Fix them, or add --data.on_error skip.*": "Fix them in the file.",
    r"(?s) (Say what to train on|Name the columns in data.columns).*": " Name its columns under “More options”.",
    r"\nFor --data, name them like this.*": "\nName its columns under “More options”.",
    r"Name it: --against '.*": "Name that column prediction.",
    r" \(to validate: --data.val\)": "",
    r"\bdata\.val\b": "--data",
}
_OF_ALL: _Rules = {
    r"add --data.on_error skip": "set “Bad rows” to skip",
    r"([Ss])et\s+objective: (\w+)\.?": _kind,
    r"`ltune mine` finds hard ones": "“Find hard negatives”, under Data, adds some",
    r"(?m)data\.columns: \{(.*)\}(?:   # (.*))?$": _columns,
    r"Choose one, as in \{path: .*sheet: NAME\}": "Choose one under “Sheet”",
    r"(?s)in its source\. For .*": "under “Encoding”.",
    r"^(trainer\.\w+)\W.*Expected .*": _expected,
    r"Train again with a lower one and another --output_dir, or give --ckpt_path a checkpoint from": (
        "Start a new run with a lower one, or resume from a step"
    ),
    r"(?s)start a new run from its weights, with a new --output_dir.*": "start a next stage from its weights.",
    r"\badd --(\w+\.[\w.]+) (\w+)": r"set \1 to \2",
    r"\bwith --(\w+\.[\w.]+) (\w+)": r"with \1 set to \2",
    r"another --output_dir": "another name",
    r"add --trust_code( \(in Python[^)]*\))?": "start `ltune ui` with --trust_code",
    r"Run `ltune evaluate RUN --data FILE` on each, with one file": "Evaluate each on the same file, under Results",
    r"Run `ltune evaluate` again": "Evaluate them again",
    r"`ltune export [^`]*--format adapter`": "exporting its adapter",
    r"Run `ltune fit` first": "Train it first",
    r"`ltune inspect` estimates": "The form for a new run estimates",
    r"^--over [^=]*=.*: write it as KEY=A,B,C, such as optimizer.lr=": "List the values with commas, such as ",
    r"^--over: (\S+) must be the same for all trials\..*": r"\1 must be the same for all trials.",
    r"--over\b": "the sweep",
    r"--format (\w+)": lambda m: next((f"the format “{f.label}”" for n, f in FORMATS.items() if n == m[1]), m[0]),
    r"(add )?--allow_mismatch": "tick “Write it even so”",
    r"(?<![\w-])--(\w+)(?![\w.]\w)": lambda m: f"“{_LABELS[m[1]]}”" if m[1] in _LABELS else m[0],
    r"^the sweep": "The sweep",
}


def in_page_terms(message: str, folder: Path, command: str = "") -> str:
    """`command` is the one that wrote it. Paths start from the served `folder`."""
    message = without_tokens(message)
    for pattern, replacement in ((_OF_EVALUATE if command == "evaluate" else {}) | _OF_ALL).items():
        message = re.sub(pattern, replacement, message)
    return message.replace(f"{folder}/", "")
