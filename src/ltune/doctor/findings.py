"""What a check comes to."""

import time
import traceback
from collections.abc import Callable
from typing import Literal, NamedTuple

from ltune.errors import UserError, described

Check = Callable[[], str]
"""It returns what it measured, or raises."""


class LeftOff(Exception):
    """Training here does without this, and is still right."""


class Wrong(UserError):
    """A result differs from its reference."""


class Finding(NamedTuple):
    name: str
    status: Literal["right", "left off", "failed"]
    detail: str
    seconds: float
    traceback: str | None = None

    def __str__(self) -> str:
        return f"{self.name:<32}{self.status:<10}{self.detail}"


def within(limit: float, error: float, what: str) -> str:
    if not error <= limit:
        raise Wrong(f"{what} differs by {error:.1e}, and the limit is {limit:.0e}")
    return f"{what} agrees to {error:.0e}"


def examine(name: str, check: Check) -> Finding:
    started = time.perf_counter()

    def elapsed() -> float:
        return round(time.perf_counter() - started, 2)

    try:
        return Finding(name, "right", check(), elapsed())
    except LeftOff as reason:
        return Finding(name, "left off", str(reason), elapsed())
    except Exception as error:
        detail = described(error).partition("\n")[0]
        return Finding(name, "failed", detail, elapsed(), traceback.format_exc())
