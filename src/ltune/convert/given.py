"""A recipe's values. Whatever nobody asks for is reported, so no name can be dropped in silence."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from ltune.errors import UserError, did_you_mean, require

_FLAGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def as_flag(value: Any) -> bool:
    """The trainers read quoted values too, so "false" is not true."""
    if (flag := _FLAGS.get(str(value).lower())) is None:
        raise ValueError("true or false")
    return flag


def as_number(value: Any) -> Any:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("a number")
    if not isinstance(value, str):
        return value
    return int(value) if value.isdecimal() else number


def as_count(value: Any) -> int:
    if (number := as_number(value)) % 1 or number < 1:
        raise ValueError("a whole number above 0")
    return int(number)


def as_numbers(value: Any) -> list[Any]:
    return list(map(as_number, as_list(value)))


def as_text(value: Any) -> str:
    if isinstance(value, dict | list):
        raise ValueError("text")
    return str(value)


def as_list(value: Any) -> list[Any]:
    """Commas separate the parts of a text."""
    if isinstance(value, dict):
        raise ValueError("a list")
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return value if isinstance(value, list) else [value]


class Given:
    """A recipe, or a mapping inside one. A blank value is an absent one."""

    def __init__(self, values: Any, defaults: Mapping[str, Any] | None = None, place: str = "") -> None:
        require(isinstance(values, dict), f"{place} must hold keys and values, not {values}.")
        self.values: dict[str, Any] = {str(name): value for name, value in values.items() if value is not None}
        self.blank = {name for name, value in values.items() if value is None}
        self.defaults, self.place = dict(defaults or {}), place
        self._asked: set[str] = set()
        self._inner: list[Given] = []

    def __contains__(self, name: str) -> bool:
        """Whether the recipe itself sets it."""
        return name in self.values

    def where(self, name: str) -> str:
        return f"{self.place}.{name}" if self.place else name

    def take(self, name: str, default: Any = None, read: Callable[[Any], Any] | None = None) -> Any:
        """The recipe's value, else the trainer's default, else this one."""
        self._asked.add(name)
        value = self.values.get(name, self.defaults.get(name, default))
        try:
            return read(value) if read and value is not None else value
        except ValueError as kind:
            raise UserError(f"{self.where(name)} must be {kind}, not {value}.") from None

    def flag(self, name: str, default: bool | None = None) -> bool | None:
        return self.take(name, default, as_flag)

    def number(self, name: str, default: float | None = None) -> Any:
        return self.take(name, default, as_number)

    def count(self, name: str, default: int | None = None) -> Any:
        return self.take(name, default, as_count)

    def text(self, name: str, default: str = "") -> str:
        return self.take(name, default, as_text)

    def listed(self, name: str, default: Any = None) -> list[Any]:
        return self.take(name, default, as_list) or []

    def names(self, name: str, default: str | None = None) -> list[str]:
        return self.take(name, default, lambda value: list(map(as_text, as_list(value)))) or []

    def one_each(self, name: str, count: int, things: str, default: Any = None, read: Any = as_list) -> list[Any]:
        """A list with an entry for each of `count` things."""
        entries = self.take(name, read=read) or [default] * count
        require(len(entries) == count, f"{name} has {len(entries)} entries for {count} {things}.")
        return entries

    def choice(self, name: str, default: str, choices: Collection[str]) -> Any:
        """Its value, or what that stands for in a mapping."""
        value = self.text(name, default)
        require(
            value in choices,
            f"{self.where(name)}: {value} has no counterpart. ltune converts {', '.join(filter(None, choices))}.",
        )
        return choices[value] if isinstance(choices, Mapping) else value

    def open(self, values: Any, place: str) -> "Given":
        """A mapping whose unread names are reported with this one's."""
        self._inner.append(Given(values, place=place))
        return self._inner[-1]

    def section(self, name: str) -> "Given":
        return self.open(self.take(name, {}), self.where(name))

    def sections(self, name: str) -> list["Given"]:
        entries = self.take(name, [])
        entries = entries if isinstance(entries, list) else [entries]
        return [self.open(entry, f"{self.where(name)}[{number}]") for number, entry in enumerate(entries)]

    def unread(self) -> dict[str, Any]:
        return {name: value for name, value in self.values.items() if name not in self._asked}

    def unread_inside(self) -> Iterator[tuple[str, str]]:
        """Each place with the name that may have been meant, as `did_you_mean` gives it. What is off is not news."""
        for inner in self._inner:
            for name in (name for name, value in inner.unread().items() if value is not False):
                yield inner.where(name), did_you_mean(name, inner._asked - inner.values.keys())
            yield from inner.unread_inside()
