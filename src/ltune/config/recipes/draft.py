"""A config while it is being worked out, with all that the user must be told of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ltune.config.recipes.given import Given
from ltune.config.recipes.table import System

Row = dict[str, Any]


@dataclass
class Draft:
    system: System
    recipe: Given
    devices: int | None
    """The user's word on how many it ran on."""
    objective: str | None
    """The user's word on which script ran the recipe."""
    folder: Path
    """Where the recipe lies."""
    base_of: Callable[[str, str], str | None]
    """An adapter's base, from its name and revision, or None for a model."""
    has_experts: Callable[[str, str], bool]
    """Whether a model is a mixture of experts, from its name and revision."""
    first_row: Callable[[dict[str, Any]], Row | None]
    """Of a source, or None if it cannot be read."""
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
        options = self.system.options
        self.left_out |= {
            name: reason
            for name in self.recipe.values
            if name in options and options[name].convert and options[name].key.startswith(prefix)
        }

    def leave_out(self, names: str, reason: str) -> None:
        """Those of them that the recipe sets."""
        self.left_out |= {name: reason for name in names.split() if name in self.recipe}

    def put(self, key: str, value: Any) -> None:
        """Unless there is nothing to put."""
        if value:
            self.keys[key] = value
