"""Keys that name a part: one of ltune's, or the user's own by its dotted path. Nothing is imported here."""

import re
from collections.abc import Collection
from typing import Any, Literal, NamedTuple

from ltune.errors import did_you_mean, require

Named = str | dict
"""A name, `{name, ...arguments}`, or LightningCLI's `{class_path, init_args}`."""

Rows = Literal["answers", "passages", "pairs", "labelled"]
"""What an objective learns from: texts or answers, Llama2Vec's passages, two answers, or one that is good or bad."""
OBJECTIVE_ROWS: dict[str, Rows] = {
    "next_token": "answers",
    "llama2vec": "passages",
    **dict.fromkeys(("dpo", "ipo", "orpo", "simpo"), "pairs"),
    "kto": "labelled",
}
PREFERENCES = ("pairs", "labelled")


def is_path(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", name))


def check_name(name: object, key: str, built_in: Collection[str] = ()) -> None:
    choices = f"one of {', '.join(built_in)}, or " * bool(built_in)
    require(
        is_path(name) or (isinstance(name, str) and name in built_in),
        f"{key} must be {choices}a dotted path such as mine.Name for Name in mine.py, not {name}."
        + did_you_mean(str(name), built_in),
    )


class Part(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def parse(cls, value: Named, key: str, built_in: Collection[str] = ()) -> "Part":
        rest: dict[str, Any] = dict(value) if isinstance(value, dict) else {"name": value}
        require(
            rest.keys() & {"name", "class_path"},
            f"{key} has arguments but no name. Write it as {{name: {next(iter(built_in), 'mine.Name')}, ...}}.",
        )
        name = rest.pop("class_path" if "class_path" in rest else "name")
        arguments = rest.pop("init_args", None) or {}
        check_name(name, key, built_in)
        require(isinstance(arguments, dict), f"{key}.init_args must be a mapping, not {arguments}.")
        return cls(name, arguments | rest)

    @property
    def written(self) -> Named:
        """The shortest form."""
        return {"name": self.name, **self.arguments} if self.arguments else self.name
