"""The form of a trainer's table."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from ltune.convert.given import as_flag, as_list
from ltune.errors import UserError

NO_COUNTERPART = "ltune has no counterpart"


def another_method(name: str, method: str) -> UserError:
    """Leaving such a name out would give a config that trains well, and by another method than the recipe's."""
    return UserError(
        f"{name} asks for {method}, which ltune does not have, and without it this would be another method's recipe. "
        "Run it with its own trainer, or add the method to ltune as a part of your own."
    )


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
    convert: Callable[[Any], Any] | None = lambda value: value
    """None if its meaning depends on other options, so that its system's `read` must work it out."""
    system: str | None = None
    """Set if it tells the Handbook's, LLARA's, flame's and the form's recipes apart."""


def derived(key: str, names: str) -> dict[str, Option]:
    """Options that only settle a key together."""
    return dict.fromkeys(names.split(), Option(key, None))
