"""No key of a row is passed over in silence.

Each one is read, known to be harmless, reported, or refused because it could change what is trained.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from ltune.data.reading.rows import BadRow, Unusable

_HARMLESS = re.compile(
    r"(.*_)?(id|ids|uuid|uid|idx|index|timestamp|time|date|at)|unnamed:_\d+|schema_version|name|model|lang|language|"
    r"created|metadata|(thought_)?signature|cache_control|annotations|citations|finish_reason|eot|ipython"
)
_MEANINGFUL = re.compile(
    "(^|_)(loss|weight|train|mask|learn|skip|ignore?|exclude?|label|reward|prefix|refusal|reason|think|thought|content|"
    "text|value|part|image|audio|video|file|document|attach|tool|function|call|arg|data)(s|ed|ing|able|u?ments?)?(_|$)"
)
"""Words that, inside a message, speak of what it says or of whether it is learned."""
_VERDICTS = {
    **dict.fromkeys(("yes", "good", "desirable"), True),
    **dict.fromkeys(("no", "bad", "undesirable"), False),
}
ENDINGS = {
    "stopped": ("false", "0"),
    **dict.fromkeys(("finish_reason", "stop_reason", "done_reason"), ("length", "max_tokens")),
}
"""The keys in which `ltune generate` and the vendors' APIs say how an answer ended, with their values for a cut."""


@lru_cache(maxsize=4096)
def snake(name: str) -> str:
    """toolUse, tool_use and Tool Use are one key."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s_-]+", "_", name.strip()).casefold()


def is_harmless(name: str) -> bool:
    return bool(_HARMLESS.fullmatch(snake(name)))


def is_empty(value: Any) -> bool:
    return value is None or value != value or value in ("", "[]", "{}", [], {})


def as_flag(value: Any) -> bool | None:
    """None for what is neither true nor false."""
    return {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}.get(str(value).lower())


def as_verdict(value: Any) -> bool | None:
    """Whether a label says that an answer is good. None for one that says neither."""
    flag = as_flag(str(value).strip())
    return _VERDICTS.get(str(value).strip().lower()) if flag is None else flag


def check_ending(name: str, value: Any) -> None:
    """An answer that a token limit cut would teach the model to stop in mid-sentence."""
    if snake(name) in ENDINGS and str(value).lower() in ENDINGS[snake(name)]:
        raise Unusable("the answer was cut", f"{name} is {str(value).lower()}")


def refusal(name: str, problem: str) -> BadRow:
    return BadRow(f"the key {name} would be ignored", f"{problem}. To train without it, set data.ignore_keys: [{name}]")


@dataclass
class Keys:
    """The keys of one row."""

    ignore: Collection[str] = ()
    """`data.ignore_keys`, as `snake` spells them. They are as good as absent."""
    passed_over: set[str] = field(default_factory=set)


class Fields:
    """A message, or an object inside one. What is not taken from it is judged when it is closed."""

    def __init__(self, raw: dict[str, Any], what: str, keys: Keys) -> None:
        self._what, self._keys = what, keys
        self._left = {snake(k): (k, v) for k, v in raw.items() if v is not None and snake(k) not in keys.ignore}

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, *spellings: str) -> Any:
        """The first of these that holds anything. Another that holds something else is left."""
        values = [self._left[name][1] for name in spellings if name in self._left]
        value = next((value for value in values if not is_empty(value)), next(iter(values), None))
        for name in spellings:
            if name in self._left and self._left[name][1] == value:
                del self._left[name]
        return value

    def close(self) -> None:
        for key, (name, value) in self._left.items():
            check_ending(name, value)
            if is_empty(value) or key in ENDINGS or is_harmless(name):
                continue
            if _MEANINGFUL.search(key):
                raise refusal(name, f"ltune does not know what it means in {self._what}")
            self._keys.passed_over.add(name)
