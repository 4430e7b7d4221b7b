"""All that ltune knows of another trainer."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ltune.convert.draft import Draft
from ltune.convert.given import Given
from ltune.convert.table import Option, is_among


@dataclass(frozen=True)
class System:
    """Lists of names are texts, in which spaces separate them and * stands for any characters."""

    title: str
    options: Mapping[str, Option]
    defaults: Mapping[str, Any]
    """Under its own names."""
    read: Callable[[Draft], None]
    """Works out what `options` cannot."""
    unmatched: Mapping[str, str] = field(default_factory=dict)
    """Names that change the training and have no counterpart, and what to say of them."""
    neutral: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """The values at which a name asks for what ltune does anyway. Default: off."""
    speed: str = ""
    """Names that change time and memory alone."""
    records: str = ""
    """Names that change logs and files alone."""
    check: Callable[[Given], None] = lambda _: None
    """Refuses a recipe for something that ltune does not do, before a lesser fault can hide that."""
    is_open: bool = False
    """Whether the trainer lets names pass that it does not know."""
    methods: Mapping[str, str] = field(default_factory=dict)
    """Names that turn on a method that ltune lacks, and what it is called. They are refused, never left out."""

    def is_neutral(self, name: str, value: Any) -> bool:
        return value in self.neutral.get(name, (False, "false", "False", "", [], {}))

    def knows(self, name: str) -> bool:
        lists = " ".join([*self.unmatched, *self.methods, self.speed, self.records])
        return name in self.options or name in self.neutral or is_among(name, lists)
