"""Flags that reach inside a list of sources or a named part. The parser would replace the whole value with them."""

import json
from typing import Any

import yaml

from ltune.config.files import TEXT_KEYS, load_yaml
from ltune.errors import require

_SHORT_FORM_OF = {
    "data.train": "path",
    "data.val": "path",
    "objective": "name",
    "module": "class_path",
    "datamodule": "class_path",
}
"""Each key, with what a plain text stands for in it."""


def _read(text: str, path: list[str]) -> Any:
    if "columns" in path[:-1] or (path[-1] in (*TEXT_KEYS, "path") and text != "null"):
        return text
    try:
        return load_yaml(text)
    except yaml.YAMLError:
        return text


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list) else [] if value is None else [value]


def _put(value: Any, path: list[str], new: Any, flag: str, short_form: str | None) -> Any:
    if not path:
        return new
    if path[0].isdecimal() and (isinstance(value, list) or short_form == "path"):
        entries, index = _listed(value), int(path[0])
        require(
            index < len(entries), f"{flag}: there is no entry {index}. The list has {len(entries)}, counted from 0."
        )
        entries[index] = _put(entries[index], path[1:], new, flag, short_form)
        return entries
    entry = (
        dict(value) if isinstance(value, dict) else {short_form: value} if short_form and isinstance(value, str) else {}
    )
    return entry | {path[0]: _put(entry.get(path[0]), path[1:], new, flag, None)}


class Edits:
    """Follows these keys along the command line."""

    def __init__(self) -> None:
        self._values: dict[str, Any] = {"objective": "next_token"}

    @staticmethod
    def key_of(name: str) -> str | None:
        return next((key for key in _SHORT_FORM_OF if f"{name.removesuffix('+')}.".startswith(f"{key}.")), None)

    def note_config(self, values: dict[str, Any]) -> None:
        data = values.get("data")
        flat = values | ({f"data.{name}": value for name, value in data.items()} if isinstance(data, dict) else {})
        self._values |= {key: flat[key] for key in _SHORT_FORM_OF if key in flat}

    def flag(self, name: str, text: str) -> str:
        """As the parser needs it."""
        key = self.key_of(name)
        assert key
        if name.removesuffix("+") == key:
            value = _read(text, [key])
            self._values[key] = value if name == key else _listed(self._values.get(key)) + _listed(value)
            return f"--{name}={text}"
        path = name.removeprefix(f"{key}.").split(".")
        self._values[key] = _put(self._values.get(key), path, _read(text, path), f"--{name}", _SHORT_FORM_OF[key])
        return f"--{key}={json.dumps(self._values[key], ensure_ascii=False)}"
