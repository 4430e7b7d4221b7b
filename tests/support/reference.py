"""The tables of the docs that are made from the code. `python -m tests.support.reference` rewrites them."""

import re
from dataclasses import MISSING, is_dataclass
from pathlib import Path

from ltune.config.files import dump_yaml
from ltune.config.schema import describe, keys
from ltune.convert.foreign import OPTIONS, SYSTEMS, TABLES
from ltune.reports.results import as_markdown

DOCS = Path(__file__).parents[2] / "docs"


def _default(value):
    if value is MISSING:
        return "required"
    value = list(value) if isinstance(value, tuple) else value
    return "on" if is_dataclass(value) else f"`{value if isinstance(value, list) else dump_yaml([value])[2:].strip()}`"


def _foreign_names():
    """A name that all the trainers have stands once."""
    own = {SYSTEMS[system]: TABLES[system].options for system in ("trl", "axolotl", "llamafactory")}
    own["The other four"] = OPTIONS
    common = {name: option for name, option in OPTIONS.items() if all(name in table for table in own.values())}
    columns = {"All": common} | {
        title: {n: o for n, o in table.items() if n not in common} for title, table in own.items()
    }
    rows = [
        [f"`{key}`", *(", ".join(f"`{n}`" for n, o in table.items() if o.key == key) for table in columns.values())]
        for key in sorted({option.key for table in own.values() for option in table.values()})
    ]
    return [["ltune", *columns], *rows]


def tables():
    shown = [key for key in keys() if not key.section or key.section is not key.type]
    return {
        "config.md": [
            ["Key", "Values", "Default", "Meaning"],
            *([f"`{k.name}`", describe(k.type), _default(k.default), k.help.replace("<", "&lt;")] for k in shown),
        ],
        "other-trainers.md": _foreign_names(),
    }


def current(name):
    """The page as it should be."""
    table = as_markdown(tables()[name])
    return re.sub(r"(?s)(?<=<!-- generated -->\n).*", lambda _: f"\n{table}\n", (DOCS / name).read_text())


if __name__ == "__main__":
    for name in tables():
        (DOCS / name).write_text(current(name))
