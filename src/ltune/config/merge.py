"""Later values over earlier ones. Sections merge key by key, and any other value is replaced whole."""

from dataclasses import MISSING
from typing import Any

from ltune.config.schema import KEYS, SECTIONS, dotted
from ltune.errors import require

_SHORT_FORM_OF = {
    "data.train": "path",
    "data.val": "path",
    "objective": "name",
    "module": "class_path",
    "datamodule": "class_path",
}
"""Each key, with what a plain text stands for in it."""


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _default(name: str) -> Any:
    if name not in KEYS or name in SECTIONS or KEYS[name].default is MISSING:
        return None
    return KEYS[name].default


def _put(old: Any, name: str, path: list[str], new: Any) -> Any:
    """`old`, the value of `name`, with `new` at `path` inside it."""
    if not path:
        return merge(old or {}, new, name) if name in SECTIONS and isinstance(new, dict) else new
    step, *rest = path
    if step.isdecimal() and (isinstance(old, list | tuple) or name in ("data.train", "data.val")):
        entries, index = _listed(old), int(step)
        message = f"{name}: there is no entry {index}. The list has {len(entries)}, counted from 0."
        require(index < len(entries), message, name)
        entries[index] = _put(entries[index], name, rest, new)
        return entries
    if not isinstance(old, dict):
        old = {_SHORT_FORM_OF[name]: old} if name in _SHORT_FORM_OF and isinstance(old, str) else {}
    leaf = step.removesuffix("+")
    previous = old.get(leaf, _default(dotted(name, leaf)))
    if step.endswith("+"):
        new = _listed(previous) + _listed(new)
    return old | {leaf: _put(previous, dotted(name, leaf), rest, new)}


def merge(earlier: dict[str, Any], later: dict[str, Any], section: str = "") -> dict[str, Any]:
    """A name in `later` may reach inside a value, as `data.train.0.fraction` does, or append, as `data.val+` does."""
    for name, value in later.items():
        earlier = _put(earlier, section, str(name).split("."), value)
    return earlier
