"""The form's rows for a sweep: in each, a key and the values to try."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

from ltune.config.merge import merge
from ltune.config.values import read_flag
from ltune.errors import UserError, require
from ltune.sweep.grid import Settings, combinations, read_axes, spelled
from ltune.web.ui.forms.fields import SOURCES, Faults, Texts, fields, quoted
from ltune.web.ui.logs import HUB_TOKEN, TOKEN_REFUSAL

_ROW = re.compile(r"over\.\d+")
_ROWS = 3
_FACTORS = {2: "The better half goes on", 3: "The best third goes on", 1: "All train to the end"}


def rows_for(texts: Texts) -> int:
    return max(_ROWS, len(list(filter(_ROW.fullmatch, texts))))


def factors(chosen: int) -> dict[int, str]:
    return _FACTORS | ({} if chosen in _FACTORS else {chosen: f"The best one in {chosen} goes on"})


def sweepable() -> list[str]:
    inner = tuple(f"{name}." for name in SOURCES)
    return [name for name in fields() if not name.startswith(inner) and name != "output_dir"]


def _listed(values: list[str]) -> str:
    return ",".join(text if re.fullmatch(r"\w[\w./+-]*", text) else quoted(text) for text in values)


class Grid(NamedTuple):
    axes: dict[str, list[str]]
    factor: int = 2

    @property
    def trials(self) -> list[Settings]:
        return list(combinations(self.axes).values())

    @property
    def flags(self) -> list[str]:
        over = [word for key, values in self.axes.items() for word in ("--over", f"{key}={_listed(values)}")]
        return over + (["--factor", str(self.factor)] if self.factor != 2 else [])

    @property
    def texts(self) -> dict[str, str]:
        texts = {"factor": str(self.factor)}
        for row, (key, values) in enumerate(self.axes.items()):
            texts |= {f"over.{row}": key, f"over.{row}.values": _listed(values)}
        return texts

    @classmethod
    def of_flags(cls, words: list[str]) -> "Grid":
        given = list(pairwise(words))
        factor = next((int(value) for flag, value in given if flag == "--factor"), 2)
        return cls(read_axes([value for flag, value in given if flag == "--over"]), factor)

    @classmethod
    def of_texts(cls, texts: Texts) -> "Grid | None":
        """None for a single run."""
        options: list[str] = []
        for name in filter(_ROW.fullmatch, texts):
            key, listed = texts[name].strip(), texts.get(f"{name}.values", "").strip()
            if not (key or listed):
                continue
            if key not in sweepable():
                raise Faults({name: "Choose a setting from the list."})
            try:
                require(not HUB_TOKEN.search(listed), TOKEN_REFUSAL)
                read_axes(options := [*options, f"{key}={listed}"])
            except UserError as error:
                raise Faults({f"{name}.values": str(error)}) from None
        factor = texts.get("factor", "2")
        require(factor.isascii() and factor.isdecimal() and int(factor), "Choose the rounds from the list.")
        return cls(read_axes(options), int(factor)) if options else None

    def checked(self, values: dict[str, Any], texts: Texts, check: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
        """The config of the first trial, once each has passed the check."""
        rows = {key.strip(): f"{name}.values" for name, key in texts.items() if _ROW.fullmatch(name)}
        configs = []
        for settings in self.trials:
            try:
                configs.append(merge(values, {key: read_flag(key, text) for key, text in settings.items()}))
                check(configs[-1])
            except UserError as error:
                faults = error.by_field if isinstance(error, Faults) else {next(iter(settings)): str(error)}
                about = f"The trial with {spelled(settings)}: "
                own = {rows[key]: about + text for key, text in faults.items() if key in settings}
                raise Faults(own or faults) from None
        return configs[0]
