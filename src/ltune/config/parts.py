"""Keys that name a part: one of ltune's, or the user's own by its dotted path. Nothing is imported here."""

import re
from collections.abc import Collection
from typing import Any, NamedTuple

from ltune.errors import did_you_mean, require

Named = str | dict
"""A name, `{name, ...arguments}`, or LightningCLI's `{class_path, init_args}`."""


class BuiltIn(NamedTuple):
    path: str
    columns: tuple[str, ...] = ()
    """Those that only its rows have. Under another objective, such rows are refused with its name."""


OBJECTIVES = {
    "next_token": BuiltIn("ltune.objectives.objective.NextToken"),
    "dpo": BuiltIn("ltune.objectives.preference.DPO"),
    "ipo": BuiltIn("ltune.objectives.preference.IPO"),
    "orpo": BuiltIn("ltune.objectives.preference.ORPO"),
    "simpo": BuiltIn("ltune.objectives.preference.SimPO"),
    "kto": BuiltIn("ltune.objectives.preference.KTO"),
    "grpo": BuiltIn("ltune.objectives.grpo.GRPO"),
    "distill": BuiltIn("ltune.objectives.distill.Distill"),
    "llama2vec": BuiltIn("ltune.objectives.llama2vec.Llama2Vec", ("input", "output_summarize", "output_predict")),
    "contrastive": BuiltIn("ltune.objectives.contrastive.Contrastive", ("query", "pos")),
}
"""A new method is a file in objectives/, and a line here."""
REWARD_SCORES = ("exact_match", "final_number", "json_equal", "json_valid", "calls_right", "rouge_l", "stopped")
"""Those of `evaluate` that one answer has."""


def is_path(name: object) -> bool:
    return isinstance(name, str) and bool(re.fullmatch(r"[^\W\d]\w*(\.[^\W\d]\w*)+", name))


def check(key: str, condition: object, complaint: str) -> None:
    """The complaint follows the key's name."""
    require(condition, f"{key} {complaint}", key)


def check_name(name: object, key: str, built_in: Collection[str] = ()) -> None:
    choices = f"one of {', '.join(built_in)}, or " if built_in else ""
    check(
        key,
        is_path(name) or (isinstance(name, str) and name in built_in),
        f"must be {choices}a dotted path such as mine.Name for Name in mine.py, not {name}."
        + did_you_mean(str(name), built_in),
    )


class Part(NamedTuple):
    name: str
    arguments: dict[str, Any]

    @classmethod
    def parse(cls, value: Named, key: str, built_in: Collection[str] = ()) -> "Part":
        rest: dict[str, Any] = dict(value) if isinstance(value, dict) else {"name": value}
        example = f"{{name: {next(iter(built_in), 'mine.Name')}, ...}}"
        check(key, rest.keys() & {"name", "class_path"}, f"has arguments but no name. Write it as {example}.")
        name = rest.pop("class_path" if "class_path" in rest else "name")
        arguments = rest.pop("init_args", None) or {}
        check_name(name, key, built_in)
        require(isinstance(arguments, dict), f"{key}.init_args must be a mapping, not {arguments}.", key)
        return cls(name, arguments | rest)

    @property
    def written(self) -> Named:
        """The shortest form."""
        return {"name": self.name, **self.arguments} if self.arguments else self.name
