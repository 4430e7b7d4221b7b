"""A config while it is being worked out, with all that the user must be told of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ltune.config.schema import nest
from ltune.convert import lookups
from ltune.convert.given import Given
from ltune.convert.table import NO_COUNTERPART, Option
from ltune.errors import UserError, first_line

_SECTION_ORDER = (
    *("output_dir", "seed_everything", "objective", "model", "tokenizer"),
    *("data", "optimizer", "checkpoint", "export", "trainer"),
)
_FIRST = ("model.name_or_path", "data.train")


@dataclass
class Draft:
    title: str
    options: Mapping[str, Option]
    recipe: Given
    devices: int | None
    """The user's word on how many it ran on."""
    objective: str | None
    """The user's word on which script ran the recipe."""
    folder: Path
    """Where the recipe lies."""
    stand_in: lookups.Row | None
    """The user's word on what rows look like that cannot be read."""
    teacher: str | None = None
    """The user's word on which model teaches."""
    keys: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    """What is not in the config, and why."""
    differences: dict[str, str] = field(default_factory=dict)
    """What is in the config, yet works otherwise than there."""
    remarks: list[str] = field(default_factory=list)
    """What was assumed."""
    speed: list[str] = field(default_factory=list)
    records: list[str] = field(default_factory=list)

    def drop(self, prefix: str, reason: str) -> None:
        """Remove these keys, and name the options that had set them."""
        for key in [key for key in self.keys if key.startswith(prefix)]:
            del self.keys[key]
        for name in self.recipe.values:
            if (option := self.options.get(name)) and option.convert and option.key.startswith(prefix):
                self.left_out[name] = reason

    def leave_out(self, names: str, reason: str) -> None:
        """Those of them that the recipe sets."""
        self.left_out |= {name: reason for name in names.split() if name in self.recipe}

    def put(self, key: str, value: Any) -> None:
        """Unless there is nothing to put."""
        if value:
            self.keys[key] = value

    def first_row(self, source: dict[str, Any]) -> lookups.Row:
        try:
            return lookups.read_row(source)
        except UserError as error:
            if self.stand_in:
                return self.stand_in
            raise UserError(
                f"{first_line(error)}\nThe rows' columns decide how this recipe trains. Convert it where they can be "
                "read, or add --rows FILE with a row like them."
            ) from None

    @property
    def config(self) -> dict[str, Any]:
        ordered = sorted(self.keys, key=lambda key: (_SECTION_ORDER.index(key.partition(".")[0]), key not in _FIRST))
        return nest({key: self.keys[key] for key in ordered})

    def report(self) -> list[str]:
        """Names that are left out for one reason share a line."""
        groups: dict[tuple[str, str], list[str]] = {}
        for name, why in self.left_out.items():
            groups.setdefault((why, name if why == NO_COUNTERPART else ""), []).append(name)
        lines = [
            *dict.fromkeys(self.remarks),
            *(f"Differs in {name}: {how}." for name, how in self.differences.items()),
        ]
        for (why, _), names in groups.items():
            lines.append(f"Left out {', '.join(names)}: {why}" + ("" if why.endswith("?") else "."))
        lists = {"only tunes speed or memory there": self.speed, "only concerns logs and files": self.records}
        return lines + [f"Left out what {kind}: {', '.join(names)}." for kind, names in lists.items() if names]
