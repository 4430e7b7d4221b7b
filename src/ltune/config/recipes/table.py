"""The form of a trainer's table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, NamedTuple

from ltune.config.recipes.given import Given, as_flag, as_list

if TYPE_CHECKING:
    from ltune.config.recipes.draft import Draft

NO_COUNTERPART = "ltune has no counterpart"


def same(value: Any) -> Any:
    return value


def as_dtype(value: Any) -> str:
    name = str(value).removeprefix("torch.")
    return {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(name, name)


def as_attention(is_flash: Any) -> str:
    return "flash_attention_2" if as_flag(is_flash) else "auto"


def as_modules(value: Any) -> Any:
    """Text without a comma may be a regular expression, and stays text."""
    return as_list(value) if isinstance(value, str) and "," in value else value


def is_among(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


class Option(NamedTuple):
    key: str
    """Where it goes in ltune."""
    convert: Callable[[Any], Any] | None = same
    """None if its meaning depends on other options, so that its system's `read` must work it out."""
    system: str | None = None
    """Set if it tells the Handbook's, LLARA's, flame's and the form's recipes apart."""


def derived(key: str, names: str) -> dict[str, Option]:
    """Options that only settle a key together."""
    return dict.fromkeys(names.split(), Option(key, None))


@dataclass(frozen=True)
class System:
    """Lists of names are texts, in which spaces separate them and * stands for any characters."""

    title: str
    options: Mapping[str, Option]
    defaults: Mapping[str, Any]
    """Under its own names."""
    read: Callable[["Draft"], None]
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

    def knows(self, name: str) -> bool:
        lists = " ".join([*self.unmatched, self.speed, self.records])
        return name in self.options or name in self.neutral or is_among(name, lists)
